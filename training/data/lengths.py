"""Read the lengths of all of a source's clips, by which they can be sorted or repeated."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from open_clap.audio.decode import DECODER_VERSION
from open_clap.audio.frames import read_header
from open_clap.audio.stored import read_log_mel
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError
from open_clap.io.cache import stamp_of_files
from open_clap.io.store import Store, key_of
from training.data.order import Clips
from training.data.source import LOG_MEL_SUFFIX, Item, Samples, Source
from training.data.sources.cache import IndexCache, counted
from training.data.sources.stream import Stream
from training.data.workers import Deadline, in_workers

CLIPS_AT_ONCE = 1000


def lengths_of(
    source: Source, front_end: FrontEndConfig, cache: IndexCache, timeout: float
) -> NDArray[np.float32]:
    """Return each clip's seconds by its header, and at most a clip's.

    Those of files are read once, and kept while none of the files changes.
    """
    source.require_index("--group-by-length")

    def read() -> bytes:
        starts = range(0, len(source), CLIPS_AT_ONCE)
        some = partial(_some_lengths, source, front_end, Deadline(timeout))
        parts = in_workers(some, starts, cache.workers if len(starts) > 1 else 0)
        seconds = [s for part in counted(parts, source.name, "thousand lengths") for s in part]
        return np.minimum(seconds, front_end.clip_seconds).astype("<f4").tobytes()

    if not source.stored().is_indexed:
        return np.frombuffer(read(), "<f4")
    files = stamp_of_files(source.files())
    entry = cache.entry("lengths", DECODER_VERSION, source.fingerprint, files, front_end)
    with cache.locked(entry):
        store, key = Store(cache.entries, entry.name), key_of(b"lengths")
        if not (found := store.get(key)):
            store.put(key, found := read())
            store.flush()
    return np.frombuffer(found, "<f4")


def seconds_among(lengths: Sequence[Any], longest: float, clips: Clips) -> NDArray[np.float32]:
    """Look up clips in several sources' `lengths`. A stream stands for its own."""
    seconds = np.empty(len(clips), np.float32)
    for some in lengths:
        own = (clips >= 0) & (clips < len(some))
        seconds[own] = some.seconds_of(clips[own]) if isinstance(some, Stream) else some[clips[own]]
        clips = clips - len(some)
    return seconds.clip(max=longest)


def _some_lengths(
    source: Source, front_end: FrontEndConfig, deadline: Deadline, start: int
) -> list[float]:
    items = map(source.item, range(start, min(start + CLIPS_AT_ONCE, len(source))))
    return [_seconds(item, front_end, deadline) for item in items]


def _seconds(item: Item, front_end: FrontEndConfig, deadline: Deadline) -> float:
    """Return a clip's length. One whose length is unknown counts as long."""
    audio = item.audio
    if isinstance(audio, Samples):
        return len(audio.waveform) / audio.rate
    with suppress(AudioError):
        if item.suffix == LOG_MEL_SUFFIX:
            frames = len(deadline.run(partial(read_log_mel, audio, front_end), audio.name))
            return frames * front_end.hop_samples / front_end.sample_rate
        return deadline.run(partial(read_header, audio), audio.name).seconds or np.inf
    return np.inf
