"""Send each record to everything that shows or keeps it. Only rank 0 has a reporter."""

import logging
from collections.abc import Mapping

from training.evaluation.reports.tables import headlines
from training.run.console import Progress
from training.run.folder import RunFolder
from training.run.jsonl import JsonlLog
from training.run.trackers import open_trackers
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
        self._trackers = open_trackers(folder.path, run_id, settings, steps.start)
        self._train = JsonlLog(folder.path / "train.jsonl", steps.start)
        self._results = JsonlLog(folder.results, steps.start - (not scored))
        self.progress = Progress(steps.start, steps.stop)

    def training(self, step: int, epoch: int, scalars: Mapping[str, float]) -> None:
        record = {"step": step, "epoch": epoch, **scalars}
        self._train.append(record)
        self.progress.show(record)
        self._track(step, {"epoch": epoch, **scalars})

    def results(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        self._results.append({"step": step, "epoch": epoch, **metrics})
        shown = (f"{key} {value:.3f}" for key, value in headlines(metrics).items())
        log.info("step %d: %s", step, ", ".join(shown))
        self._track(step, metrics)

    def close(self) -> None:
        self.progress.close()
        for tracker in self._trackers:
            tracker.close()

    def _track(self, step: int, scalars: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.log(step, scalars)
