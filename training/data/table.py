"""The clip table: one typed Arrow table that every source is converted into, with a row per clip.

Once written it is memory-mapped, so all ranks and workers on a node share one copy.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from open_clap.audio.excerpt import Excerpt
from open_clap.collector import without_collecting
from open_clap.errors import InputError
from open_clap.events import Event
from open_clap.io.cache import stamp
from open_clap.messages import valid_unicode
from training.data.source import (
    LOG_MEL_SUFFIX,
    MANY_EVENTS,
    Annotations,
    Item,
    Omissions,
    Reading,
    Source,
    SourceRow,
    cell_text,
    split_suffix,
)

# Few enough to stay in the processor's cache.
ROWS_AT_ONCE = 5_000
SUFFIX_CHARACTERS = 5
HASH_FACTOR = 0x9E3779B97F4A7C15
USERS = "user:"
"""How the names of the user's columns begin. Each has a list with a cell for each source row."""


class ClipRow(NamedTuple):
    """A clip, or what one row of a source says about it. These are the table's own columns."""

    id: str
    file: str
    """A source with no audio, for a job that needs none, names itself."""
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
    """Those of its events too."""
    front_end: str = ""
    """How stored log-mels were made, as JSON."""
    events: Sequence[tuple[float, float, str]] | None = None
    """Onset, offset and label. None if it gives no times."""
    channel: int | None = None
    """The only one that is heard, from 0."""
    cells: Mapping[str, Any] | None = None
    """In the user's other columns."""


class Omitted(NamedTuple):
    """A row, file or shard that gives no clip."""

    reason: str
    lost: int = 1
    """The bad clips that it stands for; 0 for a hole."""


@dataclass(frozen=True)
class ClipTable:
    arrow: Any
    """The columns of `ClipRow` and `suffix`, then the user's. If some clips have several source
    rows, `rows` has each one's number, and how many captions and labels it gave."""
    omitted: Sequence[Omitted]
    fingerprint: str
    """Of the clips and their texts, and of each column that a job asked for."""
    reading: Reading = field(default_factory=Reading)
    path: Path | None = None
    """Where it is mapped from."""

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        if self.path:
            return read_table, (self.path,)
        return ClipTable, (self.arrow, self.omitted, self.fingerprint, self.reading)

    def __len__(self) -> int:
        return self.arrow.num_rows

    def __iter__(self) -> Iterator[ClipRow]:
        return map(self.row, range(len(self)))

    def row(self, clip: int) -> ClipRow:
        """Read a clip, but for its cells."""
        name, file, *rest, events, channel = [column[clip].as_py() for column in self._own_columns]
        events = events and [tuple(one.values()) for one in events]
        return ClipRow(name, os.fsdecode(file), *rest, events, channel)  # type: ignore[call-arg]

    def cells(self, clip: int, column: str) -> list[Any]:
        return self.arrow[USERS + column][clip].as_py()

    def texts_in(self, clip: int, columns: Sequence[str]) -> dict[str, str]:
        """Read a clip's first cell in each column, whose name is as a user typed it."""
        return {name: cell_text(self.cells(clip, name.strip().lower())[0]) for name in columns}

    @cached_property
    def columns(self) -> list[str]:
        """The names of the user's."""
        return [name[len(USERS) :] for name in self.arrow.column_names if name.startswith(USERS)]

    @property
    def source_rows(self) -> int:
        """The number of rows that its clips were made from."""
        if "rows" not in self.arrow.column_names:
            return len(self)
        return sum(len(chunk.values) for chunk in self.arrow["rows"].chunks)

    @cached_property
    def _own_columns(self) -> list[Any]:
        return [self.arrow[name] for name in ClipRow._fields[:-1]]

    def omissions(self) -> Omissions:
        return Omissions(
            absent=[one.reason for one in self.omitted if not one.lost],
            bad=[one.reason for one in self.omitted if one.lost],
            lost=sum(one.lost for one in self.omitted),
        )

    def write(self, target: Path | IO[bytes]) -> None:
        import pyarrow as pa

        about = {"fingerprint": self.fingerprint, "omitted": self.omitted}
        text = json.dumps({**about, "reading": asdict(self.reading)})
        table = self.arrow.replace_schema_metadata({"about": text})
        with pa.ipc.new_file(target, table.schema) as writer:
            writer.write_table(table)


