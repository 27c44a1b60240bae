"""The training loop."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch

from training.data.batch import Batch
from training.evaluation.validation_set import ValidationSet
from training.run.run import Run
from training.seeding import Use, torch_seed_for
from training.state import StepResult, TrainState


def fit(
    state: TrainState, batches: Iterator[Batch], validation: Sequence[ValidationSet], run: Run
) -> None:
    """Train to the last step. `batches` runs on across epochs, so the workers never pause."""
    if validation and state.step == 0 and run.timeline.config.val_at_start:
        with run.stopwatch.paused():
            run.log_results(0, evaluate(state, validation))
    while state.step < run.timeline.total_steps:
        train_one_epoch(state, batches, validation, run)


def train_one_epoch(
    state: TrainState, batches: Iterator[Batch], validation: Sequence[ValidationSet], run: Run
) -> None:
    """Train for what is left of the epoch, logging, evaluating and saving on the way."""
    timeline = run.timeline
    state.task.model.train()
    for batch in run.stopwatch.timed(islice(batches, timeline.left_in_epoch(state.step))):
        run.record(batch, train_step(state, batch))
        if timeline.log_due(state.step):
            run.log_training(state)
        if validation and timeline.validation_due(state.step):
            with run.stopwatch.paused():
                run.log_results(state.step, evaluate(state, validation))
        if timeline.save_due(state.step):
            with run.stopwatch.paused():
                run.save(state)


def train_step(state: TrainState, batch: Batch) -> StepResult:
    """Take one optimizer step, without making the host wait for the device."""
    torch.manual_seed(torch_seed_for(state.seed, Use.DROPOUT, state.step, state.world.rank))
    statistics = state.statistics.snapshot()
    with state.precision.autocast():
        losses = state.task.losses(batch)
    loss = losses.mean()
    state.precision.backward(loss, state.optimizers.values())

    # Both numbers are global, so all ranks skip or update together.
    loss, grad_norm = state.world.mean(loss.detach()), state.optimizers.grad_norm()
    skip = ~(loss.isfinite() & grad_norm.isfinite())
    state.optimizers.step(state.step, grad_norm, skip)
    state.statistics.restore_if(skip, statistics)
    state.task.after_update()
    state.step += 1
    return StepResult(loss, grad_norm, skip, losses.detach())


def evaluate(state: TrainState, validation: Sequence[ValidationSet]) -> dict[str, float]:
    """Score each set, with the work split over the ranks; keys are `<set>/<metric>`."""
    state.statistics.share(state.world)
    state.task.model.eval()
    # Compiling for evaluation's own shapes would take longer than it saves.
    with torch.no_grad(), state.precision.autocast(), torch.compiler.set_stance("force_eager"):
        results = {data.name: state.task.evaluate(data) for data in validation}
    state.task.model.train()
    return {f"{name}/{key}": value for name in results for key, value in results[name].items()}
