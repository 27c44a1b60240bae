"""Find the checkpoint that a run goes on from, its own or another's, and load it."""

import logging
import shutil
from pathlib import Path
from typing import Any

from open_clap.atomic import partial_path
from open_clap.errors import InputError
from open_clap.weights.checkpoint import (
    DamagedCheckpointError,
    checkpoints_in,
    fill_from_checkpoint,
    read_state,
    stored_tensors,
)
from training.settings.config_file import CONFIG_FILE
from training.starting_model import checkpoint_named
from training.state import TrainState, weights_of
from training.task import Task

log = logging.getLogger(__name__)


def newest_intact(folder: Path, task: Task) -> Path | None:
    """On rank 0, which holds the lock. Clears away what a kill left, and what is damaged."""
    for leftover in folder.glob(partial_path(Path("*")).name):
        leftover.unlink() if leftover.is_symlink() else shutil.rmtree(leftover)
    damaged: list[Path] = []
    for path in reversed(checkpoints_in(folder)):
        try:
            read_state(path, verify=True)
        except DamagedCheckpointError as error:
            log.warning("%s", error)
            damaged.append(path)
        else:
            _require_same_model(path, task)
            _set_aside(damaged)
            return path
    if damaged:
        raise InputError(f"no checkpoint in {folder} can be read; move them away to start afresh")
    return None


def fork_point(source: str, task: Task) -> Path:
    """The checkpoint that `--fork-from` names, or a run folder's newest, once it is seen to fit."""
    path = checkpoint_named(source)
    read_state(path, verify=True)
    _require_same_model(path, task)
    return path


def restore(state: TrainState, path: Path) -> dict[str, Any]:
    """Load a checkpoint into this rank's state, and return its `state.json`."""
    notes, stored, tensors = read_state(path), stored_tensors(path), state.tensors()
    # A fork may use another optimizer, or another precision.
    lacking = sorted(tensors.keys() - stored.keys())
    if fresh := [name for name in lacking if name.startswith("optimizer.")]:
        log.warning("%s has no %s or its like, which start from zero", path, fresh[0])
    fill_from_checkpoint({name: one for name, one in tensors.items() if name in stored}, path)
    if state.ema and len(fresh) < len(lacking):
        state.ema.restart()
    if notes["scaler"]:
        state.precision.scaler.load_state_dict(notes["scaler"])
    state.step = notes["step"]
    return notes


def _require_same_model(path: Path, task: Task) -> None:
    """Equal settings are not enough: a Hugging Face encoder's files or code may have changed."""
    stored = {
        n: t.shape for n, t in stored_tensors(path).items() if n.split(".")[0] in task.parts()
    }
    ours = {name: tensor.shape for name, tensor in weights_of(task).items()}
    if differing := sorted(name for name, _ in stored.items() ^ ours.items()):
        raise InputError(
            f"{path} holds another model than this command builds: they differ in {differing[0]}. "
            f"Its {CONFIG_FILE} has the settings and the versions that it was trained with"
        )


def _set_aside(damaged: list[Path]) -> None:
    """Free the names for the run to use again, and keep the files for whoever wants a look."""
    for path in damaged:
        shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
        path.rename(path.with_suffix(".damaged"))
