"""The model that a run starts from, and the settings that its weights bring with them."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from open_clap.errors import InputError
from open_clap.model import CLAP
from open_clap.weights.checkpoint import checkpoints_in
from open_clap.weights.folder import CONFIG_FILE
from open_clap.weights.loading import assemble, tower_settings
from open_clap.weights.locate import open_pretrained
from training.seeding import Use, torch_seed_for
from training.settings.sections import Settings
from training.tuning.initialisers import initialise


def starting_model(settings: Settings) -> CLAP:
    run = settings.run
    whole, audio, text = (
        open_pretrained(name) if name else None
        for name in (run.pretrained, run.pretrained_audio, run.pretrained_text)
    )
    torch.manual_seed(torch_seed_for(settings.loop.seed, Use.WEIGHTS))
    return assemble(
        settings.model,
        whole=whole,
        audio=audio,
        text=text,
        skip_mismatch=run.skip_mismatch,
        initialise=partial(initialise, name=name) if (name := settings.tuning.init) else None,
    )


def checkpoints_to_visit(pretrained: str | None, every_checkpoint: bool) -> list[Path]:
    """Oldest first, if a folder of checkpoints is named or, with `every_checkpoint`, a run's."""
    folder = Path(pretrained or "").expanduser()
    if every_checkpoint and (folder / "checkpoints").is_dir():
        folder /= "checkpoints"
    # LAION-CLAP's files have no step in their names.
    theirs = sorted(folder.glob("*.pt"), key=lambda path: (path.stat().st_mtime, path.name))
    found = [] if (folder / CONFIG_FILE).exists() else checkpoints_in(folder) or theirs
    if every_checkpoint and not found:
        raise InputError(f"--every-checkpoint needs a run folder, and {pretrained} has none saved")
    return found


def inferred_settings(given: Mapping[str, Any], every_checkpoint: bool = False) -> dict[str, Any]:
    """The model settings of the weights that `given` names; a tower's own source wins."""
    settings: dict[str, Any] = {}
    if name := given.get("pretrained"):
        # A run's checkpoints are all alike.
        settings |= open_pretrained(
            [name, *checkpoints_to_visit(name, every_checkpoint)][-1]
        ).settings
    if name := given.get("pretrained_audio"):
        settings |= tower_settings(open_pretrained(name), "audio")
    if name := given.get("pretrained_text"):
        settings |= tower_settings(open_pretrained(name), "text")
    return settings
