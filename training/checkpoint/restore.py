"""Find the checkpoint that a run goes on from, its own or another's."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import Size, Tensor

from open_clap.errors import InputError
from open_clap.io.atomic import partial_path
from open_clap.weights.checkpoint import (
    DamagedCheckpointError,
    checkpoints_in,
    read_state,
    stored_tensors,
)
from training.settings.config_file import CONFIG_FILE
from training.settings.from_weights import checkpoint_named

log = logging.getLogger(__name__)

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