def read_table(stored: Path | bytes, mapped: bool = True) -> ClipTable:
    import pyarrow as pa

    path = stored if mapped and isinstance(stored, Path) else None
    content = stored.read_bytes() if isinstance(stored, Path) and not path else stored
    with pa.memory_map(str(path)) if path else pa.BufferReader(content) as file:
        table = pa.ipc.open_file(file).read_all()
    about = json.loads(table.schema.metadata[b"about"])
    omitted = [Omitted(*one) for one in about["omitted"]]
    reading = Reading(**about["reading"])
    return ClipTable(table, omitted, about["fingerprint"], reading, path)


def build_table(
    found: Iterable[tuple],
    columns: Sequence[str] = (),
    count: Callable[[int], object] | None = None,
    merge: bool = True,
) -> ClipTable:
    """Build a table. Rows with the same audio become one clip, at the place of the first.

    Args:
        found: each an `Omitted`, or a `ClipRow`'s fields. A plain tuple is much quicker to make.
        columns: those of the user's that the fingerprint is to cover.
        count: is told how many more are done.
        merge: if not, each row stays a clip of its own.
    """
    digests = {column: hashlib.sha256() for column in (None, *columns)}
    batches, omitted, rest = [], list[Omitted](), iter(found)
    # The rows have no cycles to search for.
    with without_collecting():
        while rows := list(islice(rest, ROWS_AT_ONCE)):
            if count:
                count(len(rows))
            if Omitted in map(type, rows):
                omitted += [one for one in rows if isinstance(one, Omitted)]
                rows = [one for one in rows if not isinstance(one, Omitted)]
            for column, digest in digests.items():
                digest.update(_identities(rows, column).encode(errors="replace"))
            batches.append(_as_arrow(rows))
    table = _merged(_concatenated(batches)) if merge else _concatenated(batches)
    fingerprint = "".join(_hashed(digest.hexdigest()) for digest in digests.values())
    reasons = [Omitted(valid_unicode(reason), lost) for reason, lost in omitted]
    return ClipTable(table, reasons, fingerprint)


def joined(parts: Sequence[ClipTable], more_omitted: Sequence[Omitted] = ()) -> ClipTable:
    """Put tables end to end, in each of which a clip has one source row."""
    omitted = [*(one for part in parts for one in part.omitted), *more_omitted]
    table = _concatenated([part.arrow.replace_schema_metadata() for part in parts])
    return ClipTable(table, omitted, _hashed("".join(part.fingerprint for part in parts)))


class TableSource(Source):
    """The clips of a `ClipTable`."""

    is_indexed = True

    def __init__(self, name: str, table: ClipTable, columns: Sequence[str] = ()) -> None:
        """Its items are to have their cells in `columns`."""
        import pyarrow.compute as pc

        self.name, self.table, arrow = name, table, table.arrow
        self.fingerprint, self.omissions = table.fingerprint, table.omissions()
        unused = [name for name in table.columns if name not in table.reading.columns]
        self.reading = replace(table.reading, unused=unused)
        self._columns = columns
        if not len(table):
            reasons = [*self.omissions.bad, *self.omissions.absent, "it is empty"]
            raise InputError(f"{name} has no usable clip: {reasons[0]}")
        if lacking := {name.strip().lower() for name in columns} - {*table.columns}:
            raise InputError(f"the column {min(lacking)} is asked for, and {name} has none")
        archives = pc.unique(arrow["file"].filter(arrow["offset"].is_valid()))
        self._stamps = {name: stamp(name) for name in map(os.fsdecode, archives.to_pylist())}
        self._crowded: dict[int, tuple[str, Item]] = {}
        """The file and the item of each clip with so many events that it is slow to read."""
        self.has_events = arrow["events"].null_count < len(table)
        self.has_audio = bool(pc.max(arrow["size"]).as_py() or not len(archives))
        self.has_log_mels = LOG_MEL_SUFFIX in pc.unique(arrow["suffix"]).to_pylist()
        if self.has_log_mels:
            self.front_ends = [*filter(None, pc.unique(arrow["front_end"]).to_pylist())]

    def __len__(self) -> int:
        return len(self.table)

    def item(self, index: int) -> Item:
        file, item = self._crowded.get(index) or self._read(index)
        # In another archive, the same offset would hold another clip. One that is gone has none.
        then = self._stamps.get(file)
        if then and (now := stamp(file)) and now[:2] != then[:2]:
            raise InputError(f"{file} has changed since it was indexed: run the same command again")
        return item

    def _read(self, index: int) -> tuple[str, Item]:
        row, cells = self.table.row(index), self.table.texts_in(index, self._columns)
        item = Item(row.id, excerpt_of(row), row.member or row.file, annotations_of(row), cells)
        if len(row.events or ()) > MANY_EVENTS:
            self._crowded[index] = row.file, item
        return row.file, item

    def source_rows(self, index: int) -> list[SourceRow]:
        table, clip = self.table, self.table.row(index)
        rows = [(index, len(clip.captions), len(clip.labels))]
        if "rows" in table.arrow.column_names:
            rows = [tuple(one.values()) for one in table.arrow["rows"][index].as_py()]
        cells = {name: table.cells(index, name) for name in table.columns}
        captions, labels = iter(clip.captions), iter(clip.labels)
        return [
            SourceRow(
                number,
                Annotations([*islice(captions, texts)], [*islice(labels, names)]),
                {name: some[place] for name, some in cells.items()},
            )
            for place, (number, texts, names) in enumerate(rows)
        ]

    def column(self, name: str) -> Any:
        return self.table.arrow[name].combine_chunks()


