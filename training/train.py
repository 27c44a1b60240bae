"""The training loop."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from open_clap.inference import inferring
from training.data.batch import Batch
from training.distributed.stopping import StoppedError
from training.evaluation.outcome import of_the_average
from training.evaluation.validation_set import ValidationSet
from training.gradient import compute_gradient
from training.optim.noise import add_gradient_noise
from training.run.run import Run
from training.state import StepResult, TrainState


def fit(
    state: TrainState, batches: Iterator[Batch], validation: Sequence[ValidationSet], run: Run
) -> bool:
    """Train to the last step and return True or, if asked to stop, save and return False.

    `batches` runs on across epochs, so the workers never pause.
    """
    try:
        # A run can be stopped before or during an evaluation, which it then owes.
        evaluate_and_save(state, validation, run)
        while not run.is_over(state.step):
            train_one_epoch(state, batches, validation, run)
        finished = True
    except StoppedError:
        run.save_if_due(state, stopping=True)
        finished = False
    run.finish_saving()
    return finished


def train_one_epoch(
    state: TrainState, batches: Iterator[Batch], validation: Sequence[ValidationSet], run: Run
) -> None:
    """Train for what is left of the epoch, logging, evaluating and saving on the way."""
    state.task.model.train()
    for batch in run.stopwatch.timed(islice(batches, run.timeline.left_in_epoch(state.step))):
        run.record(state, batch, train_step(state, batch))
        if run.timeline.log_due(state.step):
            run.log_training(state)
        run.confer()
        evaluate_and_save(state, validation, run)
        if run.is_over(state.step):
            break


def train_step(state: TrainState, batch: Batch) -> StepResult:
    """Take one optimizer step, without making the host wait for the device."""
    if state.task.before_step(state.step):
        state.parallel.drop_frozen()
    statistics = state.statistics.snapshot()
    losses, norms = compute_gradient(state, batch), state.optimizers.grad_norms()
    # Both numbers are global, so all ranks skip or update together.
    loss, grad_norm = state.world.mean(losses.mean()), torch.stack([*norms.values()]).norm()
    skip = ~(loss.isfinite() & grad_norm.isfinite())
    _update(state, grad_norm, skip)
    state.statistics.restore_if(skip, statistics)
    state.step += 1
    return StepResult(loss, grad_norm, skip, losses, norms)


def _update(state: TrainState, grad_norm: Tensor, skip: Tensor) -> None:
    limit, noise = state.optim.grad_clip_norm, state.optim.gradient_noise
    excess = (grad_norm / limit).clamp(min=1) if limit else None
    if noise:
        # Clipping comes later, and is not to shrink the noise.
        variance = noise if excess is None else noise * excess**2
        add_gradient_noise(state.task.model, variance, state.seed, state.step)
    state.optimizers.step(state.step, excess, skip)
    state.task.after_update()
    if state.ema:
        state.ema.update(state.step)


def evaluate_and_save(state: TrainState, validation: Sequence[ValidationSet], run: Run) -> None:
    """Whichever of the two is due. A checkpoint holds the scores of its step."""
    if due := run.sets_due(state.step, validation):
        with run.stopwatch.paused():
            run.log_results(state, due, evaluate(state, due))
    run.save_if_due(state)


def evaluate(state: TrainState, validation: Sequence[ValidationSet]) -> dict[str, float]:
    """Score each set, with the work split over the ranks; keys are `<set>/<metric>`."""
    state.statistics.share(state.world)
    averaged = {}
    if state.ema:
        with state.ema.applied():
            averaged = {of_the_average(k): v for k, v in _score(state, validation).items()}
    # Last, so that the task is left with the outcomes of the model itself.
    return _score(state, validation) | averaged


def _score(state: TrainState, validation: Sequence[ValidationSet]) -> dict[str, float]:
    with (
        state.parallel.whole() as model,
        inferring(model, gradients=False),
        state.precision.autocast(),
        # Compiling for evaluation's own shapes would take longer than it saves.
        torch.compiler.set_stance("force_eager"),
    ):
        return state.task.evaluate(model, validation)
