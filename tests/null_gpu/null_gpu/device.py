"""The device of `run --compute`: a thread that does the streams' jobs while the host waits."""

import ctypes
import gc
import queue
import sys
import threading
import traceback
from functools import cache
from itertools import count

import torch

from . import driver

_jobs, _in_graphs, _tickets = {}, set(), count(1)
_requests = queue.SimpleQueue()


class IllegalAccess(RuntimeError):
    def __init__(self):
        super().__init__("an illegal memory access: the memory has been given back to the driver")


class Pointer:
    """A device tensor as a kernel knows it: an address, which keeps nothing alive."""

    __slots__ = ("address", "dtype", "is_conj", "shape", "strides")

    def __init__(self, tensor):
        self.address, self.dtype, self.is_conj = tensor.data_ptr(), tensor.dtype, tensor.is_conj()
        self.shape, self.strides = tensor.shape, tensor.stride()

    def open(self):
        """Make a CPU tensor of that very memory."""
        if not self.shape.numel():
            return torch.empty(self.shape, dtype=self.dtype)
        size = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        tensor = memory_at(self.address, size, self.dtype).as_strided(self.shape, self.strides)
        return tensor.conj() if self.is_conj else tensor


def memory_at(address, size, dtype):
    if not driver.is_mapped(address):
        raise IllegalAccess
    return torch.frombuffer(_all_memory(), dtype=dtype, count=size, offset=address - 1)


@cache
def _all_memory():
    return (ctypes.c_char * (1 << 62)).from_address(1)


def as_launched(tensor):
    """What a kernel keeps of an argument. One on the host is read at the launch."""
    return Pointer(tensor) if tensor.is_cuda else tensor.detach().clone()


def opened(value):
    """Turn what `as_launched` made of some arguments into arguments for the CPU."""
    if isinstance(value, Pointer):
        return value.open()
    if isinstance(value, list | tuple):
        return [opened(one) for one in value]
    if isinstance(value, dict):
        return {name: opened(one) for name, one in value.items()}
    return torch.device("cpu") if isinstance(value, torch.device) else value


def submit(stream, job, after=(0, 0)):
    """Queue a function on a stream, or record it if that is capturing. `after` is a mark."""
    _jobs[ticket := next(_tickets)] = job
    if driver.submit(stream, ticket, *after):
        _in_graphs.add(ticket)


def run_until(stream, jobs):
    """Wait until a stream has done that many jobs. Return whether the device has failed."""
    _start()
    _requests.put((stream, jobs, answer := queue.SimpleQueue()))
    return answer.get()


@cache
def _start():
    """A thread of its own has none of the host's modes, such as autocast."""
    threading.Thread(target=_serve, args=(torch.get_num_threads(),), daemon=True).start()


def _serve(threads):
    torch.set_num_threads(threads)
    failed = False
    while True:
        stream, jobs, answer = _requests.get()
        # The host may wait inside the allocator, which a collected tensor would then enter too.
        collects = gc.isenabled()
        gc.disable()
        try:
            while not failed and (ticket := driver.next_ticket(stream, jobs)):
                if ticket < 0:
                    raise IllegalAccess
                (_jobs[ticket] if ticket in _in_graphs else _jobs.pop(ticket))()
        except Exception:
            # As on a GPU, nothing works after a fault.
            failed = True
            print(f"null GPU: the device failed:\n{traceback.format_exc()}", file=sys.stderr)
        if collects:
            gc.enable()
        answer.put(failed)
