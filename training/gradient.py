"""The gradient of one batch, computed at once or by micro-batches (Gao et al., 2021)."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from training.data.batch import Batch
from training.optim.noise import noisy_weights
from training.optim.running_statistics import as_one_update
from training.seeding import Use, torch_seed_for
from training.state import TrainState


def compute_gradient(state: TrainState, batch: Batch) -> Tensor:
    """Leave the global batch's gradient on the parameters. Return this rank's losses (batch,)."""
    parts = batch.split(state.micro_batch_size)
    noise = state.task.model, state.weight_noise, state.seed, state.step
    with noisy_weights(*noise) if state.weight_noise else nullcontext():
        whole = len(parts) == 1
        losses, statistics = _at_once(state, batch) if whole else _cached(state, batch, parts)
    state.parallel.await_gradients()
    # A pass that is run again, replayed or recomputed, must not count twice in batch norm.
    state.statistics.restore(statistics)
    state.precision.unscale(state.optimizers.values())
    return losses


def _at_once(state: TrainState, batch: Batch) -> tuple[Tensor, list[Tensor]]:
    outputs = _forward(state, batch, 0)
    statistics = state.statistics.snapshot()
    return _backward(state, outputs, batch), statistics


def _cached(state: TrainState, batch: Batch, parts: Sequence[Batch]) -> tuple[Tensor, list[Tensor]]:
    """Take the loss's gradient for all the outputs, then carry it back one part at a time."""
    before, statistics, passes = state.statistics.snapshot(), [], []
    with torch.no_grad():
        for number, part in enumerate(parts):
            state.statistics.restore(before)
            passes.append(_forward(state, part, number))
            statistics.append(state.statistics.snapshot())
    outputs = [torch.cat(some).requires_grad_() for some in zip(*passes, strict=True)]
    losses = _backward(state, outputs, batch)

    sizes = [len(part.clips) for part in parts]
    gradients = [output.grad.split(sizes) for output in outputs if output.grad is not None]
    for number, part in enumerate(parts):
        with state.parallel.holding_gradients() if number < len(parts) - 1 else nullcontext():
            torch.autograd.backward(_forward(state, part, number), [g[number] for g in gradients])
    return losses, as_one_update(statistics)


def _forward(state: TrainState, part: Batch, number: int) -> Sequence[Tensor]:
    """Seeded by its place in the run, so that a replay or a resume drops the same units."""
    state.world.milestones += 1
    torch.manual_seed(torch_seed_for(state.seed, Use.DROPOUT, state.step, state.world.rank, number))
    with state.precision.autocast():
        outputs = state.parallel(*state.task.inputs(part))
    return [outputs] if isinstance(outputs, Tensor) else outputs


def _backward(state: TrainState, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
    losses = state.task.losses(outputs, batch)
    state.precision.backward(losses.mean())
    return losses.detach()
