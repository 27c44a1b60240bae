"""A table, a folder or shards on disk, read through their index."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import InputError
from training.data.source import LOG_MEL_SUFFIX, Annotations, Item, Source
from training.data.sources.index import Entry, Index


class IndexedSource(Source):
    def __init__(self, name: str, index: Index, columns: Mapping[str, Index] | None = None) -> None:
        """Each of the `columns` indexes the same clips, with its cells as their labels."""
        import pyarrow.compute as pc

        self.name, self.index = name, index
        self.fingerprint, self.omissions = index.fingerprint, index.omissions()
        self._columns = columns or {}
        self.fingerprint += "".join(one.fingerprint for one in self._columns.values())
        if not index.clips:
            reasons = [*self.omissions.bad, *self.omissions.absent, "it is empty"]
            raise InputError(f"{name} has no usable clip: {reasons[0]}")
        self.has_log_mels = LOG_MEL_SUFFIX in pc.unique(index.column("suffix")).to_pylist()
        if self.has_log_mels:
            self.front_ends = [*filter(None, pc.unique(index.column("front_end")).to_pylist())]

    def __len__(self) -> int:
        return self.index.clips

    def item(self, index: int) -> Item:
        entry = self.index.entry(index)
        annotations = Annotations(entry.captions, list(dict.fromkeys(entry.labels)))
        cells = {name: one.entry(index).labels[0] for name, one in self._columns.items()}
        return Item(entry.id, excerpt_of(entry), entry.member or entry.file, annotations, cells)


class Subset(Source):
    """Some of a source's clips, in their order."""

    def __init__(self, whole: Source, rows: NDArray[np.int64]) -> None:
        self.whole, self.rows = whole, rows
        self.name, self.omissions = whole.name, whole.omissions
        self.has_log_mels, self.front_ends = whole.has_log_mels, whole.front_ends
        self.fingerprint = hashlib.sha256(whole.fingerprint.encode() + rows.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.rows)

    def item(self, index: int) -> Item:
        return self.whole.item(int(self.rows[index]))


def column(source: Source, name: str) -> Any:
    """A field of `Entry` for all of a source's clips, as an Arrow array; None if not indexed."""
    if isinstance(source, Subset):
        whole = column(source.whole, name)
        return None if whole is None else whole.take(source.rows)
    return source.index.column(name).combine_chunks() if isinstance(source, IndexedSource) else None


def excerpt_of(entry: Entry) -> Excerpt:
    name = f"{entry.file}: {entry.member}" if entry.member else entry.file
    if entry.start or entry.end is not None:
        name += f" from {entry.start:g} s" + ("" if entry.end is None else f" to {entry.end:g} s")
    place = None if entry.offset is None else (entry.offset, entry.size)
    return Excerpt(file=entry.file, name=name, place=place, start=entry.start, end=entry.end)
