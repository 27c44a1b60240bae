"""The training loop: an epoch, a step and its gradient, and evaluation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from open_clap.inference import inferring
from training.data.batch import Batch
from training.data.seeding import Use, torch_seed_for
from training.evaluation.outcome import ema_key
from training.evaluation.validation_set import ValidationSet
from training.optim.buffers import Snapshot, as_one_update, share_statistics
from training.optim.noise import add_gradient_noise, noisy_weights
from training.reporting.meters import Stopwatch
from training.settings.sections import StepSchedule
from training.state import StepResult, TrainState


class Monitor(Protocol):
    """Logs, evaluates and saves between the steps. `monitor.py` has the one that runs use."""

    schedule: StepSchedule
    stopwatch: Stopwatch

    def is_over(self) -> bool: ...

    def before_step(self, batch: Batch) -> None: ...

    def after_step(self, batch: Batch, result: StepResult) -> None: ...

    def evaluate_and_save(self, validation: Sequence[ValidationSet]) -> None: ...


def train_one_epoch(
    state: TrainState,
    batches: Iterator[Batch],
    validation: Sequence[ValidationSet],
    run: Monitor,
) -> None:
    """Train for what is left of the epoch, logging, evaluating and saving on the way."""
    state.task.model.train()
    for batch in run.stopwatch.timed(islice(batches, run.schedule.left_in_epoch(state.step))):
        run.before_step(batch)
        run.after_step(batch, train_step(state, batch))
        run.evaluate_and_save(validation)
        if run.is_over():
            break


def train_step(state: TrainState, batch: Batch) -> StepResult:
    """Take one optimizer step, without making the host wait for the device."""
    state.is_mid_step = True
    if state.task.before_step(state.step):
        state.parallel.drop_frozen()
    before = [(some, some.snapshot()) for some in (state.buffers, state.term_buffers)]
    losses, norms = compute_gradient(state, batch), state.optimizers.grad_norms()
    # Both numbers are global, so all ranks skip or update together.
    loss, grad_norm = state.world.mean(losses.mean()), torch.stack([*norms.values()]).norm()
    skip = ~(loss.isfinite() & grad_norm.isfinite())

    limit, noise = state.optim.grad_clip_norm, state.optim.gradient_noise
    excess = (grad_norm / limit).clamp(min=1) if limit else None
    if noise:
        # Clipping comes later, and is not to shrink the noise.
        variance = noise if excess is None else noise * excess**2
        add_gradient_noise(state.task.model, variance, state.seed, state.step)
    for optimizer in state.optimizers.scheduled(state.step, excess, skip):
        optimizer.step()
        optimizer.zero_grad()

    state.task.after_update()
    if state.ema:
        state.ema.update(state.step)
    for buffers, snapshot in before:
        buffers.restore(snapshot, only_if=skip)
    state.step, state.is_mid_step = state.step + 1, False
    return StepResult(loss, grad_norm, skip, losses, norms)


def compute_gradient(state: TrainState, batch: Batch) -> Tensor:
    """Leave the global batch's gradient on the parameters. Return this rank's losses (batch,)."""
    task, parts = state.task, batch.split(state.micro_batch_size)
    noise = task.model, state.weight_noise, state.seed, state.step
    with (
        noisy_weights(*noise) if state.weight_noise else nullcontext(),
        # A rank has one device, so a thread for its backward pass would only cost the handing over.
        torch.autograd.set_multithreading_enabled(False),
        # Such a run is in float32 by default, even on a CPU that has bf16.
        state.precision.quick_products() if task.settings.runs_towers_once else nullcontext(),
    ):
        if len(parts) == 1:
            outputs, buffers = _forward(state, batch, 0), state.buffers.snapshot()
            terms = task.global_terms(outputs, batch) | task.per_clip_terms(outputs, batch)
            state.precision.backward(task.weighted_sum(terms).mean())
        else:
            terms, buffers = _with_gradient_caching(state, batch, parts)
    state.parallel.await_gradients()
    state.world.average_gradients(state.term_parameters)
    # A pass that is run again, replayed or recomputed, must not count twice in batch norm.
    state.buffers.restore(buffers)
    state.precision.unscale(state.optimizers.values())
    state.terms = {name: values.detach() for name, values in terms.items()}
    return task.weighted_sum(state.terms)


def _with_gradient_caching(
    state: TrainState, batch: Batch, parts: Sequence[Batch]
) -> tuple[dict[str, Tensor], Snapshot]:
    """Run the passes of a batch that is split into micro-batches (Gao et al., 2021).

    A first pass embeds each part without activations. The global terms then give each embedding
    its gradient, and a second pass carries that back, together with that of the per-clip terms.

    Returns:
        Each term's values (batch,), and the model's buffers after one update.
    """
    task, before, buffers, passes = state.task, state.buffers.snapshot(), [], []
    with torch.no_grad():
        for number, part in enumerate(parts):
            state.buffers.restore(before)
            passes.append(_forward(state, part, number, tokens=False))
            buffers.append(state.buffers.snapshot())
    cached = {name: torch.cat([one[name] for one in passes]).requires_grad_() for name in passes[0]}
    if terms := task.global_terms(cached, batch):
        state.precision.backward(task.weighted_sum(terms).mean())

    sizes, per_clip = [len(part.clips) for part in parts], []
    gradients = {
        name: one.grad.split(sizes) for name, one in cached.items() if one.grad is not None
    }
    for number, part in enumerate(parts):
        with state.parallel.no_sync() if number < len(parts) - 1 else nullcontext():
            outputs = _forward(state, part, number)
            roots = [(outputs[name], some[number]) for name, some in gradients.items()]
            if own := task.per_clip_terms(outputs, part):
                share = state.precision.scaler.scale(task.weighted_sum(own).sum() / sum(sizes))
                roots.append((share, torch.ones_like(share)))
            torch.autograd.backward(*zip(*roots, strict=True))
        per_clip.append({name: values.detach() for name, values in own.items()})
    terms |= {name: torch.cat([one[name] for one in per_clip]) for name in per_clip[0]}
    return terms, as_one_update(buffers)


def _forward(state: TrainState, part: Batch, number: int, tokens: bool = True) -> dict[str, Tensor]:
    """Run the model, seeded by the place in the run so that a replay drops the same units."""
    state.world.milestones += 1
    seed = torch_seed_for(state.seed, Use.DROPOUT, state.step, state.world.rank, number)
    # `torch.manual_seed` would also take a stack trace for each kind of device that is not in use.
    torch.default_generator.manual_seed(seed)
    if state.world.device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    with state.precision.autocast():
        outputs = state.task.forward(state.parallel, part, tokens)
    return dict(zip(outputs, _Tied.apply(*outputs.values()), strict=True))


class _Tied(torch.autograd.Function):
    """Gives a gradient of zero to each output that the loss does not use.

    DDP, FSDP2 and Horovod need a gradient for every trainable parameter at every step.
    """

    @staticmethod
    def forward(_: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(one.view_as(one) for one in outputs)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def evaluate(state: TrainState, validation: Sequence[ValidationSet]) -> dict[str, float]:
    """Score each set, with the work split over the ranks; keys are `<set>/<metric>`."""
    share_statistics(state.task.model, state.world)
    averaged = {}
    if state.ema:
        with state.ema.applied():
            averaged = {ema_key(key): value for key, value in _score(state, validation).items()}
    # Last, so that the task is left with the outcomes of the model itself.
    return _score(state, validation) | averaged


def cache_frozen(state: TrainState, folder: Path) -> None:
    """Run the frozen towers on those training clips whose outputs are not in `folder` yet."""
    with _evaluating(state) as model:
        state.task.cache_frozen(model, folder)


def _score(state: TrainState, validation: Sequence[ValidationSet]) -> dict[str, float]:
    with _evaluating(state) as model:
        return state.task.evaluate(model, validation)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Have PyTorch use this many CPU threads, for the length of a block."""
    if count == (before := torch.get_num_threads()):
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _evaluating(state: TrainState) -> Iterator[Any]:
    with (
        using_threads(state.threads),
        state.parallel.whole() as model,
        inferring(model, gradients=False),
        state.precision.autocast(),
        # Compiling for evaluation's own shapes would take longer than it saves.
        torch.compiler.set_stance("force_eager"),
    ):
        yield model
