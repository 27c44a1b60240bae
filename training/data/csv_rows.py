"""Read the rows of a CSV table."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO
from unicodedata import normalize

from open_clap.errors import InputError

COLUMNS = ("audio", "caption", "label")
SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 20


class Row(NamedTuple):
    line: int
    audio: str
    caption: str
    label: str


def read_rows(path: Path) -> Iterator[Row]:
    """Yield each row that is not blank. Every cell is text, and an absent one is empty."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from _rows(file, path)
    except OSError as error:
        raise InputError(f"cannot read the table {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV in UTF-8") from error


def _rows(file: TextIO, path: Path) -> Iterator[Row]:
    header_line, separator, names = _find_header(file, path)
    places = [names.index(column) if column in names else None for column in COLUMNS]
    # Strict, or a quote that is never closed would swallow the rows below it.
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {len(names)} columns; "
                    f"put text that contains {separator!r} in double quotes"
                )
            cells += [""] * len(names)
            audio, caption, label = ("" if at is None else cells[at].strip() for at in places)
            if audio or caption or label:
                # An accent has two spellings in Unicode, which would be different tokens.
                yield Row(line, audio, normalize("NFC", caption), normalize("NFC", label))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: check the double quotes ({error})") from error


def _find_header(file: TextIO, path: Path) -> tuple[int, str, list[str]]:
    """Read up to the line that names our columns; return its number, separator and names."""
    seen: list[str] = []
    for number, line in enumerate(islice(file, MAX_LINES_ABOVE_HEADER + 1), start=1):
        for separator in SEPARATORS:
            names = [cell.strip().strip('"').strip().lower() for cell in line.split(separator)]
            if "audio" in names and ("caption" in names or "label" in names):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                return number, separator, _checked_names(cells, path)
        seen += [line.strip()] if line.strip() else []
    if not seen:
        raise InputError(f"the table {path} is empty")
    raise InputError(
        f"{path} needs a column named audio, and one named caption or label; "
        f"its header is {seen[0][:200]!r}"
    )


def _checked_names(cells: list[str], path: Path) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    for column in COLUMNS:
        if names.count(column) > 1:
            raise InputError(f"{path} has more than one column named {column}")
    # Text that spills under a trailing separator must not pass for a column.
    while not names[-1]:
        names.pop()
    return names
