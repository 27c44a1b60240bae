"""Everything that a training step changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from training.distributed.parallel import Parallel
from training.distributed.spread import spread
from training.distributed.world import World
from training.optim.ema import MovingAverage
from training.optim.optimizers import Optimizers
from training.optim.precision import Precision
from training.optim.running_statistics import RunningStatistics
from training.settings.optim import OptimConfig
from training.settings.sections import Settings
from training.task import Task


@dataclass(kw_only=True)
class TrainState:
    task: Task
    parallel: Parallel
    optimizers: Optimizers
    precision: Precision
    statistics: RunningStatistics
    world: World
    """The ranks that share each batch."""
    seed: int
    micro_batch_size: int | None
    optim: OptimConfig
    weight_noise: float = 0.0
    ema: MovingAverage | None = None
    step: int = 0
    """Batches consumed. This is also the position in the data and in the schedules."""

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds. Writing to them changes the state."""
        averages = self.ema.tensors if self.ema else {}
        own = {"optimizer": self.optimizers.tensors(), "ema": averages}
        return weights_of(self.task) | _prefixed(own)


class StepResult(NamedTuple):
    """Still on the device. The scalars are the same on every rank."""

    loss: Tensor
    grad_norm: Tensor
    skipped: Tensor
    losses: Tensor
    """(batch,), of this rank's samples."""
    group_norms: dict[str, Tensor]
    """The gradient's norm within each of the optimizers' groups."""


def create_state(task: Task, settings: Settings, total_steps: int, world: World) -> TrainState:
    """Make a task ready for training on this rank's device."""
    loop = settings.loop
    share = (loop.global_batch_size or 0) // world.size or loop.batch_size or 1
    passes = total_steps * -(-share // (loop.micro_batch_size or share))
    parallel = spread(task.model, settings.hardware, world, passes)
    optimizers, decay = task.optimizers(total_steps), settings.tuning.ema_decay
    return TrainState(
        task=task,
        parallel=parallel,
        optimizers=optimizers,
        precision=Precision(settings.hardware.precision, world.device),
        statistics=RunningStatistics(task.model),
        world=world,
        seed=settings.loop.seed,
        micro_batch_size=settings.loop.micro_batch_size,
        optim=settings.optim,
        weight_noise=settings.tuning.weight_noise,
        ema=MovingAverage(optimizers.parameters(), decay) if decay else None,
    )


def weights_of(task: Task) -> dict[str, Tensor]:
    """Under the names that they have in a checkpoint."""
    return _prefixed({name: module.state_dict() for name, module in task.parts().items()})


def _prefixed(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{part}.{name}": one for part in parts for name, one in parts[part].items()}
