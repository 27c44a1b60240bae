"""Everything that a training step changes."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from open_clap.model import CLAP
from training.allocator import keep_freed_memory
from training.distributed.parallel import compile_blocks
from training.distributed.world import World
from training.optim.optimizers import Optimizers
from training.optim.precision import Precision
from training.optim.running_statistics import RunningStatistics
from training.settings.sections import Settings
from training.task import ContrastiveTask, Task


@dataclass(kw_only=True)
class TrainState:
    task: Task
    optimizers: Optimizers
    precision: Precision
    statistics: RunningStatistics
    world: World
    seed: int
    step: int = 0
    """Batches consumed. This is also the position in the data and in the schedules."""


class StepResult(NamedTuple):
    """Still on the device. The scalars are the same on every rank."""

    loss: Tensor
    grad_norm: Tensor
    skipped: Tensor
    losses: Tensor
    """(batch,), of this rank's samples."""


def create_state(model: CLAP, settings: Settings, total_steps: int, world: World) -> TrainState:
    """Make a model ready for pretraining on this rank's device."""
    model.to(world.device)
    if world.device.type == "cpu":
        keep_freed_memory()
    if settings.hardware.compile:
        compile_blocks(model)
    task = ContrastiveTask(model, world)
    return TrainState(
        task=task,
        optimizers=Optimizers(model, settings.optim, total_steps),
        precision=Precision(settings.hardware.precision, world.device),
        statistics=RunningStatistics(model),
        world=world,
        seed=settings.loop.seed,
    )
