"""The second table that turns label ids, such as AudioSet's `/m/0bt9lr`, into words."""

from collections.abc import Sequence
from pathlib import Path

from open_clap.errors import InputError
from training.data.tables.rows import cell_text, open_rows

AUDIOSET_FILES = ("class_labels_indices.csv", "ontology.json")
IDS = ("mid", "id", "index", "label")
NAMES = ("display_name", "name")


def find_audioset_names(table: Path, root: Path) -> Path:
    for path in (folder / name for folder in (table.parent, root) for name in AUDIOSET_FILES):
        if path.is_file():
            return path
    raise InputError(
        f"{table} has label ids: put {AUDIOSET_FILES[0]} beside it, or give --label-names"
    )


def read_label_names(path: Path) -> dict[str, str]:
    with open_rows(path, _is_header) as (columns, rows, _):
        if not _is_header(columns):
            raise InputError(
                f"{path} needs a column named one of {', '.join(IDS)}, and one named "
                f"{' or '.join(NAMES)}; its columns are {', '.join(columns)}"
            )
        name = next(name for name in NAMES if name in columns)
        return {
            cell_text(row[column]).strip(): cell_text(row.get(name))
            for _, row in rows
            for column in IDS
            if column in row
        }


def _is_header(columns: Sequence[str]) -> bool:
    return any(name in columns for name in IDS) and any(name in columns for name in NAMES)
