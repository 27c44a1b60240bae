"""Recordings of any length, which are cut without being held and decoded ahead of the model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Self, TypeVar

import torch
from torch import Tensor

from open_clap.audio.decode import Waveform, stream_audio
from open_clap.audio.excerpt import AudioFile, Excerpt
from open_clap.audio.frames import Crop

# ---- A recording of any length, from which spans are cut without holding all of it.

# A longer file is decoded twice: once to learn its length, and once to cut spans from it.
HELD_SECONDS = 60


@dataclass(frozen=True)
class Recording:
    """Mono float32 audio at a model's sample rate."""

    length: int
    """In samples; at least 1."""
    chunks: Callable[[], Iterable[Tensor]]
    """Gives the samples in order, afresh on each call."""

    @classmethod
    def in_memory(cls, waveform: Tensor | Waveform) -> Self:
        return cls(len(waveform), lambda: [torch.as_tensor(waveform)])

    @classmethod
    def open(
        cls,
        file: AudioFile | Excerpt,
        sample_rate: int,
        crop: Crop | None = None,
        fmax: float = inf,
    ) -> Self:
        """Take what `stream_audio` does."""

        def decode() -> Iterator[Tensor]:
            return map(torch.from_numpy, stream_audio(file, sample_rate, crop, fmax))

        limit, length, held = HELD_SECONDS * sample_rate, 0, []
        for chunk in decode():
            length += len(chunk)
            if length <= limit:
                held.append(chunk)
        return cls(length, decode if length > limit else lambda: held)

    def spans(self, bounds: Iterable[tuple[int, int]]) -> Iterator[Tensor]:
        """Yield the samples from each start to its stop, or to the end. Starts must not fall."""
        chunks = iter(self.chunks())
        buffer, offset = next(chunks), 0
        for start, stop in bounds:
            while offset + len(buffer) < min(stop, self.length):
                passed = min(start - offset, len(buffer))
                buffer, offset = torch.cat([buffer[passed:], next(chunks)]), offset + passed
            span = buffer[start - offset : stop - offset]
            # A view keeps the whole buffer alive.
            yield span if 2 * len(span) > len(buffer) else span.clone()


# ---- Decode the next files while the model hears the present ones.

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
        # A run that is asked to stop must not wait for hours of audio to be decoded.
        pool.shutdown(wait=False, cancel_futures=True)
