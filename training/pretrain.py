"""Contrastive pretraining, as an experiment."""

from collections.abc import Generator
from typing import Any

import open_clap
from open_clap.errors import InputError, flag
from training.conduct import conduct
from training.data.batch import Batch
from training.data.data import Data
from training.distributed.join import join_world
from training.distributed.world import World
from training.run.console import console
from training.run.folder import RunFolder
from training.run.jsonl import read_records
from training.settings.evaluation import ProbeConfig
from training.settings.sections import Settings
from training.starting_model import starting_model
from training.state import TrainState
from training.task import ContrastiveTask


def pretrain(settings: Settings) -> dict[str, Any]:
    """Start, resume or just acknowledge a run, on every rank. Return its last evaluation."""
    for name, value in vars(settings.probe).items():
        if value != getattr(ProbeConfig, name):
            raise InputError(f"the config has {flag(name)}, which is for training.linear_probe")
    with join_world(settings.hardware) as world, console(world.is_main):
        return conduct(settings, world, Pretraining)


class Pretraining:
    command = "main"

    def __init__(self, settings: Settings, world: World) -> None:
        self._settings, self.learners = settings, world
        self.data = Data(settings, world)

    def fingerprints(self) -> dict[str, list[str]]:
        return self.data.fingerprints()

    def create_task(self) -> ContrastiveTask:
        self._model = starting_model(self._settings)
        self.data.require_fit(self._model)
        return ContrastiveTask(self._model, self._settings.optim, self.learners)

    def prepare(self) -> None:
        """The loader does all that there is."""

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        return self.data.training_batches(self._model, steps)

    def finish(self, state: TrainState, folder: RunFolder) -> None:
        with state.parallel.whole() as model:
            state.world.on_main(lambda: open_clap.save(model, folder.model))

    def result(self, folder: RunFolder) -> dict[str, Any]:
        return [{}, *read_records(folder.results)][-1]
