"""What the loop calls on to keep time, keep watch, log and save."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from training.data.batch import Batch
from training.distributed.world import World
from training.evaluation.validation_set import ValidationSet
from training.reporting.reporter import Reporter
from training.run.callbacks import Callbacks
from training.run.checkpoints import Checkpoints
from training.run.health import Health
from training.run.pace import Pace
from training.run.score import EarlyStopping
from training.run.shares import Shares
from training.run.timeline import Timeline
from training.state import StepResult, TrainState

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Run:
    """Every rank has one and makes the same calls; only that of rank 0 has a reporter."""

    timeline: Timeline
    checkpoints: Checkpoints
    reporter: Reporter | None
    world: World
    health: Health
    shares: Shares
    pace: Pace
    callbacks: Callbacks
    early_stopping: EarlyStopping
    results: Mapping[int, Mapping[str, float]]
    """The latest evaluation by its step; at first that of the step resumed from, if it was done."""

    def __post_init__(self) -> None:
        self.stopwatch = self.pace.stopwatch
        self._saved_at, self._overdue = monotonic(), False

    def is_over(self, step: int) -> bool:
        return step >= self.timeline.total_steps or self.early_stopping.is_due

    def record(self, state: TrainState, batch: Batch, result: StepResult) -> None:
        """Take note of a step, reading nothing from the device."""
        self._latest, self._batch = result, batch
        self.health.record(state.step, batch, result)
        self.shares.record(batch.sources, result.losses)
        if self.reporter:
            self.reporter.progress.advance()
        self.callbacks.call("on_step", state, result)

    def log_training(self, state: TrainState) -> None:
        pace, latest = self.pace.report(self._batch), self._latest
        rates = state.optimizers.rates(state.step - 1)
        norms = latest.group_norms if len(rates) > 1 else {}
        scalars = {
            "loss": latest.loss.item(),
            "grad_norm": latest.grad_norm.item(),
            # The first group is the one with the audio tower, or the head.
            "lr": next(iter(rates.values())),
            **{f"lr/{group}": rate for group, rate in rates.items()},
            **{f"grad_norm/{group}": norm.item() for group, norm in norms.items()},
            **state.task.scalars(),
            **pace,
            **self.shares.report(),
            **self.health.report(state.step),
        }
        if self.reporter:
            self.reporter.training(state.step, self.timeline.epoch_of(state.step), scalars)
        self.health.require_healthy()

    def confer(self) -> None:
        """Agree on what only some ranks can know. Raises `StoppedError` if any is asked to stop."""
        minutes = self.timeline.config.save_minutes
        overdue = minutes is not None and monotonic() - self._saved_at > 60 * minutes
        self._overdue, failed = self.world.agree(overdue, self.checkpoints.has_failed())
        if failed:
            self.checkpoints.wait()

    def sets_due(self, step: int, validation: Sequence[ValidationSet]) -> list[ValidationSet]:
        due = (data for data in validation if self.timeline.validation_due(step, data.intervals))
        return [] if step in self.results else list(due)

    def log_results(
        self, state: TrainState, sets: Sequence[ValidationSet], metrics: Mapping[str, float]
    ) -> None:
        self.results = {state.step: metrics}
        if self.reporter:
            self.reporter.results(state.step, self.timeline.epoch_of(state.step), metrics)
            self.reporter.examples(
                state.step, [(one, state.task.outcomes[one.name]) for one in sets]
            )
        self.callbacks.call("on_evaluation", state, metrics)
        self.early_stopping.see(metrics)
        if self.early_stopping.is_due:
            log.info("Stopping early: --early-stop-patience has run out")

    def save_if_due(self, state: TrainState, stopping: bool = False) -> None:
        """Start a checkpoint, which is written while training goes on."""
        step, results = state.step, self.results.get(state.step)
        lasting = stopping or self.timeline.save_due(step) or self.is_over(step)
        due = lasting or self._overdue or self.timeline.is_most_recent(step)
        if step and (due or results):
            with self.stopwatch.paused():
                if due or self.checkpoints.wants(results):
                    self.checkpoints.save(state, results, lasting)
                    self._saved_at, self._overdue = monotonic(), False

    def finish_saving(self) -> None:
        self.checkpoints.wait()
