"""Keep Python's cycle collector from running more often than is of use."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# The default of 700 has the collector go through torch's objects again and again as they load.
OBJECTS_BETWEEN_COLLECTIONS = 20_000


def collect_less() -> None:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause Python's cycle collector inside this block."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
