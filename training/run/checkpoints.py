"""Resumable state: one folder for each checkpoint, which appears whole or not at all."""

import json
import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from open_clap.atomic import partial_path, publish
from open_clap.errors import InputError
from open_clap.formats import require_known_format
from training.command import DivergedError
from training.state import TrainState

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE_FILE = "state.json"


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    keep: int | None = None

    def newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step_" + "[0-9]" * 9), reverse=True)

    def save(self, state: TrainState) -> None:
        """Called on every rank."""
        world, path = state.world, self.folder / f"step_{state.step:09d}"
        state.statistics.share(world)
        weights = state.task.model.state_dict().values()
        # A finite gradient times an absurd learning rate can still overflow.
        if not torch.stack([weight.isfinite().all() for weight in weights]).all():
            raise DivergedError(f"the weights overflowed by step {state.step}: lower --lr")
        world.on_main(self._remove_partial)
        with _quiet():
            dcp.save(
                _tensors(state), checkpoint_id=partial_path(path), process_group=world.host_group
            )
        world.on_main(lambda: self._publish(path, state))

    def restore(self, state: TrainState) -> None:
        """Load the newest checkpoint that can be read, if there is any. Called on every rank."""
        damaged: list[Path] = []
        for path in state.world.on_main(self.newest_first):
            try:
                _load(path, state)
            except InputError:
                raise
            except (dcp.CheckpointException, OSError, ValueError, KeyError) as error:
                log.warning("%s cannot be read (%s)", path, type(error).__name__)
                damaged.append(path)
            else:
                state.world.on_main(lambda: _set_aside(damaged))
                return
        if damaged:
            raise InputError(
                f"no checkpoint in {self.folder} can be read; move them away to start afresh"
            )

    def _remove_partial(self) -> None:
        for leftover in self.folder.glob(partial_path(Path("*")).name):
            shutil.rmtree(leftover)

    def _publish(self, path: Path, state: TrainState) -> None:
        scalars = {
            "format_version": FORMAT_VERSION,
            "step": state.step,
            "scaler": state.precision.scaler.state_dict(),
        }
        (partial_path(path) / STATE_FILE).write_text(json.dumps(scalars))
        publish(path)
        for old in self.newest_first()[self.keep :] if self.keep else []:
            # Renamed first, so that a kill cannot leave half a checkpoint under its real name.
            old.rename(partial_path(old))
        self._remove_partial()


def _tensors(state: TrainState) -> dict[str, Any]:
    model = state.task.model
    optimizers = {name: get_optimizer_state_dict(model, o) for name, o in state.optimizers.items()}
    return {"model": model.state_dict(), "optimizers": optimizers}


def _load(path: Path, state: TrainState) -> None:
    scalars = json.loads((path / STATE_FILE).read_bytes())
    require_known_format(scalars["format_version"], FORMAT_VERSION, path)
    tensors = _tensors(state)
    with _quiet():
        # This fills the model's own tensors.
        dcp.load(tensors, checkpoint_id=path, process_group=state.world.host_group)
    for name, optimizer in state.optimizers.items():
        set_optimizer_state_dict(state.task.model, optimizer, tensors["optimizers"][name])
    state.precision.scaler.load_state_dict(scalars["scaler"])
    state.step = scalars["step"]


def _set_aside(damaged: list[Path]) -> None:
    """Free the names for the run to use again, and keep the files for whoever wants a look."""
    for path in damaged:
        shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
        path.rename(path.with_suffix(".damaged"))


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
