"""What the loop calls on to keep time, keep watch, log and save."""

from collections.abc import Mapping

from training.data.batch import Batch
from training.distributed.world import World
from training.run.checkpoints import Checkpoints
from training.run.health import Health
from training.run.reporter import Reporter
from training.run.shares import Shares
from training.run.stopwatch import Stopwatch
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
    ) -> None:
        self.timeline = timeline
        self.stopwatch = Stopwatch(world.device)
        self._checkpoints = checkpoints
        self._reporter = reporter
        self._health = health
        self._shares = shares

    def record(self, batch: Batch, result: StepResult) -> None:
        """Take note of a step, reading nothing from the device."""
        self._latest, self._batch_size = result, len(batch.clips)
        self._health.record(batch, result)
        self._shares.record(batch.sources, result.losses)
        if self._reporter:
            self._reporter.progress.advance()

    def log_training(self, state: TrainState) -> None:
        batch_time, data_time = self.stopwatch.lap()
        rates = state.optimizers.rates(state.step - 1)
        scalars = {
            "loss": self._latest.loss.item(),
            "grad_norm": self._latest.grad_norm.item(),
            # The first group is the one with the logit scale and the audio tower.
            "lr": next(iter(rates.values())),
            **{f"lr/{group}": rate for group, rate in rates.items()},
            **state.task.scalars(),
            "samples_per_second": self._batch_size * state.world.size / batch_time,
            "data_time": data_time,
            "batch_time": batch_time,
            **self._shares.report(),
            **self._health.report(state.step),
        }
        if self._reporter:
            self._reporter.training(state.step, self.timeline.epoch_of(state.step), scalars)
        self._health.require_healthy()

    def log_results(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._reporter:
            self._reporter.results(step, self.timeline.epoch_of(step), metrics)

    def save(self, state: TrainState) -> None:
        self._checkpoints.save(state)
