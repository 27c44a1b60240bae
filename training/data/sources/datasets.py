"""Data sets that a program passes in: PyTorch's, Hugging Face's, and `webdataset` pipelines."""

import hashlib
import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import itemgetter
from os import PathLike, fspath
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from open_clap.audio.arrays import as_mono
from open_clap.audio.encode import encode_losslessly
from open_clap.audio.excerpt import AUDIO_SUFFIXES, Excerpt
from open_clap.audio.frames import Header
from open_clap.errors import AudioError, InputError
from open_clap.io.folders import local_scratch
from training.data.source import Item, Reading, Samples, Source, cell_text
from training.data.sources.cache import counted
from training.data.sources.columns import TableLayout, find_layout, require_column
from training.data.sources.evidence import require_same_clips
from training.data.sources.formats.conditions import Condition
from training.data.sources.inference import ROWS_SAMPLED, Sample, header_of
from training.data.sources.sidecars import SIDECAR_SUFFIXES, TextChoice, describe
from training.data.sources.spec import IN_PYTHON, id_in
from training.data.table import (
    ClipRow,
    ClipTable,
    Omitted,
    TableSource,
    annotations_of,
    build_table,
)

ROWS_FINGERPRINTED = 64
# A larger array is audio.
MOST_LABELS = 64
RATE_KEYS = ("sample_rate", "sampling_rate")

Audio = Excerpt | Samples
Read = tuple[ClipRow, Audio]


