"""The model that a run starts from, and the settings that its weights bring with them."""

from collections.abc import Mapping
from typing import Any

import torch

from open_clap.model import CLAP
from open_clap.weights.loading import assemble, tower_settings
from open_clap.weights.locate import open_pretrained
from training.seeding import Use, torch_seed_for
from training.settings.sections import Settings


def starting_model(settings: Settings) -> CLAP:
    run = settings.run
    whole, audio, text = (
        open_pretrained(name) if name else None
        for name in (run.pretrained, run.pretrained_audio, run.pretrained_text)
    )
    torch.manual_seed(torch_seed_for(settings.loop.seed, Use.WEIGHTS))
    return assemble(
        settings.model, whole=whole, audio=audio, text=text, skip_mismatch=run.skip_mismatch
    )


def inferred_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The model settings of the weights that `given` names; a tower's own source wins."""
    settings: dict[str, Any] = {}
    if name := given.get("pretrained"):
        settings |= open_pretrained(name).settings
    if name := given.get("pretrained_audio"):
        settings |= tower_settings(open_pretrained(name), "audio")
    if name := given.get("pretrained_text"):
        settings |= tower_settings(open_pretrained(name), "text")
    return settings
