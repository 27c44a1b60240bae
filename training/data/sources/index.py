"""The index of a local source, an Arrow table with a row for each clip, and reading through it.

Once written it is memory-mapped, so all ranks and workers on a node share one copy.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from open_clap.audio.excerpt import Excerpt
from open_clap.commands.start import without_collecting
from open_clap.errors import InputError
from open_clap.formats import require_known_format
from open_clap.messages import valid_unicode
from training.data.source import LOG_MEL_SUFFIX, Annotations, Item, Omissions, Source
from training.data.sources.locations import split_suffix, stamp

FORMAT_VERSION = 1
# Few enough to stay in the processor's cache.
ROWS_AT_ONCE = 5_000
SUFFIX_CHARACTERS = 5
HASH_FACTOR = 0x9E3779B97F4A7C15


class Entry(NamedTuple):
    """A clip, or what one row of a table says about it."""

    id: str
    file: str
    size: int
    """Of the audio, in bytes."""
    offset: int | None = None
    """Where it starts, if the file is an archive."""
    member: str = ""
    """Its name there."""
    start: float = 0.0
    end: float | None = None
    captions: Sequence[str] = ()
    labels: Sequence[str] = ()
    front_end: str = ""
    """How stored log-mels were made, as JSON."""


class Omitted(NamedTuple):
    """A row, file or shard that gives no clip."""

    reason: str
    lost: int = 1
    """The bad clips that it stands for; 0 for a hole."""


@dataclass(frozen=True)
class Index:
    table: Any
    """The clips, with the fields of `Entry` and `suffix`; then the omissions."""
    clips: int
    fingerprint: str
    path: Path | None = None
    """Where it is mapped from."""

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        if self.path:
            return read_index, (self.path,)
        return Index, (self.table, self.clips, self.fingerprint)

    def column(self, name: str) -> Any:
        return self.table[name].slice(0, self.clips)

    def entry(self, row: int) -> Entry:
        name, file, *rest = [column[row].as_py() for column in self._columns]
        return Entry(name, os.fsdecode(file), *rest)

    @cached_property
    def _columns(self) -> list[Any]:
        return [self.table[name] for name in Entry._fields]

    def entries(self) -> Iterator[Entry]:
        return map(self.entry, range(self.clips))

    def omitted(self) -> list[Omitted]:
        rest = self.table.slice(self.clips)
        return list(map(Omitted, rest["reason"].to_pylist(), rest["lost"].to_pylist()))

    def omissions(self) -> Omissions:
        omitted = self.omitted()
        return Omissions(
            absent=[one.reason for one in omitted if not one.lost],
            bad=[one.reason for one in omitted if one.lost],
            lost=sum(one.lost for one in omitted),
        )

    def write(self, path: Path, notes: dict[str, Any]) -> None:
        import pyarrow as pa

        about = {"clips": self.clips, "fingerprint": self.fingerprint, **notes}
        metadata = {"format_version": str(FORMAT_VERSION), "about": json.dumps(about)}
        table = self.table.replace_schema_metadata(metadata)
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table)

    @property
    def notes(self) -> dict[str, Any]:
        """What `write` was given."""
        return json.loads(self.table.schema.metadata[b"about"])


def read_index(path: Path, mapped: bool = True) -> Index:
    import pyarrow as pa

    with (pa.memory_map if mapped else pa.OSFile)(str(path)) as file:
        table = pa.ipc.open_file(file).read_all()
    require_known_format(int(table.schema.metadata[b"format_version"]), FORMAT_VERSION, path)
    about = json.loads(table.schema.metadata[b"about"])
    return Index(table, about["clips"], about["fingerprint"], path if mapped else None)


def build_index(found: Iterable[tuple], count: Callable[[int], object] | None = None) -> Index:
    """Build an index. Entries with the same audio become one clip, at the place of the first.

    Args:
        found: each an `Omitted`, or an `Entry`'s fields. A plain tuple is much quicker to make.
        count: is told how many more are done.
    """
    import pyarrow as pa

    digest, batches, omitted = hashlib.sha256(), [], list[Omitted]()
    rest = iter(found)
    # The rows have no cycles to search for.
    with without_collecting():
        while entries := list(islice(rest, ROWS_AT_ONCE)):
            if count:
                count(len(entries))
            if Omitted in map(type, entries):
                omitted += [one for one in entries if isinstance(one, Omitted)]
                entries = [one for one in entries if not isinstance(one, Omitted)]
            digest.update(_identities(entries).encode(errors="replace"))
            batches.append(_as_arrow(entries))
    clips = _merged(pa.concat_tables([_as_arrow([]), *batches]))
    return joined([Index(clips, len(clips), digest.hexdigest())], omitted)


def joined(parts: Sequence[Index], more_omitted: Sequence[Omitted] = ()) -> Index:
    import pyarrow as pa

    omitted = [*(one for part in parts for one in part.omitted()), *more_omitted]
    rest = pa.table(
        {
            "reason": pa.array([valid_unicode(one.reason) for one in omitted], pa.large_string()),
            "lost": pa.array([one.lost for one in omitted], pa.int64()),
        }
    )
    clips = [_as_arrow([]), *(part.table.slice(0, part.clips) for part in parts)]
    table = pa.concat_tables(clips).combine_chunks()
    digest = hashlib.sha256("".join(part.fingerprint for part in parts).encode())
    whole = pa.concat_tables([table, rest], promote_options="default")
    return Index(whole, len(table), digest.hexdigest())


def _identities(entries: Sequence[Any]) -> str:
    """Spell all that training depends on in these clips, but not where their audio lies."""
    nul, lines = "\0", []
    for _, file, size, _, member, start, end, captions, labels, _ in entries:
        name, texts = member or file.rpartition("/")[2], nul.join([*captions, "", *labels])
        lines.append(f"{name}\0{size}\0{start!r}\0{end!r}\0{texts}\n")
    return "".join(lines)


def _as_arrow(entries: Sequence[Any]) -> Any:
    import pyarrow as pa

    text, texts = pa.large_string(), pa.large_list(pa.large_string())
    kinds = [text, pa.large_binary(), pa.int64(), pa.int64(), text, pa.float64(), pa.float64()]
    schema = [*zip(Entry._fields, [*kinds, texts, texts, text], strict=True)]
    schema += [("suffix", text), ("reason", text), ("lost", pa.int64())]
    cells = zip(*entries, strict=True) if entries else [()] * len(Entry._fields)
    columns: dict[str, Any] = dict(zip(Entry._fields, cells, strict=True))
    # A name's suffix is that of its end, and ends repeat.
    ends = [
        (one or file)[-SUFFIX_CHARACTERS:]
        for one, file in zip(columns["member"], columns["file"], strict=True)
    ]
    suffixes = {end: valid_unicode(split_suffix("x" + end)[1]) for end in {*ends}}
    columns["suffix"] = [*map(suffixes.get, ends)]
    for name, escaped in {
        "id": valid_unicode,
        "member": valid_unicode,
        "file": os.fsencode,
    }.items():
        if not "".join(columns[name]).isascii():
            columns[name] = [*map(escaped, columns[name])]
    columns |= {"reason": pa.nulls(len(entries), text), "lost": pa.nulls(len(entries), pa.int64())}
    return pa.table(columns, pa.schema(schema))


def _all_distinct(table: Any) -> bool:
    """Whether no two rows have the same hash of their audio, which is quick to find out."""
    hashes = np.array(table["file"].combine_chunks().dictionary_encode().indices, np.uint64)
    for name in ("offset", "start", "end"):
        bits = table[name].fill_null(-1).to_numpy().view(np.uint64)
        hashes = (hashes ^ hashes >> np.uint64(31)) * np.uint64(HASH_FACTOR) + bits
    hashes.sort()
    return bool(np.diff(hashes).all())


def _merged(table: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not len(table) or _all_distinct(table):
        return table
    keys = [table[name] for name in ("file", "offset", "start", "end")]
    codes = [pc.dictionary_encode(key.combine_chunks(), "encode").indices for key in keys]
    # The sort is stable, so each clip's rows keep their order, and its first row leads.
    order = np.lexsort(numbers := np.stack(codes))
    leads = np.append(True, (np.diff(numbers[:, order]) != 0).any(0))
    if leads.all():
        return table
    first_row = np.empty_like(order)
    first_row[order] = order[leads][leads.cumsum() - 1]
    rows = np.argsort(first_row, kind="stable")
    firsts, bounds = np.unique(first_row[rows], return_index=True)
    merged = table.take(firsts)
    for name in ("captions", "labels"):
        lists = table[name].combine_chunks().take(rows)
        offsets = lists.offsets.take(np.append(bounds, len(rows)))
        column = pa.LargeListArray.from_arrays(offsets, lists.values)
        merged = merged.set_column(merged.schema.get_field_index(name), name, column)
    return merged


class IndexedSource(Source):
    """A table, a folder or shards on disk, read through their index."""

    is_indexed = True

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
        archives = pc.unique(index.column("file").filter(index.column("offset").is_valid()))
        self._stamps = {name: stamp(name) for name in map(os.fsdecode, archives.to_pylist())}
        self.has_log_mels = LOG_MEL_SUFFIX in pc.unique(index.column("suffix")).to_pylist()
        if self.has_log_mels:
            self.front_ends = [*filter(None, pc.unique(index.column("front_end")).to_pylist())]

    def __len__(self) -> int:
        return self.index.clips

    def item(self, index: int) -> Item:
        entry = self.index.entry(index)
        # In another archive, the same offset would hold another clip. One that is gone has none.
        if (then := self._stamps.get(entry.file)) and stamp(entry.file) not in (then, None):
            raise InputError(
                f"{entry.file} has changed since it was indexed: run the same command again"
            )
        annotations = Annotations(entry.captions, list(dict.fromkeys(entry.labels)))
        cells = {name: one.entry(index).labels[0] for name, one in self._columns.items()}
        return Item(entry.id, excerpt_of(entry), entry.member or entry.file, annotations, cells)

    def column(self, name: str) -> Any:
        return self.index.column(name).combine_chunks()


def excerpt_of(entry: Entry) -> Excerpt:
    name = f"{entry.file}: {entry.member}" if entry.member else entry.file
    if entry.start or entry.end is not None:
        name += f" from {entry.start:g} s" + ("" if entry.end is None else f" to {entry.end:g} s")
    place = None if entry.offset is None else (entry.offset, entry.size)
    return Excerpt(file=entry.file, name=name, place=place, start=entry.start, end=entry.end)
