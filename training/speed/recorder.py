"""CUDA's side of the graphs: one tower's stream, memory pool and random state."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import isfinite
from weakref import WeakSet

import torch
from torch import Tensor

from open_clap.collector import without_collecting

# For evaluation, and for the batches that wait on the device.
SPARE_BYTES = 2 << 30
# Torch has this many of each priority, and hands them out in turn.
STREAMS = 32

Work = Callable[[], Sequence[Tensor]]

_recorders: "WeakSet[Recorder]" = WeakSet()


class Recorder:
    """Captures one tower's CUDA graphs, and replays them on a stream of its own.

    They never run at once, so they share their memory. Another recorder's may run beside them.
    """

    def __init__(self, is_urgent: bool) -> None:
        """With `is_urgent`, its kernels go first when both towers have some ready."""
        self._stream = _unused_stream(priority=-is_urgent)
        self._default_random = torch.cuda.default_generators[self._stream.device.index]
        self._graphs: list[torch.cuda.CUDAGraph] = []
        _recorders.add(self)

    def start_afresh(self) -> None:
        """Destroy all the graphs, and give their memory back.

        They go together, since destroying one frees the cuBLAS workspace that the others on its
        stream still use (pytorch#193402).
        """
        torch.cuda.synchronize()
        while self._graphs:
            self._graphs.pop().reset()
        gc.collect()
        self._pool = torch.cuda.graph_pool_handle()
        # Up to torch 2.11, all graphs of a random state read its offset from one place on the
        # device, which the other tower would overwrite while this one runs.
        self._random = self._default_random.clone_state()

    def warm_up(self, work: Work) -> tuple[Sequence[Tensor], int]:
        """Do the work once, since compiling and libraries' first calls cannot be captured.

        Returns:
            Its results, and the most memory that it took at once, in bytes.
        """
        with self._on_own_stream():
            torch.cuda.reset_peak_memory_stats()
            return work(), torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def record(self, work: Work) -> tuple[Callable[[], None], Sequence[Tensor]]:
        """Return a function that starts the work again, and the tensors that it overwrites.

        The work then follows all that the current stream has queued. `join` waits for its end.
        """
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # The collector might destroy an old graph, which CUDA forbids during a capture.
        with self._on_own_stream(), self._with_own_random_state(), without_collecting():
            torch.cuda.empty_cache()
            # NCCL's watchdog goes on asking about its events meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = work()
            except BaseException:
                self._abandon(graph)
                raise
            graph.capture_end()
        return partial(self._replay, graph), results

    def join(self) -> None:
        """Make the current stream wait for the replays that have been started."""
        torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """Launch a graph, which draws the random numbers that a plain pass would draw now."""
        default, current = self._default_random, torch.cuda.current_stream(self._stream.device)
        self._random.manual_seed(default.initial_seed()).set_offset(default.get_offset())
        self._stream.wait_stream(current)
        torch.cuda.set_stream(self._stream)
        try:
            graph.replay()
        finally:
            torch.cuda.set_stream(current)
        default.set_offset(self._random.get_offset())

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """End a capture that has failed. If CUDA has voided it, torch skips its own clearing up."""
        try:
            with warnings.catch_warnings(action="ignore"):
                graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize()

    @contextmanager
    def _with_own_random_state(self) -> Iterator[None]:
        usual = self._default_random.graphsafe_get_state()
        self._default_random.graphsafe_set_state(self._random)
        try:
            yield
        finally:
            self._default_random.graphsafe_set_state(usual)


class Headroom:
    """The memory that graphs must leave free, since nothing else can use theirs between steps."""

    def __init__(self) -> None:
        self.bytes, self._is_measured = float(SPARE_BYTES), False
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()

    def measure_once(self) -> None:
        """Add what the first log-mels took. Call this before any recording."""
        if not self._is_measured:
            self._is_measured = True
            self.keep_free(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())

    def keep_free(self, more: float) -> None:
        """Add to it, unless that is more than there can be."""
        self.bytes += more if isfinite(more) else 0


def _unused_stream(priority: int) -> torch.cuda.Stream:
    """Find a stream that no other recorder has, not even an earlier run's in this process."""
    gc.collect()
    taken = {recorder._stream for recorder in _recorders}
    for _ in range(STREAMS):
        if (stream := torch.cuda.Stream(priority=priority)) not in taken:
            return stream
    raise RuntimeError("other runs in this process hold all the streams")
