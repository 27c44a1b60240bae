"""What the order needs to know about all clips at once: their classes and their lengths."""

from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from open_clap.audio.decode import DECODER_VERSION
from open_clap.audio.frames import read_header
from open_clap.audio.stored import read_log_mel
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from open_clap.io.cache import stamp_of_files
from open_clap.io.store import Store, key_of
from training.data.deadline import Deadline
from training.data.order import Clips
from training.data.source import LOG_MEL_SUFFIX, Item, Samples, Source
from training.data.sources.cache import IndexCache, counted
from training.data.workers import in_workers

CLIPS_AT_ONCE = 1000


def classes_of(source: Source) -> list[Clips]:
    """The clips with each label; then, as one more class, those that have none."""
    import pyarrow.compute as pc

    labels = source.column("labels")
    if labels is None or not len(flat := labels.flatten()):
        raise InputError(f"--class-balanced needs labels on disk, which {source.name} has not")
    codes = flat.dictionary_encode().indices.to_numpy()
    clips = pc.list_parent_indices(labels).to_numpy()[np.argsort(codes, kind="stable")]
    classes = [np.unique(some) for some in np.split(clips, np.bincount(codes).cumsum()[:-1])]
    unlabelled = np.flatnonzero(labels.value_lengths().to_numpy() == 0)
    return [*classes, unlabelled] if len(unlabelled) else classes


def labels_in(source: Source) -> set[str]:
    source.require_index("without --class-label-path, a loss term that reads labels")
    if (labels := source.column("labels")) is not None:
        return {*labels.flatten().unique().to_pylist()}
    return {label for index in range(len(source)) for label in source.annotations(index).labels}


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
