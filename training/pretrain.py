"""Contrastive pretraining, as an experiment."""

import shutil
from collections.abc import Generator
from typing import Any

import open_clap
from open_clap.errors import InputError, flag
from open_clap.weights.folder import EMA_FOLDER
from training.conduct import conduct
from training.contrastive_task import ContrastiveTask
from training.data.batch import Batch
from training.data.data import Data
from training.distributed.join import join_world
from training.distributed.world import World
from training.losses.teacher import Teacher
from training.optim.precision import Precision
from training.run.console import console
from training.run.folder import RunFolder
from training.run.jsonl import read_records
from training.settings.evaluation import ProbeConfig
from training.settings.sections import Settings
from training.starting_model import saved_progress, starting_model
from training.state import TrainState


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
        settings, world = self._settings, self.learners
        self._teacher = open_clap.load(settings.loss.teacher) if settings.loss.teacher else None
        self._model, teacher = starting_model(settings, saved_progress(vars(settings.run))), None
        self.data.require_fit(self._model, self._teacher)
        if self._teacher:
            precision = Precision(settings.hardware.precision, world.device)
            teacher = Teacher(self._teacher, precision, settings.loop.micro_batch_size)
        return ContrastiveTask(
            self._model, settings, world, self.data.order.steps_per_epoch, teacher
        )

    def prepare(self) -> None:
        for data in self.data.validation:
            data.note_shared_captions()

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        return self.data.training_batches(self._model, steps, teacher=self._teacher)

    def finish(self, state: TrainState, folder: RunFolder) -> None:
        if state.ema:
            averaged = folder.path / EMA_FOLDER
            # An earlier attempt may have got this far.
            state.world.on_main(lambda: shutil.rmtree(averaged, ignore_errors=True))
            with state.ema.applied(), state.parallel.whole() as model:
                state.world.on_main(lambda: open_clap.save(model, averaged))
        with state.parallel.whole() as model:
            state.world.on_main(lambda: open_clap.save(model, folder.model))

    def result(self, folder: RunFolder) -> dict[str, Any]:
        return [{}, *read_records(folder.results)][-1]
