"""The classes of a labelled set, and the files that list or describe them."""

import json
import pickle
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from open_clap.errors import InputError
from open_clap.io.formats import parse_json, read_pickle
from training.data.captions import spoken
from training.data.order import Clips
from training.data.source import Source, cell_text, cell_texts
from training.data.sources.formats.rows import open_rows
from training.data.sources.formats.text import open_text

NAME_COLUMNS = ("display_name", "name", "label", "class", "category")
INDEX_COLUMN, DESCRIPTION_COLUMN = "index", "description"
# pandas writes a whole number with a point once its column has had a gap.
INDEX = r"\d+(\.0*)?"


@dataclass(frozen=True)
class Classes:
    """A list of class names. Labels that differ only in underscores for spaces are one class."""

    names: tuple[str, ...]

    @classmethod
    def among(cls, labels: Iterable[str]) -> Self:
        spellings = {spoken(label): label for label in sorted(set(labels), reverse=True)}
        return cls(tuple(spellings[key] for key in sorted(spellings)))

    @classmethod
    def read(cls, file: str) -> Self:
        """Read a file of classes, in the order of their indices if it gives any."""
        path = Path(file).expanduser()
        indexed = _indexed_names(path)
        if not indexed:
            raise InputError(f"{path} lists no class")
        for name, index in indexed:
            if not isinstance(name, str) or not name.strip() or not re.fullmatch(INDEX, str(index)):
                raise InputError(f"{path}: expected a label and its index, got {name!r}: {index!r}")
        pairs = sorted(
            (int(float(index)), normalize("NFC", name).strip()) for name, index in indexed
        )
        _require_distinct([f"the index {index}" for index, _ in pairs], path)
        _require_distinct([f"the class {spoken(name)!r}" for _, name in pairs], path)
        return cls(tuple(name for _, name in pairs))

    def __len__(self) -> int:
        return len(self.names)

    def numbers(self, labels: Iterable[str]) -> list[int]:
        """Return the class numbers of those labels that are classes."""
        found = (self._numbers.get(spoken(label)) for label in labels)
        return list(dict.fromkeys(number for number in found if number is not None))

    def multi_hot(self, labels: Sequence[Iterable[str]]) -> Tensor:
        """Encode clips' labels as (clips, classes), 1 where a clip has that label."""
        truth = torch.zeros(len(labels), len(self))
        pairs = [
            (clip, number) for clip, some in enumerate(labels) for number in self.numbers(some)
        ]
        truth[[clip for clip, _ in pairs], [number for _, number in pairs]] = 1
        return truth

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {spoken(name): number for number, name in enumerate(self.names)}


def read_descriptions(file: str) -> dict[str, list[str]]:
    """Read each label, as `spoken`, with its texts."""
    path = Path(file).expanduser()
    content = _json(path) if path.suffix.lower() == ".json" else None
    if isinstance(content, dict):
        pairs = list(content.items())
    else:
        pairs = _table(path, DESCRIPTION_COLUMN, required=True)
    descriptions: dict[str, list[str]] = {}
    for label, cell in pairs:
        texts = (" ".join(normalize("NFC", text).split()) for text in cell_texts(cell))
        descriptions.setdefault(spoken(label), []).extend(filter(None, texts))
    if not any(descriptions.values()):
        raise InputError(f"{path} describes no class")
    return descriptions


def _indexed_names(path: Path) -> list[tuple[Any, Any]]:
    suffix = path.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        content = _plain_pickle(path)
    elif suffix in (".json", ".txt"):
        content = _json(path)
    else:
        return _table(path, INDEX_COLUMN, required=False)
    if isinstance(content, dict):
        inverted = all(isinstance(v, str) and str(k).isdecimal() for k, v in content.items())
        return [(v, k) if inverted else (k, v) for k, v in content.items()]
    if not isinstance(content, list):
        raise InputError(f"{path} must hold a list of labels, or each label with its index")
    return [(name, index) for index, name in enumerate(content)]


def _json(path: Path) -> Any:
    """Read a JSON file. A .txt file holds JSON, or a label on each line."""
    with open_text(path) as file:
        text = file.read()
    if path.suffix.lower() == ".txt" and not text.lstrip().startswith(("{", "[")):
        return list(filter(str.strip, text.splitlines()))

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _require_distinct([repr(key) for key, _ in pairs], path)
        return dict(pairs)

    try:
        return parse_json(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: is not JSON: {error.msg}") from error


def _table(path: Path, column: str, required: bool) -> list[tuple[str, Any]]:
    """Each row's label with its cell in `column` or, if there is no such, the row's number."""

    def is_header(columns: Sequence[str]) -> bool:
        return any(name in columns for name in NAME_COLUMNS) and (column in columns or not required)

    with open_rows(path, is_header) as (columns, rows, _):
        if not is_header(columns):
            also = f", and one named {column}" if required else ""
            raise InputError(
                f"{path} needs a column named one of {', '.join(NAME_COLUMNS)}{also}; its columns "
                f"are {', '.join(columns)}"
            )
        name = next(name for name in NAME_COLUMNS if name in columns)
        pairs = [(cell_text(row.get(name)), row.get(column), number) for number, row in rows]
    if required:
        return [(label, cell) for label, cell, _ in pairs]
    indexed = column in columns
    return [(label, cell_text(cell).strip() if indexed else n) for label, cell, n in pairs]


def _plain_pickle(path: Path) -> Any:
    try:
        return read_pickle(path, {"collections": ["OrderedDict"]})
    except (EOFError, LookupError, OSError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(f"cannot read the classes in {path}: {error}") from error


def _require_distinct(things: Sequence[str], path: Path) -> None:
    seen = set()
    for thing in things:
        if thing in seen:
            raise InputError(f"{path} gives {thing} twice")
        seen.add(thing)


# ---- The labels of all of a source's clips.


def classes_of(source: Source) -> list[Clips]:
    """List the clips with each label; then, as one more class, those that have none."""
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
