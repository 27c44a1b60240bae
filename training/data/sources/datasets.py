"""Data sets that a program passes in: PyTorch's, Hugging Face's, and `webdataset` pipelines."""

import hashlib
import json
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import itemgetter
from os import PathLike, fspath
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from open_clap.audio.arrays import as_mono
from open_clap.audio.encode import encode_losslessly
from open_clap.audio.excerpt import AUDIO_SUFFIXES, Excerpt
from open_clap.errors import AudioError, InputError
from training.data.scratch import local_scratch
from training.data.source import Annotations, Item, Omissions, Samples, Source
from training.data.sources.cache import counted
from training.data.sources.sidecars import SIDECAR_SUFFIXES, TextChoice, describe
from training.data.spec import IN_PYTHON
from training.data.tables.cells import cell_text
from training.data.tables.layout import TableLayout, find_layout, require_column
from training.settings.data import ReadingConfig

ROWS_FINGERPRINTED = 64
# A larger array is audio.
MOST_LABELS = 64
RATE_KEYS = ("sample_rate", "sampling_rate")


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
    name: str, dataset: Any, config: ReadingConfig, columns: Sequence[str], training: bool = False
) -> Source:
    if isinstance(dataset, _Replayed):
        dataset.source = dataset.source or open_dataset(
            name, dataset.rows, config, columns, training
        )
        return dataset.source
    if hasattr(dataset, "iloc"):
        # A pandas DataFrame is indexed by column.
        dataset = dataset.astype(object).where(dataset.notna(), None).to_dict("records")
    rows = _Rows(name, dataset, config, columns)
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if indexed and not isinstance(dataset, IterableDataset):
        return MapStyle(rows, read_through=not training or isinstance(dataset, list | tuple))
    if not hasattr(dataset, "__iter__"):
        raise InputError(f"the data {name} is a {type(dataset).__name__}, not a path or a data set")
    return Spooled(rows, config.train_num_samples if training else None)


class _Replayed:
    """Lets a generator, which can be read only once, give its rows to each call of `fit`."""

    def __init__(self, rows: Iterator[Any]) -> None:
        self.rows = rows
        self.source: Source | None = None


class _Rows:
    """Reads a data set's rows, which are dicts with a table's columns or a shard's members."""

    def __init__(
        self, name: str, dataset: Any, config: ReadingConfig, columns: Sequence[str]
    ) -> None:
        self.name, self._config, self._columns = name, config, columns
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

    def item(self, given: Any, number: int) -> Item:
        if not isinstance(given, Mapping):
            raise InputError(
                f"each row of {self.name} must be a dict with audio, sample_rate, and a caption or "
                f"a label, got a {type(given).__name__}"
            )
        row = {str(key).lower(): self._plain(key, value) for key, value in given.items()}
        clip = cell_text(row.get("__key__")) or str(number)
        try:
            member = next((key for key in row if f".{key}" in AUDIO_SUFFIXES), None)
            if member and "__key__" in row and not self._config.audio_column:
                cell, texts = row[member], _sidecars(row)
            else:
                layout = self._layout(tuple(row))
                cell = row.get(layout.audio or "")
                self._refuse_one_hot(row, layout)
                texts = Annotations.checked(layout.captions_of(row), layout.labels_of(row))
            audio, file_name = _audio(cell, row, f"{self.name}, row {clip}")
        except AudioError as error:
            raise AudioError(f"{self.name}, row {clip}: {error}") from error
        columns = {name: cell_text(row.get(name.lower())) for name in self._columns}
        return Item(clip, audio, file_name or clip, texts, columns)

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
        try:
            for name in self._columns:
                require_column(name.lower(), keys, "a loss term")
            return self._layouts.setdefault(keys, find_layout(keys, self._config))
        except InputError as error:
            raise InputError(f"the data set {self.name} {error}") from error


