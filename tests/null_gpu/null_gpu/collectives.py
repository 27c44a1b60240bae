"""NCCL for `run --compute`: gloo carries the bytes, when a collective's turn comes."""

import threading
import time
from datetime import timedelta
from pathlib import Path
from tempfile import gettempdir

import torch
from torch import distributed as dist

from . import device, driver

# In the order of NCCL's enums.
TYPES = [
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16),
]
REDUCTIONS = [torch.sum, torch.prod, torch.amax, torch.amin, torch.mean]
PATIENCE = timedelta(hours=1)
POLL_SECONDS = 0.25

_communicators = {}


def connect(handle, name, size, rank):
    _communicators[handle] = _Communicator(name.decode(), size, rank)


def queue(handle, name, *details):
    _communicators[handle].queue(name.decode(), *details)


class _Communicator:
    def __init__(self, name, size, rank):
        self._size, self._rank = size, rank
        self._store = dist.FileStore(str(Path(gettempdir(), f"null-gpu-{name}")), size)
        self._gloo = dist.ProcessGroupGloo(self._store, rank, size, PATIENCE)
        self._latest, self._begun = (0, 0), 0
        threading.Thread(target=self._keep_up, daemon=True).start()

    def queue(self, name, source, target, count, kind, operation, stream):
        """Queue a collective behind this communicator's last one, on whichever stream that is."""
        dtype, rank = TYPES[kind], self._rank

        def job():
            size = count * (self._size if name == "reduce_scatter" else 1)
            parts = self._gather(device.memory_at(source, size, dtype))
            if name == "all_gather":
                result = parts.flatten()
            elif name == "broadcast":
                result = parts[operation]
            else:
                first = rank * count * (name == "reduce_scatter")
                result = REDUCTIONS[operation](parts[:, first : first + count], 0)
            device.memory_at(target, len(result), dtype).copy_(result)

        if count:
            device.submit(stream, job, after=self._latest)
            self._latest = stream, driver.queued(stream)

    def _gather(self, own):
        """Stack all ranks' tensors."""
        self._store.set(str(self._begun), "")
        self._begun += 1
        parts = own.new_empty(self._size, len(own))
        self._gloo.allgather([[*parts.view(torch.uint8)]], [own.view(torch.uint8)]).wait()
        return parts

    def _keep_up(self):
        """Get on with the queues if another rank has been waiting for this one's next collective.

        A real device would. Without it, the two might wait for each other for ever.
        """
        awaited = None
        while True:
            time.sleep(POLL_SECONDS)
            if awaited == self._begun:
                device.run_until(*self._latest)
            begun = self._begun
            awaited = begun if self._store.check([str(begun)]) else None
