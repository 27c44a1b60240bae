"""Send rank 0's log messages to standard error, and to the run's `out.log`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tqdm import tqdm

from open_clap.io.urls import without_secrets

LOGGERS = [logging.getLogger(name) for name in ("open_clap", "training")]


class AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # On a terminal, the bar already shows the progress.
        if not (getattr(record, "progress", False) and sys.stderr.isatty()):
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + without_secrets(record.getMessage()), file=sys.stderr)


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    for logger in LOGGERS:
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in LOGGERS:
            logger.removeHandler(handler)
            logger.propagate = not logger.handlers
        handler.close()


def console(is_main: bool) -> AbstractContextManager[None]:
    """Show rank 0's messages, and of the others' those that rank 0 cannot know of."""
    handler = AboveTheBar()
    handler.addFilter(lambda record: is_main or getattr(record, "any_rank", False))
    return logging_to(handler)


class RunLog(logging.Handler):
    """A run's `out.log`. Messages wait in memory until the folder is known to be this run's."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
        self._path: Path | None = None
        self._lines: list[str] = []
        self._has_failed = False

    def open(self, path: Path) -> None:
        self._path = path
        self._write()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(without_secrets(self.format(record)) + "\n")
        self._write()

    def _write(self) -> None:
        if not self._path:
            return
        lines, self._lines = self._lines, []
        try:
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)
        except OSError as error:
            if not self._has_failed:
                problem = f"cannot write {self._path} ({error.strerror}), and the work goes on"
                tqdm.write(f"warning: {problem}", file=sys.stderr)
            self._has_failed = True
