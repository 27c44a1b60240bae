"""What a person reads: messages, the progress bar and the closing table, all on standard error."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tqdm import tqdm

LOGGERS = [logging.getLogger(name) for name in ("open_clap", "training")]
log = logging.getLogger(__name__)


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