def annotations_of(row: ClipRow) -> Annotations:
    """A clip that has any label without times has no events, since they are not all known."""
    if row.events is None:
        return Annotations(row.captions, [*dict.fromkeys(row.labels)])
    timed = Annotations.timed(row.captions, (Event(*one) for one in row.events))
    if len(row.events) == len(row.labels):
        return timed
    return Annotations(row.captions, [*dict.fromkeys(row.labels)], None, timed.known_events)


def excerpt_of(row: ClipRow) -> Excerpt:
    name = f"{row.file}: {row.member}" if row.member else row.file
    place = None if row.offset is None else (row.offset, row.size)
    whole = Excerpt(file=row.file, name=name, place=place)
    return whole.cut(row.start, row.end).on_channel(row.channel)


def as_text(cell: Any) -> str | None:
    """Spell a cell of a column that has no one type."""
    if cell is None or isinstance(cell, str):
        return cell and valid_unicode(cell)
    return valid_unicode(json.dumps(cell, ensure_ascii=False, default=str))


# ---- From rows to Arrow


def _identities(rows: Sequence[Any], column: str | None) -> str:
    """Spell all that training depends on in these rows, but not where their audio lies.

    A run's `run.json` has the hash of this, so the spelling must stay.
    """
    nul, lines = "\0", []
    for _, file, size, _, member, start, end, captions, labels, _, events, channel, cells in rows:
        if column is not None:
            labels = [cell_text(cells and cells.get(column.strip().lower()))]
        elif events is not None:
            labels = [f"{on!r}\x1f{off!r}\x1f{name}" for on, off, name in events] or ["\x1f\x1f"]
        name = member or file.rpartition("/")[2]
        is_usual = len(captions) == 1 and not labels
        texts = captions[0] + nul if is_usual else nul.join([*captions, "", *labels])
        if channel is not None:
            name += f"\x1f{channel}"
        lines.append(f"{name}\0{size}\0{start!r}\0{end!r}\0{texts}\n")
    return "".join(lines)


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _as_arrow(rows: Sequence[Any]) -> Any:
    import pyarrow as pa

    text, seconds, texts = pa.large_string(), pa.float64(), pa.large_list(pa.large_string())
    events = pa.large_list(pa.struct({"onset": seconds, "offset": seconds, "label": text}))
    kinds = [text, pa.large_binary(), pa.int64(), pa.int64(), text, seconds, seconds]
    schema = dict(
        zip(ClipRow._fields, [*kinds, texts, texts, text, events, pa.int16()], strict=False)
    )
    values = zip(*rows, strict=True) if rows else [()] * len(ClipRow._fields)
    columns: dict[str, Any] = dict(zip(ClipRow._fields, values, strict=True))
    names = columns["file"]
    if any(columns["member"]):
        names = [one or file for one, file in zip(columns["member"], names, strict=True)]
    # A name's suffix is that of its end, and ends repeat.
    ends = [name[-SUFFIX_CHARACTERS:] for name in names]
    suffixes = {end: valid_unicode(split_suffix("x" + end)[1]) for end in {*ends}}
    columns["suffix"], schema["suffix"] = [*map(suffixes.get, ends)], text
    for name, escaped in {
        "id": valid_unicode,
        "member": valid_unicode,
        "file": os.fsencode,
    }.items():
        if not "".join(columns[name]).isascii():
            columns[name] = [*map(escaped, columns[name])]
    cells = columns.pop("cells")
    # Most columns of most tables are blank, and need not be converted cell by cell.
    for name, some in columns.items():
        if rows and not some[0] and some.count(some[0]) == len(rows):
            columns[name] = pa.repeat(pa.scalar(some[0], schema[name]), len(rows))
    table = pa.table(columns, pa.schema(schema))
    for name in dict.fromkeys(chain.from_iterable(filter(None, cells))):
        own = _typed([row.get(name) if row else None for row in cells])
        table = table.append_column(USERS + valid_unicode(name), _in_lists(own))
    return table


