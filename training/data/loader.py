"""Make batches in worker processes, and bring them to the device with one copy on the host.

Workers write each clip straight into shared memory that is pinned once and reused. Where whole
batches for all of them would take too much of it, each makes a piece of a batch.
"""

import io
import logging
import mmap
import multiprocessing
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from math import ceil, prod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from open_clap.audio.fit import Empty
from training.data.batch import Batch
from training.data.workers import in_workers
from training.distributed.launcher import rank_cores
from training.settings.data import DataConfig

log = logging.getLogger(__name__)

# With a checkpoint's staging buffer, a rank stays under 1 GiB of pinned memory.
TRAINING_BYTES, EVALUATION_BYTES = 576 << 20, 240 << 20
MAX_AUTO_WORKERS = 24
ALIGNMENT = 64

MakeBatch = Callable[[Any, Empty], Batch]
"""From some rows of a plan to their batch, whose audio it writes into tensors from `Empty`."""


def count_workers(config: DataConfig, device: torch.device) -> int:
    """Choose the number of a loader's workers.

    One for each of a rank's cores, of which driving a GPU takes little. On a CPU, just one.
    """
    most = 1 if device.type == "cpu" else MAX_AUTO_WORKERS
    return config.workers_or(min(rank_cores(), most))


@dataclass(frozen=True, kw_only=True)
class Prefetch:
    """How batches are cut into pieces, and how many of those are made ahead."""

    workers: int
    rows: int
    """In a piece."""
    row_bytes: int
    pieces: int
    """In a batch."""
    depth: int
    """The pieces that each worker is given at a time."""

    @classmethod
    def within(cls, budget: int, rows: int, row_bytes: int, workers: int, batches: int) -> Self:
        """Let each worker make up to `batches` batches of `rows` ahead, in `budget` bytes.

        One batch is in use and at least one is being made, even if that takes more.
        """
        share = min(batches * rows, max(budget // row_bytes - rows, rows) // max(workers, 1))
        # With two pieces in hand, a worker does not wait for its next one.
        pieces = ceil(rows / max(1, min(rows, share // min(batches, 2))))
        size = ceil(rows / pieces)
        return cls(
            workers=workers,
            rows=size,
            row_bytes=row_bytes,
            pieces=ceil(rows / size),
            depth=max(1, share // size),
        )

    @property
    def buffers(self) -> int:
        return self.workers * self.depth + self.pieces


def load_batches(
    make_batch: MakeBatch,
    plans: Iterable[Sequence[Any]],
    prefetch: Prefetch,
    device: torch.device,
) -> Generator[Batch, None, None]:
    """Yield each plan's batch on the device, in order. A plan has an item for each row."""
    with closing(_Ring(prefetch, device)) as ring:
        make_piece = partial(_make_piece, make_batch, ring.memory)
        depth = prefetch.depth if prefetch.workers else None
        pieces: list[_Piece] = []
        for piece in in_workers(
            make_piece, ring.tasks(plans), prefetch.workers, prefetch_factor=depth
        ):
            pieces.append(piece)
            if piece.is_last:
                yield ring.receive(pieces)
                pieces = []


class _Task(NamedTuple):
    buffer: int
    rows: Sequence[Any]
    is_last: bool


class _Piece(NamedTuple):
    buffer: int
    pickled: bytes
    """The batch, in which a tensor that lies in the buffer is just its place there."""
    is_last: bool


class _Ring:
    """The buffers, which the pieces take in turn."""

    def __init__(self, prefetch: Prefetch, device: torch.device) -> None:
        size = prefetch.rows * prefetch.row_bytes + 4 * ALIGNMENT
        size += -size % mmap.PAGESIZE
        self.memory = _shared_bytes(prefetch.buffers * size).view(-1, size)
        self._rows, self._device = prefetch.rows, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._copied: dict[int, torch.cuda.Event] = {}
        self._pinned: list[int] = []
        self._can_pin = True

    def tasks(self, plans: Iterable[Sequence[Any]]) -> Iterator[_Task]:
        buffer = 0
        for plan in plans:
            for start in range(0, len(plan), self._rows):
                # Its last copy to the device has nearly always ended long ago.
                if (copied := self._copied.get(buffer)) and not copied.query():
                    copied.synchronize()
                yield _Task(
                    buffer, plan[start : start + self._rows], start + self._rows >= len(plan)
                )
                buffer = (buffer + 1) % len(self.memory)

    def receive(self, pieces: Sequence[_Piece]) -> Batch:
        """Join a batch's pieces on the device, after which their buffers can be used again."""
        if not self._stream:
            parts = [self._unpickle(piece, lambda view: view) for piece in pieces]
            return Batch.join(parts, self._device)
        computing = torch.cuda.current_stream(self._device)

        def upload(view: Tensor) -> Tensor:
            moved = view.to(self._device, non_blocking=True)
            # Or the next copy could reuse this memory while the step still reads it.
            moved.record_stream(computing)
            return moved

        for piece in pieces:
            self._pin(piece.buffer)
        # The host runs ahead of the device, so these copies overlap the steps that are queued.
        with torch.cuda.stream(self._stream):
            parts = [self._unpickle(piece, upload) for piece in pieces]
        copied = self._stream.record_event()
        self._copied |= {piece.buffer: copied for piece in pieces}
        computing.wait_event(copied)
        return Batch.join(parts, self._device).to(self._device)

    def close(self) -> None:
        if self._stream and self._pinned:
            # After a fault on the device this fails too, and must not hide that.
            with suppress(RuntimeError):
                self._stream.synchronize()
            for buffer in self._pinned:
                torch.cuda.cudart().cudaHostUnregister(self.memory[buffer].data_ptr())

    def _pin(self, buffer: int) -> None:
        """Pin a buffer.

        This is done on first use, which is after the workers have forked: a child may not get such
        pages.
        """
        if buffer in self._pinned or not self._can_pin:
            return
        memory = self.memory[buffer]
        if not int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 0)):
            self._pinned.append(buffer)
            return
        self._can_pin = False
        log.info("The loader's memory cannot be pinned here, so the driver copies it once more")
        # CUDA keeps the error for the next kernel to report.
        with suppress(RuntimeError):
            torch.ones(1, device=self._device)

    def _unpickle(self, piece: _Piece, move: Callable[[Tensor], Tensor]) -> Batch:
        def load(found: Any) -> Tensor:
            if isinstance(found, tuple):
                return move(_view(self.memory[piece.buffer], *found))
            return torch.from_numpy(found)

        return _Unpickler(piece.pickled, load).load()


def _make_piece(make_batch: MakeBatch, memory: Tensor, task: _Task) -> _Piece:
    pickler = _Pickler(file := io.BytesIO(), memory[task.buffer])
    pickler.dump(make_batch(task.rows, pickler.empty))
    return _Piece(task.buffer, file.getvalue(), task.is_last)


class _Pickler(pickle.Pickler):
    """Hands out a buffer's space. Other tensors are small, and travel fastest within the pickle."""

    def __init__(self, file: io.BytesIO, buffer: Tensor) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._buffer, self._used = buffer, 0

    def empty(self, shape: Sequence[int], *, dtype: torch.dtype) -> Tensor:
        start = self._used + -self._used % ALIGNMENT
        self._used = start + prod(shape) * dtype.itemsize
        return _view(self._buffer, start, shape, dtype)

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        start = value.data_ptr() - self._buffer.data_ptr()
        return (
            (start, tuple(value.shape), value.dtype) if 0 <= start < self._used else value.numpy()
        )


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, load: Callable[[Any], Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._load = load

    def persistent_load(self, found: Any) -> Tensor:
        return self._load(found)


def _view(buffer: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return buffer[start : start + prod(shape) * dtype.itemsize].view(dtype).view(*shape)


def _shared_bytes(size: int) -> Tensor:
    """Allocate memory that is shared with the workers.

    Forked workers inherit a plain mapping, which a container's small /dev/shm does not limit.
    """
    if multiprocessing.get_start_method() == "fork":
        return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    return torch.empty(size, dtype=torch.uint8).share_memory_()
