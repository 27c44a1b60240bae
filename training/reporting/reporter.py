"""Send each record to everything that shows or keeps it. Only rank 0 has a reporter."""

import logging
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from open_clap.config import FrontEndConfig
from training.checkpoint.folder import JsonlLog, RunFolder, read_records
from training.evaluation.outcome import Outcome
from training.evaluation.reports.tables import headlines
from training.evaluation.validation_set import ValidationSet
from training.reporting.examples import showcase_of, store_showcases
from training.reporting.findings import forgetting
from training.reporting.page import write_report
from training.reporting.timelines import timelines_of
from training.reporting.trackers import Guard, Trackers
from training.settings.sections import TrackingConfig

log = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self,
        folder: RunFolder,
        run_id: str,
        config: TrackingConfig,
        front_end: FrontEndConfig,
        settings: Mapping[str, Any],
        steps: range,
        scored: bool,
    ) -> None:
        """Continue the logs from the start of `steps`, which are the ones still to take.

        Args:
            settings: all of the run's, by name, for the trackers to show.
            scored: whether the evaluation after the step before them counts as done.
        """
        self._folder, self._config, self._front_end = folder, config, front_end
        self._is_stale = False
        self._guarded = Guard()
        self._trackers = Trackers(folder.path, run_id, config, settings, steps.start)
        self._train = JsonlLog(folder.train_log, steps.start)
        self._results = JsonlLog(folder.results, steps.start - (not scored))
        if not config.examples:
            folder.examples.unlink(missing_ok=True)
        self.progress = Progress(steps.start, steps.stop)

    def training(self, step: int, epoch: int, scalars: Mapping[str, float]) -> None:
        record = {"step": step, "epoch": epoch, **scalars}
        self._train.append(record)
        self.progress.show(record)
        self._trackers.log(step, {"epoch": epoch, **scalars})
        self._is_stale = True

    def results(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        self._results.append({"step": step, "epoch": epoch, **metrics})
        shown = (f"{key} {value:.3f}" for key, value in headlines(metrics).items())
        log.info("step %d: %s", step, ", ".join(shown))
        for warning in forgetting([*read_records(self._folder.results)[:1], metrics]):
            log.warning("%s", warning)
        self._trackers.log(step, metrics)
        self._is_stale = True

    def examples(self, step: int, scored: list[tuple[ValidationSet, Outcome]]) -> None:
        """Show clips from the sets that were just evaluated, and refresh the report."""
        if self._config.examples:
            with self._guarded("Choosing examples"):
                self._show(step, scored)
        self.refresh()

    def _show(self, step: int, scored: list[tuple[ValidationSet, Outcome]]) -> None:
        showcases = {
            data.name: showcase_of(data, outcome.retrieved, self._front_end)
            for data, outcome in scored
            if outcome.retrieved
        }
        for name, showcase in showcases.items():
            self._trackers.show(step, name, showcase)
        if showcases:
            timelines = {
                data.name: timelines_of(data, outcome.detected)
                for data, outcome in scored
                if outcome.detected
            }
            store_showcases(self._folder.examples, step, showcases, timelines)

    def refresh(self) -> None:
        if self._is_stale:
            self._is_stale = False
            with self._guarded(self._folder.report.name):
                write_report([self._folder], self._folder.report)

    def close(self, failed: bool = False) -> None:
        self.progress.close()
        self.refresh()
        self._trackers.close(failed)


class Progress:
    """A bar on a terminal; elsewhere, such as in a batch job's output, a line for each log step."""

    def __init__(self, step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._bar = tqdm(
            initial=step, total=total_steps, unit="step", disable=None, dynamic_ncols=True
        )

    def advance(self) -> None:
        self._bar.update()

    def show(self, record: Mapping[str, float]) -> None:
        figures = f"loss {record['loss']:.3f}, {record['samples_per_second']:.1f} clips/s"
        self._bar.set_postfix_str(f"epoch {record['epoch']}, {figures}", refresh=False)
        left = tqdm.format_interval((self._total_steps - record["step"]) * record["batch_time"])
        line = f"step {record['step']}/{self._total_steps}, epoch {record['epoch']}"
        log.info("%s: %s, %s left", line, figures, left, extra={"progress": True})

    def close(self) -> None:
        self._bar.close()
