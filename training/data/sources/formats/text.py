"""Tables in text files: CSV, TSV, JSON and JSON Lines. Numbers stay as they are written."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from open_clap.audio.excerpt import AUDIO_SUFFIXES
from open_clap.errors import InputError
from open_clap.io.formats import MAX_DEPTH, parse_json
from training.data.sources.formats.cells import Row, Rows
from training.data.sources.formats.compressed import open_decompressed

IsHeader = Callable[[Sequence[str]], bool]

ROWS_THAT_NAME_COLUMNS = 1000
AS_WRITTEN: dict[str, Any] = {
    "parse_int": str,
    "parse_float": str,
    "parse_constant": lambda _: None,
}
SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 1 << 24
# In a TSV file, such a last column goes on in cells that have no header, as in MTG-Jamendo.
RAGGED = ("tags", "labels", "captions")
AUDIO_NAME = "|".join(map(re.escape, AUDIO_SUFFIXES))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with open_decompressed(path) as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="")
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text: save it as CSV in UTF-8") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        if error.filename != str(path):
            raise
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_json(file: TextIO, path: Path, may_be_whole: bool) -> Rows:
    """Read JSON Lines, which Hugging Face also calls `.json`; or an array, bare or under `data`."""
    head: list[str] = []
    top = list(islice(filter(str.strip, _remembered(file, head)), 2))
    one_on_each_line = len(top) == 2 and top[0].rstrip().endswith("}") and "{" in top[1][:1]
    records: Iterator[tuple[int, Any]]
    if one_on_each_line or not (may_be_whole or "".join(top).lstrip().startswith("[")):
        records, unit = _json_lines(chain(head, file), path), "line"
    else:
        content = _parsed("".join([*head, file.read()]), path, 1)
        content = content.get("data", [content]) if isinstance(content, dict) else content
        records, unit = enumerate(content if isinstance(content, list) else [content], 1), "row"
    return rows_of_records(records, path, unit)


def rows_of_records(records: Iterable[tuple[int, Any]], path: Path, unit: str) -> Rows:
    """Make rows of numbered dicts, whose keys name the columns."""
    columns: list[str] = []
    tidy: set[str] = set()

    def rows() -> Iterator[tuple[int, Row]]:
        for number, record in records:
            if not isinstance(record, dict):
                raise InputError(
                    f"{path}, {unit} {number}: is not an object with a key for each column"
                )
            if not tidy.issuperset(record):
                record = {name.strip().lower(): cell for name, cell in record.items()}
                columns.extend(name for name in record if name not in tidy)
                tidy.update(record)
            yield number, record

    first = list(islice(rest := rows(), ROWS_THAT_NAME_COLUMNS))
    return Rows(columns, chain(first, rest), unit)


def _json_lines(lines: Iterable[str], path: Path) -> Iterator[tuple[int, Any]]:
    # `json.loads` would make a decoder for each line.
    decode = json.JSONDecoder(**AS_WRITTEN).decode
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        try:
            shallow = line.count("[") + line.count("{") <= MAX_DEPTH
            yield number, decode(line) if shallow else _parsed(line, path, number)
        except json.JSONDecodeError:
            yield number, _parsed(line, path, number)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return parse_json(text.rstrip(), **AS_WRITTEN)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}: is not JSON: {error.msg}") from error


def read_csv(file: Iterator[str], path: Path, is_header: IsHeader, header: str | None) -> Rows:
    """Read the columns' names, and each row that is not blank after its line number.

    If no line passes for a header, the likeliest is returned, with no rows.

    Args:
        header: for a file that has none, the columns' names joined by commas.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    if header:
        names, head = column_names(header.split(",")), list[str]()
        first = next(filter(str.strip, _remembered(file, head)), "")
        counts = {one: len(next(csv.reader([first], delimiter=one))) for one in SEPARATORS}
        separator = min(SEPARATORS, key=lambda one: abs(counts[one] - len(names)))
        return Rows(names, _rows(chain(head, file), path, names, separator, 0, False))
    likeliest: list[str] = []
    for number, line in enumerate(islice(file, MAX_LINES_ABOVE_HEADER + 1), start=1):
        for separator in SEPARATORS:
            # AudioSet's header is the last of its comments.
            cells = next(csv.reader([line.lstrip("#")], delimiter=separator, skipinitialspace=True))
            if is_header(names := column_names(cells)):
                return Rows(names, _rows(file, path, names, separator, number, line[:2] == "# "))
            likeliest = max(likeliest, names, key=len)
    return Rows(likeliest, iter(()))


def column_names(cells: Iterable[str]) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    # Text that spills under a trailing separator must not pass for a column.
    while names and not names[-1]:
        names.pop()
    return names


def _rows(
    file: Iterator[str],
    path: Path,
    names: list[str],
    separator: str,
    number: int,
    has_comments: bool,
) -> Iterator[tuple[int, Row]]:
    """Yield the rows below the line `number`. Those with no quote need no parser."""
    width, spaced = len(names), separator + " "
    is_ragged = separator == "\t" and names[-1] in RAGGED
    put_back: Iterator[str] = iter(())
    lines = file
    cells: list[Any]
    while (line := next(lines, None)) is not None:
        first = number = number + 1
        if '"' in line:
            more: list[str] = []
            try:
                cells = _quoted(chain([line], _remembered(lines, more)), separator)
                number += len(more)
            except csv.Error as error:
                if separator != "\t":
                    message = f"{path}, line {first}: check the double quotes ({error})"
                    raise InputError(message) from error
                # A TSV file is often written with no quoting, so there a quote may be just text.
                cells = line.rstrip("\r\n").split("\t")
                put_back = iter([*more, *put_back])
                lines = chain(put_back, file)
        else:
            cells = line.rstrip("\r\n").split(separator)
            if spaced in line:
                cells[1:] = [cell.lstrip(" ") for cell in cells[1:]]
        if not (cells[0].strip() or "".join(cells).strip()) or (has_comments and line[0] == "#"):
            continue
        if len(cells) > width and "".join(cells[width:]).strip():
            if not is_ragged:
                raise InputError(
                    f"{path}, line {first}: {len(cells)} cells under {width} columns; "
                    f"put text that contains {separator!r} in double quotes"
                )
            cells = [*cells[: width - 1], cells[width - 1 :]]
        yield first, dict(zip(names, cells))  # noqa: B905 (a row may be short)


def _quoted(lines: Iterator[str], separator: str) -> list[str]:
    """Parse one row. Raise a `csv.Error` if a stray quote has swallowed the rows below it."""
    line = next(lines)
    rest = chain([line], lines)
    cells = next(csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True))
    for cell in cells:
        if ("\n" in cell or "\r" in cell) and separator in cell:
            names_audio = re.search(rf"(?i)({AUDIO_NAME}) *[{separator}\r\n]", cell)
            if separator == "\t" or names_audio:
                raise csv.Error("a quoted cell holds other rows")
    # Some of Clotho's files have names that begin with a space.
    if line[0] == " " and not line.lstrip(" ").startswith('"'):
        cells[0] = line[: len(line) - len(line.lstrip(" "))] + cells[0]
    return cells


def _remembered(lines: Iterable[str], seen: list[str]) -> Iterator[str]:
    for line in lines:
        seen.append(line)
        yield line
