"""The training loop."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch

from open_clap.inference import inferring
from training.data.batch import Batch
from training.distributed.stopping import StoppedError
from training.evaluation.validation_set import ValidationSet
from training.gradient import compute_gradient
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
        while state.step < run.timeline.total_steps:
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
        run.record(batch, train_step(state, batch))
        if run.timeline.log_due(state.step):
            run.log_training(state)
        run.confer()
        evaluate_and_save(state, validation, run)


def train_step(state: TrainState, batch: Batch) -> StepResult:
    """Take one optimizer step, without making the host wait for the device."""
    statistics = state.statistics.snapshot()
    losses = compute_gradient(state, batch)
    # Both numbers are global, so all ranks skip or update together.
    loss, grad_norm = state.world.mean(losses.mean()), state.optimizers.grad_norm()
    skip = ~(loss.isfinite() & grad_norm.isfinite())
    state.optimizers.step(state.step, grad_norm, skip)
    state.statistics.restore_if(skip, statistics)
    state.task.after_update()
    state.step += 1
    return StepResult(loss, grad_norm, skip, losses)


def evaluate_and_save(state: TrainState, validation: Sequence[ValidationSet], run: Run) -> None:
    """Whichever of the two is due. A checkpoint holds the scores of its step."""
    if due := run.sets_due(state.step, validation):
        with run.stopwatch.paused():
            run.log_results(state.step, evaluate(state, due))
    run.save_if_due(state)


def evaluate(state: TrainState, validation: Sequence[ValidationSet]) -> dict[str, float]:
    """Score each set, with the work split over the ranks; keys are `<set>/<metric>`."""
    state.statistics.share(state.world)
    with (
        state.parallel.whole() as model,
        inferring(model, gradients=False),
        state.precision.autocast(),
        # Compiling for evaluation's own shapes would take longer than it saves.
        torch.compiler.set_stance("force_eager"),
    ):
        return state.task.evaluate(model, validation)
