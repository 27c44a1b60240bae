"""Open a table in any format. Columns are named in lower case, and numbers stay as written."""

import csv
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from open_clap.errors import InputError
from open_clap.formats import parse_json

Row = Mapping[str, Any]

ROWS_THAT_NAME_COLUMNS = 1000
# Rows can hold audio.
PARQUET_ROWS_AT_ONCE = 256
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
AS_WRITTEN: dict[str, Any] = {
    "parse_int": str,
    "parse_float": str,
    "parse_constant": lambda _: None,
}
SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 1 << 24


class Rows(NamedTuple):
    columns: list[str]
    rows: Iterator[tuple[int, Row]]
    unit: str = "line"
    """What the rows' numbers count."""


@contextmanager
def open_rows(
    path: Path, is_header: Callable[[Sequence[str]], bool], header: str | None = None
) -> Iterator[Rows]:
    """Open a table's columns and rows.

    `is_header` picks the header of a CSV file from its top lines, unless `header` is given.
    """
    suffix = path.suffix.lower()
    if suffix in SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet: save it as CSV in UTF-8")
    with ExitStack() as stack:
        if suffix in (".parquet", ".pq"):
            yield stack.enter_context(_parquet(path))
            return
        file = stack.enter_context(open_text(path))
        if suffix in (".json", ".jsonl", ".ndjson"):
            yield _json(file, path)
        else:
            yield Rows(*read_csv(file, path, is_header, header))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, newline="") as text:
            yield text
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text: save it as CSV in UTF-8") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        if error.filename != str(path):
            raise
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def cell_texts(cell: Any) -> list[str]:
    """A cell as a list of texts, whatever type its format gave it."""
    if isinstance(cell, str):
        return [cell]
    if isinstance(cell, list | tuple):
        return [text for part in cell for text in cell_texts(part)]
    if cell is None or cell != cell or isinstance(cell, dict | bytes):
        return []
    return [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)]


def cell_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else "".join(cell_texts(cell)[:1])


def _json(file: TextIO, path: Path) -> Rows:
    """Read JSON Lines, which Hugging Face also calls `.json`; or an array, bare or under `data`."""
    lines = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
    top = list(islice(lines, 2))
    one_on_each_line = len(top) == 2 and top[0][1].rstrip().endswith("}") and "{" in top[1][1][:1]
    records: Iterator[tuple[int, Any]]
    if one_on_each_line or path.suffix.lower() != ".json":
        records, unit = ((n, _parsed(line, path, n)) for n, line in chain(top, lines)), "line"
    else:
        file.seek(0)
        content = _parsed(file.read(), path, 1)
        content = content.get("data", [content]) if isinstance(content, dict) else content
        records, unit = enumerate(content if isinstance(content, list) else [content], 1), "row"
    rows = ((number, _as_row(record, f"{path}, {unit} {number}")) for number, record in records)
    first = list(islice(rows, ROWS_THAT_NAME_COLUMNS))
    return Rows(list({name: 0 for _, row in first for name in row}), chain(first, rows), unit)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return parse_json(text.rstrip(), **AS_WRITTEN)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}: is not JSON: {error.msg}") from error


def _as_row(record: Any, where: str) -> Row:
    if not isinstance(record, dict):
        raise InputError(f"{where}: is not an object with a key for each column")
    return {name.strip().lower(): cell for name, cell in record.items()}


@contextmanager
def _parquet(path: Path) -> Iterator[Rows]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    def rows() -> Iterator[Row]:
        for batch in file.iter_batches(PARQUET_ROWS_AT_ONCE):
            for row in batch.rename_columns(columns).to_pylist():
                yield row | {name: _named(row[name], names) for name, names in classes.items()}

    try:
        with ParquetFile(path) as file:
            columns = [name.strip().lower() for name in file.schema_arrow.names]
            classes = _class_names(file.schema_arrow.metadata or {})
            yield Rows(columns, enumerate(rows(), start=1), "row")
    except (pa.ArrowException, FileNotFoundError) as error:
        raise InputError(f"cannot read the Parquet file {path}: {error}") from error


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    """Read the names of the classes, which Hugging Face stores as numbers in the rows."""
    features = parse_json(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    names = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature.get("names"), list):
            names[column.strip().lower()] = feature["names"]
    return names


def _named(cell: Any, names: list[str]) -> Any:
    if isinstance(cell, list):
        return [_named(part, names) for part in cell]
    return names[cell] if isinstance(cell, int) and 0 <= cell < len(names) else None


def read_csv(
    file: TextIO, path: Path, is_header: Callable[[Sequence[str]], bool], header: str | None = None
) -> tuple[list[str], Iterator[tuple[int, dict[str, str]]]]:
    """Return the columns' names, and each row that is not blank after its line number.

    If no line passes for a header, the likeliest is returned, with no rows.

    Args:
        header: for a file that has none, the columns' names joined by commas.
    """
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    if header:
        names = [name.strip().lower() for name in header.split(",")]
        first = next(filter(str.strip, file), "")
        file.seek(0)
        counts = {one: len(next(csv.reader([first], delimiter=one))) for one in SEPARATORS}
        separator = min(SEPARATORS, key=lambda one: abs(counts[one] - len(names)))
        return names, _rows(file, path, names, separator, 0, has_comments=False)
    likeliest: list[str] = []
    for number, line in enumerate(islice(file, MAX_LINES_ABOVE_HEADER + 1), start=1):
        for separator in SEPARATORS:
            # AudioSet's header is the last of its comments.
            cells = next(csv.reader([line.lstrip("#")], delimiter=separator, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            # Text that spills under a trailing separator must not pass for a column.
            while names and not names[-1]:
                names.pop()
            if is_header(names):
                return names, _rows(file, path, names, separator, number, line.startswith("# "))
            likeliest = max(likeliest, names, key=len)
    return likeliest, iter(())


def _rows(
    file: TextIO, path: Path, names: list[str], separator: str, above: int, has_comments: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in file:
            lines.append(line)
            yield line

    # Strict, or a quote that is never closed would swallow the rows below it. A TSV file is
    # often written with no quoting, so there a caption may well begin with a quotation.
    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True, strict=True)
    number = above + 1
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if separator != "\t" or len(lines) > 1:
                message = f"{path}, line {number}: check the double quotes ({error})"
                raise InputError(message) from error
            cells = lines[0].rstrip("\r\n").split("\t")
        first = lines[0]
        if "".join(cells).strip() and not (has_comments and first.startswith("#")):
            if "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{path}, line {number}: {len(cells)} cells under {len(names)} columns; "
                    f"put text that contains {separator!r} in double quotes"
                )
            # Some of Clotho's files have names that begin with a space.
            if first.startswith(" ") and not first.lstrip(" ").startswith('"'):
                cells[0] = first[: len(first) - len(first.lstrip(" "))] + cells[0].lstrip(" ")
            yield number, dict(zip(names, cells, strict=False))
        number += len(lines)
        lines.clear()