class MapStyle(Source):
    """A data set with `len` and indexing, whose rows the loader's workers read."""

    def __init__(self, rows: _Rows, read_through: bool) -> None:
        """To `read_through` is to see every row first, and make one clip of those of one sound."""
        self.name, self._rows, count = rows.name, rows, len(rows.dataset)
        if not count:
            raise InputError(f"the data set {self.name} is empty")
        digest, clips = hashlib.sha256(str(count).encode()), defaultdict(list)
        with _same_random_numbers():
            for index in range(0, count, 1 if read_through else -(-count // ROWS_FINGERPRINTED)):
                try:
                    item = self._row(index)
                except AudioError:
                    clips[str(index).encode()].append(index)
                    continue
                digest.update(_identity(item))
                clips[_sound(item)].append(index)
        self.fingerprint = digest.hexdigest()
        self._clips = [*clips.values()] if read_through else None

    def __len__(self) -> int:
        return len(self._clips or self._rows.dataset)

    def item(self, index: int) -> Item:
        return _merged([*map(self._row, self._clips[index] if self._clips else [index])])

    def _row(self, index: int) -> Item:
        return self._rows.item(self._rows.dataset[int(index)], index)


class Spooled(Source):
    """An iterable data set, read once into a temporary file so that it can be indexed.

    Its clips are sorted, so the run's order does not depend on how the data set shuffles.
    """

    def __init__(self, rows: _Rows, limit: int | None) -> None:
        self.name, bad = rows.name, []
        clips: dict[bytes, list[tuple[bytes, Item]]] = defaultdict(list)
        self._file = NamedTemporaryFile(prefix="open_clap-", dir=local_scratch())  # noqa: SIM115
        with _same_random_numbers():
            for number, row in enumerate(counted(islice(rows.dataset, limit), self.name, "rows")):
                try:
                    item = rows.item(row, number)
                    kept = self._keep(item)
                    clips[_sound(item)].append(kept)
                except AudioError as error:
                    bad.append(str(error))
        if not clips:
            raise InputError(f"{self.name} has no usable clip: {[*bad, 'it is empty'][0]}")
        found = sorted(
            (sorted(some, key=itemgetter(0)) for some in clips.values()), key=lambda s: s[0][0]
        )
        self._items = [_merged([item for _, item in some]) for some in found]
        self.omissions = Omissions((), bad, len(bad))
        digests = b"".join(digest for some in found for digest, _ in some)
        self.fingerprint = hashlib.sha256(digests).hexdigest()

    def __len__(self) -> int:
        return len(self._items)

    def item(self, index: int) -> Item:
        return self._items[index]

    def __getstate__(self) -> dict[str, Any]:
        """Leave the file to the process that made it. A spawned worker needs only its path."""
        return {**vars(self), "_file": None}

    def _keep(self, item: Item) -> tuple[bytes, Item]:
        """Move a clip's audio to the file. Also return a digest of the clip."""
        if isinstance(audio := item.audio, Samples):
            content = encode_losslessly(audio.waveform[:, None], audio.rate)[1]
        else:
            content = audio.content()
        place, name = (self._file.tell(), len(content)), f"{self.name}, row {item.id}"
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            problem = f"cannot copy {self.name} to {self._file.name} ({error.strerror})"
            raise InputError(f"{problem}: $TMPDIR names another folder") from error
        kept = item._replace(audio=Excerpt(file=self._file.name, name=name, place=place))
        return hashlib.sha256(content + _identity(item)).digest(), kept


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


def _sidecars(sample: Mapping[str, Any]) -> Annotations:
    """Read a `webdataset` sample's texts as a shard's are read, whether decoded or not."""
    files = {}
    for suffix in SIDECAR_SUFFIXES:
        if (one := sample.get(suffix[1:])) is not None:
            text = json.dumps(one, default=str) if suffix == ".json" else str(one)
            files[suffix] = one if isinstance(one, bytes) else text.encode()
    return describe(files, TextChoice()).annotations


def _sound(item: Item) -> bytes:
    """Identify a row's audio: by its path, or else by its bytes or samples."""
    if isinstance(audio := item.audio, Samples):
        return hashlib.sha256(audio.waveform.tobytes()).digest()
    is_bytes = isinstance(audio.file, bytes)
    return hashlib.sha256(audio.content() if is_bytes else ascii(audio.file).encode()).digest()


def _merged(rows: Sequence[Item]) -> Item:
    """Make one clip, with all their texts, of rows that have the same audio."""
    if len(rows) == 1:
        return rows[0]
    captions = [text for row in rows for text in row.annotations.captions]
    labels = [text for row in rows for text in row.annotations.labels]
    return rows[0]._replace(annotations=Annotations.checked(captions, labels))


def _identity(item: Item) -> bytes:
    texts = item.annotations
    return json.dumps([[*texts.captions], [*texts.labels], {**item.columns}]).encode()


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
