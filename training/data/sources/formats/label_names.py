"""Find and read the files that give a name to each label's id, such as AudioSet's ontology."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from open_clap.errors import InputError
from open_clap.io.formats import parse_json
from training.data.source import cell_text
from training.data.sources.formats.cells import plain
from training.data.sources.formats.rows import TABLE_SUFFIXES, open_rows, table_suffix
from training.data.sources.formats.text import open_text

AUDIOSET_FILES = ("class_labels_indices.csv", "ontology.json")
STRONG_NAMES = "mid_to_display_name.tsv"
IDS = r"mid|id|index|label|target|code|(class|label|category)[ _]?(id|index|idx|code)"
NAMES = ("display_name", "name", r"(class|label|common)[ _]?name", "class|category|species|label")
# A file beside a table that may name its labels' ids.
NAMES_FILE, MAX_NAMES_BYTES = "class|label|name|ontolog|vocab|categor|taxon|map", 1 << 24


def find_audioset_names(table: Path, root: Path, names: Sequence[str]) -> Path:
    for path in (folder / name for folder in (table.parent, root) for name in names):
        if path.is_file():
            return path
    raise InputError(f"{table} has label ids: put {names[0]} beside it, or give --label-names")


def list_names_files(folders: Iterable[Path], tables: Sequence[Path]) -> Iterator[Path]:
    """List the small tables in some folders whose names say that they list classes."""
    for folder in filter(Path.is_dir, folders):
        for name in sorted(os.listdir(folder)):  # noqa: PTH208
            if re.search(NAMES_FILE, name.lower()) and table_suffix(name) in TABLE_SUFFIXES:
                path = folder / name
                if path not in tables and path.is_file() and path.stat().st_size < MAX_NAMES_BYTES:
                    yield path


def read_label_names(path: Path) -> dict[str, str]:
    """Read each id's name from a table, or from a JSON object with the one under the other."""
    pairs = _json_names(path) if path.suffix.lower() == ".json" else []
    header = "mid,display_name" if path.name.endswith(STRONG_NAMES) else None
    with ExitStack() as stack:
        if not pairs:
            opened = open_rows(path, lambda names: bool(_name_columns(names)), header)
            columns, rows, _ = stack.enter_context(opened)
            if not (found := _name_columns(columns)):
                raise InputError(
                    f"{path} needs a column named mid, id, index or label, and one named "
                    f"display_name or name; its columns are {', '.join(columns)}"
                )
            pairs = [
                (row.get(column), row.get(found[0])) for _, row in rows for column in found[1:]
            ]
    names = {
        spelling: name
        for given, name in (
            (cell_text(one).strip(), cell_text(name).strip()) for one, name in pairs
        )
        # pandas writes the id 1 as `1.0` once its column has a gap.
        for spelling in (given, *[plain(given), f"{plain(given)}.0"] * plain(given).isdecimal())
        if given and name
    }
    if not names:
        raise InputError(f"{path} names no label")
    return names


def _json_names(path: Path) -> list[tuple[Any, Any]]:
    with open_text(path) as file, suppress(AttributeError, ValueError):
        pairs = [*parse_json(file.read()).items()]
        if all(isinstance(value, int) for _, value in pairs):
            return [(number, name) for name, number in pairs]
        if all(isinstance(value, str) for _, value in pairs) and not _name_columns([*dict(pairs)]):
            return pairs
    return []


def _name_columns(columns: Sequence[str]) -> list[str]:
    """List the column of names, and then those of ids; none unless there are both."""
    name = next((name for one in NAMES for name in columns if re.fullmatch(one, name)), None)
    ids = [column for column in columns if re.fullmatch(IDS, column) and column != name]
    return [name, *ids] if name and ids else []