def name_datasets(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Replace the data sets in `train_data` and `val_data` by locations such as `python:val`.

    Each may be a source, a list of them, or a dict of them by name.

    Returns:
        The new flags, and the data sets by their locations.
    """
    named, datasets = dict(flags), {}
    for key in ("train_data", "val_data"):
        if (given := flags.get(key)) is None:
            continue
        is_rows = isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)
        several = isinstance(given, list | tuple) and not is_rows
        sources = given.items() if isinstance(given, Mapping) else [("", given)]
        named[key] = []
        for number, (name, one) in enumerate([("", one) for one in given] if several else sources):
            location = IN_PYTHON + key.removesuffix("_data") + (f"-{number + 1}" if number else "")
            if isinstance(one, str | PathLike):
                location = fspath(one)
            else:
                datasets[location] = _Replayed(one) if isinstance(one, Iterator) else one
            named[key].append(f"{name}={location}" if name else location)
    return named, datasets


def open_dataset(
    name: str, dataset: Any, choice: TextChoice, conditions: Sequence[Condition], training: bool
) -> Source:
    if isinstance(dataset, _Replayed):
        dataset.source = dataset.source or open_dataset(
            name, dataset.rows, choice, conditions, training
        )
        return dataset.source
    if hasattr(dataset, "iloc"):
        # A pandas DataFrame is indexed by column.
        dataset = dataset.astype(object).where(dataset.notna(), None).to_dict("records")
    rows = _Rows(name, dataset, choice, conditions)
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if indexed and not isinstance(dataset, IterableDataset):
        if not len(dataset):
            raise InputError(f"the data set {name} is empty")
        is_lazy = training and not (conditions or isinstance(dataset, list | tuple))
        return LazyDataset(rows) if is_lazy else _read_through(rows)
    if not hasattr(dataset, "__iter__"):
        raise InputError(f"the data {name} is a {type(dataset).__name__}, not a path or a data set")
    return _spooled(rows, choice.reading.train_num_samples if training else None)


class _Replayed:
    """Lets a generator, which can be read only once, give its rows to each call of `fit`."""

    def __init__(self, rows: Iterator[Any]) -> None:
        self.rows = rows
        self.source: Source | None = None


class _Rows:
    """Reads a data set's rows, which are dicts with a table's columns or a shard's members."""

    def __init__(
        self, name: str, dataset: Any, choice: TextChoice, conditions: Sequence[Condition]
    ) -> None:
        self.name, self.columns = name, choice.needs.columns
        self._choice, self._conditions = choice, conditions
        self._selected = {one.column for one in conditions}
        self._layouts: dict[tuple[str, ...], TableLayout] = {}
        self._class_names = {}
        # Hugging Face's are known by their features. Our decoder is to get their audio's bytes.
        features = getattr(dataset, "features", None) if hasattr(dataset, "cast_column") else None
        for column, feature in (features or {}).items():
            if type(feature).__name__ == "Audio":
                dataset = dataset.cast_column(column, type(feature)(decode=False))
            if names := getattr(getattr(feature, "feature", feature), "names", None):
                self._class_names[column] = names
        self.dataset = dataset

    def at(self, number: int) -> Read | None:
        return self.read(self.dataset[int(number)], number)

    def read(self, given: Any, number: int) -> Read | None:
        """Return a row, whose file is left empty, and its audio; None if it is not to be used."""
        if not isinstance(given, Mapping):
            raise InputError(
                f"each row of {self.name} must be a dict with audio, sample_rate, and a caption or "
                f"a label, got a {type(given).__name__}"
            )
        row = self._as_row(given)
        key, choice = cell_text(row.get("__key__")), self._choice
        name = f"{self.name}, row {key or number}"
        try:
            if not self._is_selected(row, name):
                return None
            member = next((one for one in row if f".{one}" in AUDIO_SUFFIXES), None)
            if member and "__key__" in row and not choice.reading.audio_column:
                cell, found = row[member], describe(ClipRow(key, "", 0), _sidecars(row), choice)
            else:
                cell, found = self._as_in_a_table(row, key)
            if not found:
                return None
            audio, file_name = _audio(cell, row, name)
            audio = _cut(audio, found)
        except AudioError as error:
            raise AudioError(f"{name}: {error}") from error
        clip = found.id or id_in(file_name) or str(number)
        cells = {one.lower(): row.get(one.lower()) for one in self.columns} | {
            **(found.cells or {})
        }
        return found._replace(id=clip, member=file_name or clip, cells=cells), audio

    def _as_in_a_table(self, row: Mapping[str, Any], key: str) -> tuple[Any, ClipRow | None]:
        """Return a row's cell of audio, and all else that it says."""
        layout = self._layout(tuple(row))
        self._refuse_one_hot(row, layout)
        if not (meaning := layout.read(row, self._choice.class_names)):
            return None, None
        start, end, captions, labels, events, channel, cells = meaning
        if cells and not (layout.template or isinstance(row.get(layout.audio or ""), str)):
            cells.pop(layout.audio or "", None)
        cell = self._audio_cell(layout, row)
        name = key or id_in(layout.id_of(row))
        clip = ClipRow(name, "", 0, None, "", start, end, captions, labels, "", events, channel)
        return cell, clip._replace(cells=cells)

    def _audio_cell(self, layout: TableLayout, row: Mapping[str, Any]) -> Any:
        cell = layout.names(row).options[0] if layout.template else row.get(layout.audio or "")
        root = self._choice.reading.audio_root
        return Path(root, cell).expanduser() if root and isinstance(cell, str | PathLike) else cell

    def _header(self, layout: TableLayout, row: Mapping[str, Any]) -> Header:
        audio = _audio(self._audio_cell(layout, row), row, self.name)[0]
        if isinstance(audio, Excerpt):
            return header_of(audio)
        return Header(audio.rate, 1, len(audio.waveform) / audio.rate, True)

    def _is_selected(self, row: Mapping[str, Any], name: str) -> bool:
        try:
            for condition in self._conditions:
                require_column(condition.column, [*row], "selecting rows")
            return all(condition.holds(row) for condition in self._conditions)
        except ValueError as error:
            raise InputError(f"{name} {error}") from error

    def _plain(self, key: str, value: Any) -> Any:
        """Turn a class's number into its name, and a small tensor into Python's numbers."""
        if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) <= MOST_LABELS:
            value = value.tolist()
        if names := self._class_names.get(key):
            numbers = value if isinstance(value, list) else [value]
            return [names[number] for number in numbers if number is not None and number >= 0]
        return value

    def _refuse_one_hot(self, row: Mapping[str, Any], layout: TableLayout) -> None:
        """Refuse a vector of targets, whose values would be taken for the classes 0 and 1."""
        for column in layout.labels:
            cell = row.get(column)
            values = cell.flatten().tolist() if isinstance(cell, Tensor | np.ndarray) else cell
            values = values if isinstance(values, list) else []
            if values[1:] and all(isinstance(one, int | float) and 0 <= one <= 1 for one in values):
                raise InputError(
                    f"the {column} of {self.name} is a one-hot vector: give its classes' names"
                )

    def _layout(self, keys: tuple[str, ...]) -> TableLayout:
        if keys in self._layouts:
            return self._layouts[keys]
        reading = self._choice.reading
        with self._naming():
            layout = find_layout(keys, reading, self._choice.needs)
            # A list or a data frame is a table, whose rows cost nothing to look at.
            if isinstance(self.dataset, list | tuple) and not reading.literal_reading:
                given = (one for one in self.dataset[:ROWS_SAMPLED] if isinstance(one, Mapping))
                rows = (row for row in map(self._as_row, given) if tuple(row) == keys)
                sample = Sample(rows, reading, self._selected, partial(self._header, layout))
                changes = sample.complete(layout)
                layout = replace(layout, **{} if changes.get("label_form") == "vector" else changes)
        return self._layouts.setdefault(keys, layout)

    def described(self, table: ClipTable) -> ClipTable:
        """Test the table of these rows as a file's is tested, and add how they were read."""
        reading, layouts = self._choice.reading, self._layouts.values()
        with self._naming():
            for layout in () if reading.literal_reading else islice(layouts, 1):
                require_same_clips(table, layout, reading, self._selected)
        roles = {name: role for layout in layouts for name, role in layout.roles().items()}
        return replace(table, reading=Reading(roles))

    def _as_row(self, given: Mapping[Any, Any]) -> dict[str, Any]:
        return {str(key).lower(): self._plain(key, value) for key, value in given.items()}

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"the data set {self.name} {error}") from error


