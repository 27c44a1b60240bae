"""Everything that a training step changes, and that a checkpoint therefore holds."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_clap.weights.checkpoint import fill_from_checkpoint, read_base, read_state, stored_tensors
from open_clap.weights.locate import open_pretrained
from training.distributed.parallel import Parallel, own_shard, shard_like
from training.distributed.stopping import DivergedError
from training.distributed.world import World
from training.optim.buffers import Buffers
from training.optim.ema import MovingAverage
from training.optim.optimizers import Optimizers
from training.optim.precision import Precision
from training.settings.optim import OptimConfig
from training.speed.parallelize import parallelize
from training.tasks.base import Task

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TrainState:
    """The one list of what a step changes, in our modules and the user's alike.

    Parameters are the `optimizers`', and `ema` averages those. The rest is in `buffers` and
    `term_buffers`, which a skipped step restores. `tensors` names it all for a checkpoint.
    """

    task: Task
    parallel: Parallel
    optimizers: Optimizers
    precision: Precision
    buffers: Buffers
    """The model's."""
    term_buffers: Buffers
    term_parameters: list[Tensor]
    """The loss terms' own, which `parallel` does not hold."""
    world: World
    """The ranks that share each batch."""
    seed: int
    micro_batch_size: int | None
    optim: OptimConfig
    weight_noise: float = 0.0
    ema: MovingAverage | None = None
    step: int = 0
    """Batches consumed. This is also the position in the data and in the schedules."""
    is_mid_step: bool = False
    """Whether the tensors may lie between those of two steps, and so must not be saved."""
    terms: dict[str, Tensor] = field(default_factory=dict)
    """The latest step's loss terms by name, unweighted: (batch,), of this rank's samples."""
    threads: int = field(default_factory=torch.get_num_threads)
    """All of this rank's CPU threads. Its steps may take fewer."""

    def tensors(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds, by name. Writing to the tensors changes the state."""
        own = {"optimizer": self.optimizers.tensors(), "ema": self.ema.tensors if self.ema else {}}
        return self.task.weights() | {f"{p}.{name}": own[p][name] for p in own for name in own[p]}

    def require_finite(self) -> None:
        """Raise on all ranks if trained weights have overflowed, as at an absurd learning rate."""
        weights = [*self.optimizers.parameters().values(), *self.task.averages.values()]
        shards = [shard for one in weights if (shard := own_shard(one.detach())).numel()]
        is_finite = bool(torch.nn.utils.get_total_norm(shards, torch.inf).isfinite())
        if not all(self.world.gather_objects(is_finite)):
            raise DivergedError(f"the weights overflowed by step {self.step}: lower --lr")

    def load(self, checkpoint: Path) -> dict[str, Any]:
        """Load a checkpoint into this rank's state, and return its `state.json`."""
        notes, stored, tensors = read_state(checkpoint), stored_tensors(checkpoint), self.tensors()
        # A fork may use another optimizer, loss or precision.
        lacking = sorted(tensors.keys() - stored.keys())
        if fresh := [name for name in lacking if name.startswith("optimizer.")]:
            log.warning("%s has no %s or its like, which start from zero", checkpoint, fresh[0])
        fill_from_checkpoint({n: one for n, one in tensors.items() if n in stored}, checkpoint)
        for name, whole in (
            read_base(checkpoint, notes["base"], open_pretrained) if "base" in notes else {}
        ).items():
            own_shard(tensors[name]).copy_(shard_like(whole.to(self.world.device), tensors[name]))
        if self.ema and any(name.startswith("ema.") for name in lacking):
            self.ema.restart()
        if notes["scaler"]:
            self.precision.scaler.load_state_dict(notes["scaler"])
        self.step = notes["step"]
        return notes


class StepResult(NamedTuple):
    """What a step measured, still on the device. The scalars are the same on every rank."""

    loss: Tensor
    grad_norm: Tensor
    skipped: Tensor
    losses: Tensor
    """(batch,), of this rank's samples."""
    group_norms: dict[str, Tensor]
    """The gradient's norm within each of the optimizers' groups."""


def create_state(task: Task, total_steps: int) -> TrainState:
    """Put a task's model on this rank's device, parallelize it, and make its optimizers."""
    settings, world, loop = task.settings, task.data_parallel_group, task.settings.loop
    share = (loop.global_batch_size or 0) // world.size or 1
    passes = total_steps * -(-share // (loop.micro_batch_size or share))
    parallel = parallelize(task.model, settings.hardware, world, passes, task.why_no_graphs)
    # Loss terms are small, so each rank keeps all of them, whatever it does with the model.
    task.loss_modules.to(world.device)
    world.copy_from_main([one.detach() for one in task.term_tensors().values()])
    in_model = {*task.model.modules()}
    in_terms = [one for one in task.loss_modules.modules() if one not in in_model]
    optimizers, decay = task.optimizers(total_steps), settings.tuning.ema_decay
    of_model = {*task.model.parameters()}
    averaged = {name: one for name, one in optimizers.parameters().items() if one in of_model}
    ema = MovingAverage(averaged, decay) if decay else None
    task.averages = ema.tensors if ema else {}
    return TrainState(
        task=task,
        parallel=parallel,
        optimizers=optimizers,
        precision=Precision(settings.hardware.precision, world.device),
        buffers=Buffers(task.model.modules()),
        term_buffers=Buffers(in_terms, only_saved=False),
        term_parameters=[*task.term_parameters().values()],
        world=world,
        seed=loop.seed,
        micro_batch_size=loop.micro_batch_size,
        optim=settings.optim,
        weight_noise=settings.tuning.weight_noise,
        ema=ema,
    )
