"""Send rank 0's log messages to standard error, and to the run's `out.log`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tqdm import tqdm

LOGGERS = [logging.getLogger(name) for name in ("open_clap", "training")]


class AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # On a terminal, the bar already shows the progress.
        if not (getattr(record, "progress", False) and sys.stderr.isatty()):
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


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


def log_file(path: Path) -> logging.Handler:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    return handler