def _typed(cells: list[Any]) -> Any:
    import pyarrow as pa

    try:
        typed = pa.array(cells)
    except (pa.ArrowException, OverflowError, UnicodeError):
        typed = pa.array([*map(as_text, cells)], pa.string())
    return typed.cast(pa.large_string()) if typed.type == pa.string() else typed


def _in_lists(cells: Any) -> Any:
    import pyarrow as pa

    return pa.LargeListArray.from_arrays(np.arange(len(cells) + 1), cells)


def _concatenated(tables: list[Any]) -> Any:
    """Join tables, and empty the list. A user's column gets a type that holds all its cells."""
    import pyarrow as pa

    parts, tables[:] = [_as_arrow([]), *tables], []
    columns: dict[str, Any] = {}
    for name in dict.fromkeys(name for part in parts for name in part.column_names):
        if not name.startswith(USERS):
            columns[name] = [chunk for part in parts for chunk in part[name].chunks]
            continue
        some = [
            part[name].combine_chunks().flatten()
            if name in part.schema.names
            else pa.nulls(len(part))
            for part in parts
        ]
        try:
            schemas = [pa.schema({name: kind}) for kind in dict.fromkeys(one.type for one in some)]
            kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            some = [one.cast(kind) for one in some]
        except pa.ArrowException:
            some = [pa.array(map(as_text, one.to_pylist()), pa.large_string()) for one in some]
        columns[name] = [_in_lists(pa.concat_arrays(some))]
    # One column at a time, so that the whole table is never there twice.
    del parts
    return pa.table({name: pa.concat_arrays(columns.pop(name)) for name in [*columns]})


def _all_distinct(table: Any) -> bool:
    """Whether no two rows have the same hash of their audio, which is quick to find out."""
    hashes = np.array(table["file"].combine_chunks().dictionary_encode().indices, np.uint64)
    for name in ("offset", "start", "end"):
        bits = table[name].fill_null(-1).to_numpy().view(np.uint64)
        hashes = (hashes ^ hashes >> np.uint64(31)) * np.uint64(HASH_FACTOR) + bits
    hashes.sort()
    return bool(np.diff(hashes).all())


def _merged(table: Any) -> Any:
    """Make one clip of the rows that have the same audio, whose lists are theirs end to end."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not len(table) or _all_distinct(table):
        return table
    names = ["file", "offset", "start", "end"]
    keys = [
        table[name] for name in names + ["channel"] * (table["channel"].null_count < len(table))
    ]
    codes = [pc.dictionary_encode(key.combine_chunks(), "encode").indices for key in keys]
    # The sort is stable, so each clip's rows keep their order, and its first row leads.
    order = np.lexsort(numbers := np.stack(codes))
    leads = np.append(True, (np.diff(numbers[:, order]) != 0).any(0))
    if leads.all():
        return table
    first_row = np.empty_like(order)
    first_row[order] = order[leads][leads.cumsum() - 1]
    rows = np.argsort(first_row, kind="stable")
    firsts, starts = np.unique(first_row[rows], return_index=True)
    bounds, merged, counts = np.append(starts, len(rows)), {}, {"number": rows}
    for name in table.column_names:
        column = table[name].combine_chunks()
        if not pa.types.is_large_list(column.type):
            merged[name] = column.take(firsts)
            continue
        lists = column.take(rows)
        is_null = np.logical_and.reduceat(np.asarray(lists.is_null()), starts)
        offsets = np.asarray(lists.offsets)[bounds]
        merged[name] = pa.LargeListArray.from_arrays(offsets, lists.values, mask=pa.array(is_null))
        if name in ("captions", "labels"):
            counts[name] = np.diff(lists.offsets).astype(np.int32)
    of_rows = pa.StructArray.from_arrays([*counts.values()], [*counts])
    return pa.table({**merged, "rows": pa.LargeListArray.from_arrays(bounds, of_rows)})
