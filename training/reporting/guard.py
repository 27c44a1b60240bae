"""Catch errors from trackers and reports, so that they cannot stop training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from open_clap.messages import first_line

log = logging.getLogger(__name__)


class Guard:
    def __init__(self) -> None:
        self._failed: set[str] = set()

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Warn of the first error under this name, and pass over the later ones."""
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                log.warning("%s failed, and the work goes on: %s", name, first_line(error))
            self._failed.add(name)
