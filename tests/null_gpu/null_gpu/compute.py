"""Make the null GPU compute, for `run --compute`.

Torch's real CUDA kernel runs first, and allocates the results. A job is then queued on its stream,
in which a CPU kernel works on those very addresses. A capture only records jobs, and a replay
queues them. None runs until the host waits, so a missing wait or a reused block shows.
"""

import atexit
import ctypes
import traceback
from ctypes import CFUNCTYPE, c_char_p, c_int, c_long, c_size_t, c_void_p

import torch

from . import collectives, device, driver, interpreter
from .cpu_kernels import run_on_cpu
from .device import Pointer, as_launched, opened
from .operators import intercept, map_tensors, tensors_in
from .patching import after_import, around

# Torch tags `index` too, which leaves that to `nonzero`.
SIZED_BY_VALUES = {
    *("nonzero", "masked_select", "bincount", "repeat_interleave", "equal"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}


class Hooks(ctypes.Structure):
    _fields_ = (
        ("run_until", CFUNCTYPE(c_int, c_void_p, c_long)),
        ("connect", CFUNCTYPE(c_int, c_void_p, c_char_p, c_int, c_int)),
        (
            "collective",
            CFUNCTYPE(c_int, c_void_p, c_char_p, *[c_void_p] * 2, c_size_t, c_int, c_int, c_void_p),
        ),
    )


def install():
    functions = device.run_until, collectives.connect, collectives.queue
    kinds = (kind for _, kind in Hooks._fields_)
    hooks = Hooks(*(kind(_with_status(one)) for kind, one in zip(kinds, functions, strict=True)))
    driver.set_hooks(ctypes.addressof(hooks))
    # This keeps them alive, for as long as Python can be called.
    atexit.register(lambda _: driver.set_hooks(None), hooks)
    intercept(_stand_in)
    _Draws.watch_graphs()
    after_import("triton.runtime.interpreter", interpreter.queue_kernels)
    after_import("torch._inductor.runtime.triton_heuristics", interpreter.adapt_inductor)


def _with_status(function):
    def call(*arguments):
        try:
            return int(bool(function(*arguments)))
        except BaseException:
            traceback.print_exc()
            return 1

    return call


def _stand_in(operator, kernel, args, kwargs):
    name = operator._opname
    if name in SIZED_BY_VALUES:
        return _at_once(operator, args, kwargs)
    if name == "copy_" and _crosses_the_bus(*args[:2]):
        # The driver does the copy, and the operators that torch calls around it any conversion.
        return kernel(muted=False)[0]
    if name == "fill_" and _Draws.replaying:
        _Draws.replaying.filled.append(Pointer(args[0]))
    draws = _Draws.before(operator, args, kwargs)
    result, stream = kernel()
    if stream is None:
        return result
    given, seed = map_tensors(as_launched, (args, kwargs)), draws and draws(stream)
    results = result if isinstance(result, list | tuple) else [result]
    # What an operator returns on the host, such as a seed, its real kernel has written.
    outputs = [Pointer(one) if one is not None and one.is_cuda else None for one in results]

    def job():
        run_on_cpu(operator, *opened(given), opened(outputs), seed and seed())

    device.submit(stream, job)
    return result


def _crosses_the_bus(target, source):
    return isinstance(source, torch.Tensor) and target.is_cuda != source.is_cuda


def _at_once(operator, args, kwargs):
    """Wait for the inputs of an operator whose result the host must see, as its kernel would."""
    place = next(one.device for one in tensors_in(args) if one.is_cuda)
    with driver.muting(False):
        on_host = map_tensors(torch.Tensor.cpu, args)
        result = operator.overloadpacket(*on_host, **{n: kwargs[n] for n in kwargs if n != "out"})
        result = map_tensors(lambda one: one.to(place), result)
        return kwargs["out"].resize_(result.shape).copy_(result) if "out" in kwargs else result


class _Draws:
    """A graph's random numbers.

    A kernel's numbers follow from its generator's seed and offset. A graph reads those from two
    places on the device, which torch fills before each replay, and adds its own count of draws.
    """

    replaying = None
    _of_capture = {}  # noqa: RUF012
    _counts = {}  # noqa: RUF012
    """By operator and shapes, how far its real kernel moves the offset. A capture hides that."""

    def __init__(self):
        self.filled, self.drawn = [], 0

    @classmethod
    def before(cls, operator, args, kwargs):
        """Call this before an operator's kernel, and its result with the stream after that.

        That gives a function, with which a job finds its seed and offset.
        """
        if torch.Tag.nondeterministic_seeded not in operator.tags or "backward" in operator._opname:
            return None
        sizes = map_tensors(lambda one: (one.shape, one.dtype), args)
        key = operator, str(sizes)
        if torch.cuda.is_current_stream_capturing():
            return lambda stream: cls._of_capture[driver.capture_id(stream)]._next(key)
        generators = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Generator)]
        default = torch.cuda.default_generators[torch.cuda.current_device()]
        generator = next(iter(generators), default)
        place = generator.initial_seed(), generator.get_offset()

        def after(_):
            cls._counts[key] = generator.get_offset() - place[1]
            return lambda: place

        return after

    def _next(self, key):
        own, count = self.drawn, self._counts.get(key, 4)
        self.drawn += count

        def read():
            seed, offset = (one.open().item() for one in self.filled[-2:])
            return seed % 2**64, offset + own

        return read if count else lambda: (0, 0)

    @classmethod
    def watch_graphs(cls):
        @around(torch.cuda.CUDAGraph, "capture_begin")
        def _(begin, graph, *args, **kwargs):
            begin(graph, *args, **kwargs)
            capture = driver.capture_id(torch.cuda.current_stream().cuda_stream)
            graph.draws = cls._of_capture[capture] = cls()

        @around(torch.cuda.CUDAGraph, "replay")
        def _(replay, graph):
            cls.replaying, graph.draws.filled = graph.draws, graph.draws.filled[-2:]
            try:
                replay(graph)
            finally:
                cls.replaying = None
