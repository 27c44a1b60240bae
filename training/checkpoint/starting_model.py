"""Build the model that a run starts from, with drawn or pretrained weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from open_clap.huggingface import allowing_lacking_weights
from open_clap.model import CLAP
from open_clap.towers.huggingface_audio import HuggingFaceAudio
from open_clap.towers.huggingface_text import HuggingFaceText
from open_clap.weights.loading import assemble
from training.data.seeding import Use, torch_seed_for
from training.settings.from_weights import open_weights
from training.settings.sections import Start

# ---- `--init`: named ways to draw the starting weights.

INITIALISERS: dict[str, Callable[[Tensor], Tensor]] = {
    "xavier": nn.init.xavier_uniform_,
    "kaiming": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
    "orthogonal": nn.init.orthogonal_,
}


def initialise(model: CLAP, name: str) -> None:
    """Draw the weights of linear layers and convolutions by the scheme `name`.

    Biases become 0. A Hugging Face tower keeps the weights that it came with.
    """
    own = (
        one for one in model.children() if not isinstance(one, HuggingFaceAudio | HuggingFaceText)
    )
    for module in (module for part in own for module in part.modules()):
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
            INITIALISERS[name](module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


# ---- Build the model that a run starts from.


def starting_model(start: Start, stand_in: Path | None = None, to_train: bool = False) -> CLAP:
    """Build the seeded model, with any pretrained weights; `stand_in` replaces those now gone."""
    run = start.run
    whole, audio, text = (
        open_weights(name, stand_in) if name else None
        for name in (run.pretrained, run.pretrained_audio, run.pretrained_text)
    )
    torch.manual_seed(torch_seed_for(start.seed, Use.WEIGHTS))
    # A run that goes on from a checkpoint keeps the towers that it began with.
    with allowing_lacking_weights(stand_in is not None):
        return assemble(
            start.model,
            whole=whole,
            audio=audio,
            text=text,
            skip_mismatch=run.skip_mismatch,
            may_swap_text=to_train,
            initialise=partial(initialise, name=start.init) if start.init else None,
        )