class LazyDataset(Source):
    """A data set that is trained on and not read through: the loader's workers read its rows.

    It has no clip table, since it may be too large to read first, or draw new rows in each epoch.
    """

    def __init__(self, rows: _Rows) -> None:
        self.name, self._rows, count = rows.name, rows, len(rows.dataset)
        digest = hashlib.sha256(str(count).encode())
        with _same_random_numbers():
            for number in range(0, count, -(-count // ROWS_FINGERPRINTED)):
                with suppress(AudioError):
                    row = self._read(number)[0]
                    self.has_events |= row.events is not None
                    digest.update(_identity(row, rows.columns))
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rows.dataset)

    def item(self, index: int) -> Item:
        row, audio = self._read(index)
        cells = _asked_for(row, self._rows.columns)
        return Item(row.id, audio, row.member, annotations_of(row), cells)

    def _read(self, number: int) -> Read:
        if not (found := self._rows.at(number)):
            raise AudioError(f"{self.name}, row {number}: has no caption or label")
        return found


class DatasetTable(TableSource):
    """A data set's clip table, in which a clip's `offset` is the number that its audio goes by."""

    is_indexed = False

    def __init__(self, rows: _Rows, table: ClipTable, audio: Callable[[int], Audio]) -> None:
        super().__init__(rows.name, rows.described(table), rows.columns)
        self._audio = audio
        self.spool: Any = None

    def item(self, index: int) -> Item:
        return super().item(index)._replace(audio=self._audio(self.table.row(index).offset or 0))

    def column(self, name: str) -> Any:
        return None if name == "file" else super().column(name)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the file to the process that made it. A spawned worker needs only its path."""
        return {**vars(self), "spool": None}


def _read_through(rows: _Rows) -> Source:
    """Convert a data set with indexing. Its audio stays where it is, and is read again."""
    count, firsts = len(rows.dataset), dict[bytes, int]()
    digest = hashlib.sha256(str(count).encode())

    def converted() -> Iterator[ClipRow]:
        for number in range(count):
            try:
                if found := rows.at(number):
                    digest.update(_identity(found[0], rows.columns))
                    yield found[0]._replace(offset=firsts.setdefault(_sound(*found), number))
            except AudioError:
                # Reading it fails again, and it is then named and counted like a bad file.
                cells = dict.fromkeys(map(str.lower, rows.columns))
                yield ClipRow(str(number), "", 0, number, cells=cells)

    with _same_random_numbers():
        table = build_table(converted())
    table = replace(table, fingerprint=digest.hexdigest())
    return DatasetTable(rows, table, partial(_audio_at, rows))


def _audio_at(rows: _Rows, number: int) -> Audio:
    if not (found := rows.at(number)):
        raise AudioError(f"{rows.name}, row {number}: has changed since it was first read")
    return found[1]


def _spooled(rows: _Rows, limit: int | None) -> Source:
    """Convert an iterable data set, whose audio is copied to a temporary file.

    Its clips are sorted, so the run's order does not depend on how the data set shuffles.
    """
    clips: dict[bytes, list[tuple[bytes, ClipRow, Excerpt]]] = defaultdict(list)
    spool, bad = NamedTemporaryFile(prefix="open_clap-", dir=local_scratch()), []  # noqa: SIM115
    with _same_random_numbers():
        for number, given in enumerate(counted(islice(rows.dataset, limit), rows.name, "rows")):
            try:
                if found := rows.read(given, number):
                    content, kept = _copied(found[1], spool, f"{rows.name}, row {found[0].id}")
                    digest = hashlib.sha256(content + _identity(found[0], rows.columns)).digest()
                    clips[_sound(*found)].append((digest, found[0], kept))
            except AudioError as error:
                bad.append(Omitted(str(error)))
    by_digest = (sorted(some, key=itemgetter(0)) for some in clips.values())
    ordered = sorted(by_digest, key=lambda some: some[0][0])
    converted = (row._replace(offset=n) for n, some in enumerate(ordered) for _, row, _ in some)
    digests = b"".join(digest for some in ordered for digest, *_ in some)
    table = replace(
        build_table([*converted, *bad]), fingerprint=hashlib.sha256(digests).hexdigest()
    )
    source = DatasetTable(rows, table, [some[0][2] for some in ordered].__getitem__)
    source.spool = spool
    return source


def _copied(audio: Audio, spool: Any, name: str) -> tuple[bytes, Excerpt]:
    """Append a clip's audio to the file. Return its bytes, and its place there."""
    if isinstance(audio, Samples):
        content = encode_losslessly(audio.waveform[:, None], audio.rate)[1]
    else:
        content = audio.content()
    kept = Excerpt(file=spool.name, name=name, place=(spool.tell(), len(content)))
    kept = (
        kept.cut(audio.start, audio.end).on_channel(audio.channel)
        if isinstance(audio, Excerpt)
        else kept
    )
    try:
        spool.write(content)
        spool.flush()
    except OSError as error:
        problem = f"cannot copy {name} to {spool.name} ({error.strerror})"
        raise InputError(f"{problem}: $TMPDIR names another folder") from error
    return content, kept


def _cut(audio: Audio, row: ClipRow) -> Audio:
    start, end = row.start, row.end
    if isinstance(audio, Excerpt):
        return audio.cut(start, end).on_channel(row.channel)
    if row.channel is not None:
        raise InputError("--channel-column needs files: give each row the samples of its channel")
    stop = None if end is None else round(end * audio.rate)
    if not len(waveform := audio.waveform[round(start * audio.rate) : stop]):
        raise AudioError(f"has no samples from {start:g} s on")
    return Samples(waveform, audio.rate)


def _audio(cell: Any, row: Mapping[str, Any], name: str) -> tuple[Excerpt | Samples, str]:
    """Take a path, a file's bytes, or samples with their rate. Also return any file name."""
    fields, path = {**row, **(cell if isinstance(cell, Mapping) else {})}, ""
    if isinstance(cell, Mapping):
        path = cell.get("path") or ""
        cell = next((cell[k] for k in ("array", "bytes", "path") if cell.get(k) is not None), None)
    rate = next((fields[key] for key in RATE_KEYS if fields.get(key)), None)
    # As torchaudio.load returns it.
    if isinstance(cell, tuple) and len(cell) == 2 and isinstance(cell[1], int):
        cell, rate = cell
    if isinstance(cell, bytes):
        return Excerpt(file=cell, name=name), path
    if isinstance(cell, str | PathLike):
        return Excerpt.of(fspath(cell)), fspath(cell)
    if not isinstance(cell, np.ndarray | Tensor | list):
        raise AudioError(f"its audio is {type(cell).__name__}, not a path, bytes or samples")
    if not rate:
        raise InputError(f"{name} has samples, and so needs their rate in Hz as sample_rate")
    if not len(waveform := as_mono(np.array(cell) if isinstance(cell, list) else cell)):
        raise AudioError("has no samples")
    return Samples(waveform.detach().contiguous().numpy(), int(rate)), path


def _sidecars(sample: Mapping[str, Any]) -> dict[str, bytes]:
    """Turn a `webdataset` sample's texts into a shard's members, whether decoded or not."""
    files = {}
    for suffix in SIDECAR_SUFFIXES:
        if (one := sample.get(suffix[1:])) is not None:
            text = json.dumps(one, default=str) if suffix == ".json" else str(one)
            files[suffix] = one if isinstance(one, bytes) else text.encode()
    return files


def _sound(row: ClipRow, audio: Audio) -> bytes:
    """Identify a row's audio: by its path, or else by its bytes or samples, and by its stretch."""
    if isinstance(audio, Samples):
        content = audio.waveform.tobytes()
    else:
        content = audio.file if isinstance(audio.file, bytes) else ascii(audio.file).encode()
    return hashlib.sha256(content).digest() + repr((row.start, row.end, row.channel)).encode()


def _asked_for(row: ClipRow, columns: Sequence[str]) -> dict[str, str]:
    return {name: cell_text((row.cells or {}).get(name.lower())) for name in columns}


def _identity(row: ClipRow, columns: Sequence[str]) -> bytes:
    """Spell what training depends on. A run's `run.json` has the hash of this."""
    times = [[row.start, row.end, row.events]] * any([row.start, row.end, row.events])
    times += [[row.channel]] * (row.channel is not None)
    return json.dumps([[*row.captions], [*row.labels], _asked_for(row, columns), *times]).encode()


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """Make a data set that draws its captions give the same ones on each rank and each resume."""
    before = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(0)
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
