"""Send each record to everything that shows or keeps it. Only rank 0 has a reporter."""

import logging
from collections.abc import Mapping

from training.evaluation.outcome import Outcome
from training.evaluation.reports.tables import headlines
from training.evaluation.validation_set import ValidationSet
from training.reporting.examples import showcase_of, store_showcases
from training.reporting.guard import Guard
from training.reporting.page import write_report
from training.reporting.trackers import Trackers
from training.run.console import Progress
from training.run.folder import RunFolder
from training.run.jsonl import JsonlLog
from training.settings.sections import Settings

log = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self, folder: RunFolder, run_id: str, settings: Settings, steps: range, scored: bool
    ) -> None:
        """Continue the logs from the start of `steps`, which are the ones still to take.

        Args:
            scored: whether the evaluation after the step before them counts as done.
        """
        self._folder, self._settings, self._is_stale = folder, settings, False
        self._guarded = Guard()
        self._trackers = Trackers(folder.path, run_id, settings, steps.start)
        self._train = JsonlLog(folder.train_log, steps.start)
        self._results = JsonlLog(folder.results, steps.start - (not scored))
        if not settings.tracking.examples:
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
        self._trackers.log(step, metrics)
        self._is_stale = True

    def examples(self, step: int, scored: list[tuple[ValidationSet, Outcome]]) -> None:
        """Show clips from the sets that were just evaluated, and refresh the report."""
        if self._settings.tracking.examples:
            with self._guarded("Choosing examples"):
                self._show(step, scored)
        self.refresh()

    def _show(self, step: int, scored: list[tuple[ValidationSet, Outcome]]) -> None:
        showcases = {
            data.name: showcase_of(data, outcome.retrieved, self._settings.model.front_end)
            for data, outcome in scored
            if outcome.retrieved
        }
        for name, showcase in showcases.items():
            self._trackers.show(step, name, showcase)
        if showcases:
            store_showcases(self._folder.examples, step, showcases)

    def refresh(self) -> None:
        if self._is_stale:
            self._is_stale = False
            with self._guarded(self._folder.report.name):
                write_report([self._folder], self._folder.report)

    def close(self) -> None:
        self.progress.close()
        self.refresh()
        self._trackers.close()
