"""What happens between a run's steps: logging, evaluating, saving and agreeing to stop."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic

import torch

from open_clap.errors import InputError
from open_clap.weights.checkpoint import checkpoints_in, read_state
from open_clap.weights.history import main_scores
from training import train
from training.checkpoint.folder import RunFolder, read_records
from training.checkpoint.manager import CheckpointManager, store_base
from training.checkpoint.retention import EarlyStopping, Retention, Score
from training.data.batch import Batch
from training.distributed.parallel import Sharded
from training.distributed.stopping import DivergedError
from training.evaluation.validation_set import ValidationSet
from training.optim.buffers import share_statistics
from training.reporting.callbacks import Callbacks, profiling
from training.reporting.meters import HealthMeter, SourceMeter, ThroughputMeter, decodes_audio
from training.reporting.reporter import Reporter
from training.settings.sections import StepSchedule, flatten, public_settings
from training.state import StepResult, TrainState

log = logging.getLogger(__name__)


class RunMonitor:
    """Logs, evaluates and saves a run as the loop goes on. Every rank makes the same calls."""

    def __init__(
        self,
        state: TrainState,
        schedule: StepSchedule,
        folder: RunFolder,
        run_id: str,
        callbacks: Callbacks,
        score: Score,
        files: Mapping[Path, bytes],
        results: Mapping[str, float] | None,
        stack: ExitStack,
    ) -> None:
        """Open the run's checkpoints and logs, which `stack` closes.

        Args:
            files: those that go into each checkpoint.
            results: the evaluation of the present step, unless that is still owed.
        """
        task, settings, world = state.task, state.task.settings, state.task.world
        self.state, self.task, self.settings, self.world = state, task, settings, world
        self.schedule, self._callbacks = schedule, callbacks
        self._results = {} if results is None else {state.step: results}
        """The latest evaluation, by its step."""

        weights = task.weights()
        frozen = {name: weights[name] for name in task.base_names}
        self.base = store_base(frozen, folder.path, settings.start.run, world) if frozen else None
        self._retention = Retention(folder.checkpoints, settings.keeping, score)
        self.checkpoints = CheckpointManager(
            folder.checkpoints,
            self._retention,
            files,
            run_id,
            world,
            sharded=isinstance(state.parallel, Sharded),
            on_save=partial(callbacks.call, "on_save"),
            base=self.base,
        )
        stack.callback(self.checkpoints.close)
        self._saved_at = monotonic()

        steps = range(state.step, schedule.total_steps)

        def reporter() -> Reporter:
            shown = settings.tracking, settings.model.front_end, public_settings(settings)
            opened = Reporter(folder, run_id, *shown, steps, scored=results is not None)
            stack.push(lambda kind, *_: opened.close(failed=kind is not None))
            return opened

        self._reporter = world.run_on_all_ranks(reporter if world.is_main else lambda: None)
        self._early_stopping = EarlyStopping(settings.keeping, score)
        saved = world.on_main(lambda: [*map(read_state, checkpoints_in(folder.checkpoints)[-1:])])
        self._is_at_start = not saved
        task.start_results = saved[0].get("start_results") if saved else None
        for record in world.on_main(lambda: read_records(folder.results)):
            self._early_stopping.see(record)
            if not record["step"]:
                task.start_results = main_scores(record)
        if settings.run.profile:
            advance = stack.enter_context(profiling(folder.path / "profile", world, len(steps)))
            callbacks.listen("on_step", lambda *_: advance())
        self._health = HealthMeter(state.world, settings.data, task.data.clips_to_judge_by)
        self._sources = SourceMeter(task.data.source_names, state.world)
        workers = task.data.workers if decodes_audio(flatten(settings)) else None
        self._throughput = ThroughputMeter(state.world, state.precision.dtype, workers)
        self.stopwatch = self._throughput.stopwatch

    def is_over(self) -> bool:
        return self.state.step >= self.schedule.total_steps or self._early_stopping.is_due

    def before_step(self, batch: Batch) -> None:
        """Raise on all ranks if the run is to stop, has met an error, or has too much bad data."""
        self._health.record_batch(batch)
        none_allowed = not self.settings.data.max_bad_fraction
        must_judge = self.sync_errors(none_allowed and bool(batch.problems))
        if must_judge or self.schedule.log_due(self.state.step + 1):
            self._health.gather_problems()
            self.world.run_on_all_ranks(self._health.require_usable_clips)

    def after_step(self, batch: Batch, result: StepResult) -> None:
        """Count a step, and log it if that is due."""
        if self.settings.optim.on_non_finite == "stop" and result.skipped:
            raise DivergedError(
                f"step {self.state.step} had a loss of {result.loss:g} and a gradient norm of "
                f"{result.grad_norm:g}, and --on-non-finite is stop"
            )
        self._health.record_step(result.skipped)
        self._sources.record(batch.sources, result.losses)
        if self._reporter:
            self._reporter.progress.advance()
        with self.world.deferring_errors():
            self._callbacks.call("on_step", self.state, result)
        if self.schedule.log_due(self.state.step):
            self._log(batch, result)

    def evaluate_and_save(self, validation: Sequence[ValidationSet]) -> None:
        """Do whichever of the two is due, in that order: a checkpoint holds its step's scores."""
        step = self.state.step
        due = [data for data in validation if self.schedule.validation_due(step, data.intervals)]
        if due and step not in self._results:
            with self.stopwatch.paused():
                self._evaluate(due)
        if self._is_at_start:
            self._score_start(validation)
        self._save_if_due()

    def restore_best(self) -> None:
        """Under `--early-stop-patience`, go back to the best step once training is over."""
        state, world = self.state, self.world
        if not self.settings.keeping.early_stop_patience:
            return
        if best := world.on_main(
            lambda: self._retention.better_than(self._results.get(state.step))
        ):
            world.on_main(lambda: read_state(best, verify=True))
            world.run_on_all_ranks(lambda: state.load(best))
            self.task.outcomes = {}
            log.info("The model is that of step %d, whose checkpoint scored best", state.step)

    def sync_errors(self, flag: bool = False) -> bool:
        """Agree on what only some ranks can know: a signal, an error, the time, and `flag`."""
        minutes = self.settings.loop.save_minutes
        overdue = minutes is not None and monotonic() - self._saved_at > 60 * minutes
        overdue, failed, flag = self.world.sync_errors(overdue, self.checkpoints.has_failed(), flag)
        if failed:
            self.checkpoints.wait()
        if overdue:
            self._save_if_due(overdue=True)
        return flag

    def _log(self, batch: Batch, result: StepResult) -> None:
        state, step = self.state, self.state.step
        throughput = self._throughput.report(len(batch.clips), self.task.flops(batch))
        rates = state.optimizers.rates(step - 1)
        norms = result.group_norms if len(rates) > 1 else {}
        terms = state.world.mean(torch.stack([*state.terms.values()]).mean(1)).tolist()
        scalars = {
            "loss": result.loss.item(),
            **{f"term/{name}": value for name, value in zip(state.terms, terms, strict=True)},
            "grad_norm": result.grad_norm.item(),
            # The first group is the one with the audio tower, or the head.
            "lr": next(iter(rates.values())),
            **{f"lr/{group}": rate for group, rate in rates.items()},
            **{f"grad_norm/{group}": norm.item() for group, norm in norms.items()},
            **self.task.scalars(),
            **throughput,
            **self._sources.report(),
            **self._health.report(step),
        }
        if self._reporter:
            with self.world.deferring_errors():
                self._reporter.training(step, self.schedule.epoch_of(step), scalars)
        self._health.require_progress()

    def _evaluate(self, sets: Sequence[ValidationSet]) -> None:
        step, metrics = self.state.step, train.evaluate(self.state, sets)
        reporter, epoch = self._reporter, self.schedule.epoch_of(step)
        self.world.run_on_all_ranks(
            lambda: reporter.results(step, epoch, metrics) if reporter else None
        )
        self._results = {step: metrics}
        if reporter:
            reporter.examples(step, [(one, self.task.outcomes[one.name]) for one in sets])
        with self.world.deferring_errors():
            self._callbacks.call("on_evaluation", self.state, metrics)
        self._early_stopping.see(metrics)
        if self._early_stopping.is_due:
            log.info("Stopping early: --early-stop-patience has run out")

    def _score_start(self, sets: Sequence[ValidationSet]) -> None:
        """Keep the starting weights' scores, which a model card has beside the trained ones'."""
        results, self._is_at_start = self._results.get(self.state.step), False
        if sets and not results and self.task.starts_trained:
            log.info("Scoring the starting weights, for the model card")
            with self.stopwatch.paused():
                results = train.evaluate(self.state, sets)
        self.task.start_results = main_scores(results)

    def _save_if_due(self, stopping: bool = False, overdue: bool = False) -> None:
        """Start a checkpoint, which is written while training goes on."""
        state, step, results = self.state, self.state.step, self._results.get(self.state.step)
        # Step 0 is saved only for its score: training may never better the starting weights.
        lasting = step > 0 and (stopping or self.schedule.save_due(step) or self.is_over())
        due = step > 0 and (lasting or overdue or self.schedule.is_most_recent(step))
        if due or results:
            with self.stopwatch.paused():
                if due or self.checkpoints.wants(results):
                    state.require_finite()
                    share_statistics(state.task.model, state.world)
                    scaler = state.precision.scaler.state_dict()
                    start = self.task.start_results
                    self.checkpoints.save(step, state.tensors(), scaler, results, lasting, start)
                    self._saved_at = monotonic()

    def save_now(self) -> None:
        self._save_if_due(stopping=True)
        self.checkpoints.wait()

    def save_after(self, error: Exception) -> None:
        """Save before an error ends the run, if the state is sound and all ranks are here to."""
        all_here = self.world.size == 1 or error is self.world.shared_error
        state = self.state
        if all_here and state.step and not (state.is_mid_step or isinstance(error, DivergedError)):
            try:
                self.save_now()
            except (InputError, DivergedError) as failure:
                log.warning("step %d is not saved: %s", state.step, failure)
            else:
                log.info("Saved at step %d; the same command resumes", state.step)
