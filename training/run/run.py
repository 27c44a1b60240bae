"""What the loop calls on to keep time, keep watch, log and save."""

from collections.abc import Callable, Mapping, Sequence
from time import monotonic

from training.data.batch import Batch
from training.distributed.world import World
from training.evaluation.validation_set import ValidationSet
from training.run.checkpoints import Checkpoints
from training.run.health import Health
from training.run.pace import Pace
from training.run.reporter import Reporter
from training.run.shares import Shares
from training.run.timeline import Timeline
from training.state import StepResult, TrainState


class Run:
    """Every rank has one and makes the same calls; only that of rank 0 has a reporter."""

    def __init__(
        self,
        timeline: Timeline,
        checkpoints: Checkpoints,
        reporter: Reporter | None,
        world: World,
        health: Health,
        shares: Shares,
        pace: Pace,
        results: Mapping[int, Mapping[str, float]],
        after_step: Sequence[Callable[[], None]] = (),
    ) -> None:
        """`results` has the evaluation of the step that the run resumes from, if that was done."""
        self.timeline = timeline
        self.stopwatch = pace.stopwatch
        self._pace, self._after_step = pace, after_step
        self._checkpoints = checkpoints
        self._reporter = reporter
        self._world = world
        self._health = health
        self._shares = shares
        self._results = results
        self._saved_at = monotonic()
        self._overdue = False

    def record(self, batch: Batch, result: StepResult) -> None:
        """Take note of a step, reading nothing from the device."""
        self._latest, self._batch = result, batch
        self._health.record(batch, result)
        self._shares.record(batch.sources, result.losses)
        if self._reporter:
            self._reporter.progress.advance()
        for call in self._after_step:
            call()

    def log_training(self, state: TrainState) -> None:
        pace = self._pace.report(self._batch)
        rates = state.optimizers.rates(state.step - 1)
        scalars = {
            "loss": self._latest.loss.item(),
            "grad_norm": self._latest.grad_norm.item(),
            # The first group is the one with the logit scale and the audio tower, or the head.
            "lr": next(iter(rates.values())),
            **{f"lr/{group}": rate for group, rate in rates.items()},
            **state.task.scalars(),
            **pace,
            **self._shares.report(),
            **self._health.report(state.step),
        }
        if self._reporter:
            self._reporter.training(state.step, self.timeline.epoch_of(state.step), scalars)
        self._health.require_healthy()

    def confer(self) -> None:
        """Agree on what only some ranks can know. Raises `StoppedError` if any is asked to stop."""
        minutes = self.timeline.config.save_minutes
        overdue = minutes is not None and monotonic() - self._saved_at > 60 * minutes
        self._overdue, failed = self._world.agree(overdue, self._checkpoints.has_failed())
        if failed:
            self._checkpoints.wait()

    def sets_due(self, step: int, validation: Sequence[ValidationSet]) -> list[ValidationSet]:
        due = (data for data in validation if self.timeline.validation_due(step, data.intervals))
        return [] if step in self._results else list(due)

    def log_results(self, step: int, metrics: Mapping[str, float]) -> None:
        self._results = {step: metrics}
        if self._reporter:
            self._reporter.results(step, self.timeline.epoch_of(step), metrics)

    def save_if_due(self, state: TrainState, stopping: bool = False) -> None:
        """Start a checkpoint, which is written while training goes on."""
        step, results = state.step, self._results.get(state.step)
        lasting = stopping or self.timeline.save_due(step)
        if step and (lasting or self._overdue or results):
            with self.stopwatch.paused():
                if lasting or self._overdue or self._checkpoints.wants(results):
                    self._checkpoints.save(state, results, lasting)
                    self._saved_at, self._overdue = monotonic(), False

    def finish_saving(self) -> None:
        self._checkpoints.wait()
