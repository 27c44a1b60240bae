"""The null GPU's counters, for a process that `run` started."""

import ctypes
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def counters() -> dict[str, Any]:
    """The totals of this process so far."""
    read = ctypes.CDLL(None).null_gpu_counters
    read.restype = ctypes.c_char_p
    return json.loads(read())


@contextmanager
def counting() -> Iterator[dict[str, Any]]:
    """Once the block ends, the dict holds what it added.

    `devices` are those that it touched first, and `pinned_bytes` is still the process's peak.
    """
    before, added = counters(), {}
    try:
        yield added
    finally:
        after = counters()
        added["devices"] = sorted({*after.pop("devices")} - {*before["devices"]})
        added["pinned_bytes"] = after.pop("pinned_bytes")
        added.update({name: after[name] - before[name] for name in after})
