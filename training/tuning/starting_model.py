"""Build the model that a run starts from."""

from functools import partial
from pathlib import Path

import torch

from open_clap.model import CLAP
from open_clap.weights.loading import assemble
from training.data.seeding import Use, torch_seed_for
from training.settings.from_weights import open_weights
from training.settings.sections import Start
from training.tuning.initialisers import initialise


def starting_model(start: Start, stand_in: Path | None = None, to_train: bool = False) -> CLAP:
    """Build the seeded model, with any pretrained weights; `stand_in` replaces those now gone."""
    run = start.run
    whole, audio, text = (
        open_weights(name, stand_in) if name else None
        for name in (run.pretrained, run.pretrained_audio, run.pretrained_text)
    )
    torch.manual_seed(torch_seed_for(start.seed, Use.WEIGHTS))
    return assemble(
        start.model,
        whole=whole,
        audio=audio,
        text=text,
        skip_mismatch=run.skip_mismatch,
        may_swap_text=to_train,
        initialise=partial(initialise, name=start.init) if start.init else None,
    )
