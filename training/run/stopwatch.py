"""Time the steps between two log lines, leaving out evaluations and saves."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from training.data.batch import Batch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._restart()

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass batches through, counting them and the time spent waiting for them."""
        asked = perf_counter()
        for batch in batches:
            self._waiting += perf_counter() - asked
            self._steps += 1
            yield batch
            asked = perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused_at = self._now()
        yield
        self._start += self._now() - paused_at

    def lap(self) -> tuple[int, float, float]:
        """Steps since the last lap, their seconds, and those of them spent waiting for data."""
        times = self._steps, self._now() - self._start, self._waiting
        self._restart()
        return times

    def _restart(self) -> None:
        self._start, self._waiting, self._steps = perf_counter(), 0.0, 0

    def _now(self) -> float:
        """The time at which the device has caught up with the host."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return perf_counter()
