"""Decode the next files while the model hears the present ones."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

# FFmpeg and soxr release the interpreter's lock. More threads than this only queue for it.
THREADS = 8
# Enough for a GPU's next batch.
AHEAD = 64


def read_ahead(
    read: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Callable[[], Result]]:
    """For each item in turn, yield a function that returns `read(item)`, or raises its error."""
    if device.type == "cpu":
        # The model already keeps all cores busy.
        yield from (partial(read, item) for item in items)
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(THREADS)
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > AHEAD:
                yield pending.popleft().result
        yield from (future.result for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)
