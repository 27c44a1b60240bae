"""Where a run starts from: the model that its settings describe, and a checkpoint."""

import logging
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Size, Tensor, nn

from open_clap.errors import InputError
from open_clap.huggingface import allowing_lacking_weights
from open_clap.io.atomic import partial_path
from open_clap.model import CLAP
from open_clap.towers.huggingface_audio import HuggingFaceAudio
from open_clap.towers.huggingface_text import HuggingFaceText
from open_clap.weights.checkpoint import (
    DamagedCheckpointError,
    checkpoints_in,
    read_state,
    stored_tensors,
)
from open_clap.weights.loading import assemble, other_towers
from open_clap.weights.pretrained import Part
from training.data.seeding import Use, torch_seed_for
from training.settings.config_file import CONFIG_FILE
from training.settings.from_weights import checkpoint_named, open_weights
from training.settings.sections import Start

log = logging.getLogger(__name__)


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
    swapped: list[Part] = [start.student_side] if start.student_side else []
    if whole and whole.run and to_train:
        raise InputError(f"{whole.name} is an ONNX export, which has no weights to start from")
    if whole and to_train and not run.skip_mismatch:
        swapped = [*dict.fromkeys([*swapped, *other_towers(vars(start.model), whole)])]
    torch.manual_seed(torch_seed_for(start.seed, Use.WEIGHTS))
    # A run that goes on from a checkpoint keeps the towers that it began with.
    with allowing_lacking_weights(stand_in is not None):
        return assemble(
            start.model,
            whole=whole,
            audio=audio,
            text=text,
            skip_mismatch=run.skip_mismatch,
            swapped=swapped,
            initialise=partial(initialise, name=start.init) if start.init else None,
        )


# ---- Find the checkpoint that a run goes on from, its own or another's.

LOSSES_PART = "losses"
"""How the names of the loss terms' tensors begin in a checkpoint."""


def newest_intact(folder: Path, weights: Mapping[str, Tensor]) -> Path | None:
    """Find the newest sound checkpoint, and clear away what a kill left. Call it under the lock."""
    damaged: list[Path] = []
    for path in reversed(checkpoints_in(folder)):
        try:
            read_state(path, verify=True)
        except DamagedCheckpointError as error:
            log.warning("%s", error)
            damaged.append(path)
        else:
            _require_same_model(path, weights)
            _clear_away(folder, damaged)
            return path
    if damaged:
        raise InputError(f"no checkpoint in {folder} can be read; move them away to start afresh")
    _clear_away(folder, [])
    return None


def fork_point(source: str, weights: Mapping[str, Tensor]) -> Path:
    """The checkpoint that `--fork-from` names, or a run folder's newest, once it is seen to fit."""
    path = checkpoint_named(source)
    read_state(path, verify=True)
    _require_same_model(path, weights)
    return path


def _require_same_model(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Compare a checkpoint's tensors with a task's, since an encoder's code may have changed."""
    stored = {name: tensor.shape for name, tensor in stored_tensors(path).items()}
    left_out = read_state(path).get("base", {}).get("shapes", {})
    stored |= {name: Size(shape) for name, shape in left_out.items()}
    # A fork may add loss terms, or drop them.
    parts = {name.split(".")[0] for name in weights} - {LOSSES_PART}
    names = {n for n in (*stored, *weights) if n.split(".")[0] in parts} | (stored.keys() & weights)
    ours = {name: tensor.shape for name, tensor in weights.items()}
    if differing := sorted(name for name in names if stored.get(name) != ours.get(name)):
        raise InputError(
            f"{path} holds another model than this command builds: they differ in {differing[0]}. "
            f"Its {CONFIG_FILE} has the settings and the versions that it was trained with"
        )


def _clear_away(folder: Path, damaged: list[Path]) -> None:
    """Delete half-written checkpoints, and rename damaged ones for whoever wants a look."""
    for leftover in folder.glob(partial_path(Path("*")).name):
        leftover.unlink() if leftover.is_symlink() else shutil.rmtree(leftover)
    for path in damaged:
        shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
        path.rename(path.with_suffix(".damaged"))
