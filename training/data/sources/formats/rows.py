"""Open a table in any format. Those that Arrow and openpyxl read are here too."""

import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice, tee
from pathlib import Path
from typing import Any, TextIO

from open_clap.errors import InputError
from open_clap.io.formats import parse_json
from open_clap.messages import MARKS_VERSION, as_typed, first_line
from training.data.source import cell_text
from training.data.sources.formats.cells import SCORE, Row, Rows
from training.data.sources.formats.compressed import COMPRESSED_SUFFIXES, require_plausible
from training.data.sources.formats.text import (
    MAX_LINES_ABOVE_HEADER,
    IsHeader,
    column_names,
    open_text,
    read_csv,
    read_json,
)
from training.data.sources.formats.toolkits import (
    KALDI_AUDIO,
    is_audacity,
    is_label_studio,
    is_lhotse,
    is_raven,
    kaldi_files,
    read_audacity,
    read_kaldi,
    read_label_studio,
    read_lhotse,
    read_raven,
)

# Rows can hold audio.
ARROW_ROWS_AT_ONCE = 256
PARQUET, ARROW, EXCEL = (".parquet", ".pq"), (".arrow", ".feather"), (".xlsx", ".xlsm")
JSON = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON, *PARQUET, *ARROW, *EXCEL)
UNREAD = {
    **dict.fromkeys((".xls", ".ods", ".numbers"), "save it as CSV in UTF-8, or as .xlsx"),
    ".zip": "unpack it",
}
DATASET_INFO = "dataset_info.json"
DAMAGE = (AttributeError, EOFError, LookupError, OSError, SyntaxError, TypeError, ValueError)
ESCAPED = {SCORE, MARKS_VERSION}
"""Either column shows that we wrote the table."""


def table_suffix(name: str) -> str:
    """Return the suffix that says a table's format: `.jsonl` for `cuts.jsonl.gz`."""
    path = Path(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix


def files_of(table: Path) -> list[Path]:
    """List the files that reading a table opens."""
    return kaldi_files(table) if table.name == KALDI_AUDIO else [table]


@contextmanager
def open_rows(
    path: Path,
    is_header: IsHeader,
    header: str | None = None,
    sheet: str | None = None,
    literal: bool = False,
) -> Iterator[Rows]:
    """Open a table's columns and rows.

    Args:
        is_header: picks the header of a CSV file or a sheet from its top lines.
        header: for one that has none, the columns' names joined by commas.
        sheet: which of a workbook's, if several have a header.
        literal: `--literal-reading`.
    """
    suffix = table_suffix(path.name)
    if suffix in UNREAD:
        raise InputError(f"{path} is in a format that is not read: {UNREAD[suffix]}")
    if path.name == KALDI_AUDIO:
        yield read_kaldi(path)
    elif suffix in (*PARQUET, *ARROW):
        with _arrow(path, suffix in PARQUET) as rows:
            yield rows
    elif suffix in EXCEL:
        with _excel(path, is_header, header, sheet) as rows:
            yield rows
    else:
        with open_text(path) as file:
            if suffix not in JSON:
                yield _delimited(file, path, is_header, header, literal)
                return
            rows = read_json(file, path, may_be_whole=suffix == ".json")
            if is_label_studio(rows.columns):
                rows = read_label_studio(rows, path)
            yield read_lhotse(rows, path) if is_lhotse(rows.columns) else rows


def _delimited(
    file: TextIO, path: Path, is_header: IsHeader, header: str | None, literal: bool
) -> Rows:
    """Read CSV or TSV, which may be Audacity's label track or Raven's selection table."""
    lines: Iterator[str] = file
    if path.suffix.lower() == ".txt" and not header:
        lines, copy = tee(file)
        if not (first := next(filter(str.strip, copy), "")) or is_audacity(first):
            return read_audacity(lines, path)
    rows = read_csv(lines, path, lambda names: is_header(names) or is_raven(names), header)
    if ESCAPED & {*rows.columns}:
        return rows._replace(rows=((number, _unescaped(row)) for number, row in rows.rows))
    return read_raven(rows, path, literal) if is_raven(rows.columns) else rows


def _unescaped(row: Row) -> Row:
    """Take off the apostrophes that keep a spreadsheet from running the cells that we wrote."""
    return {name: as_typed(cell) if isinstance(cell, str) else cell for name, cell in row.items()}


@contextmanager
def _arrow(path: Path, is_parquet: bool) -> Iterator[Rows]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    @contextmanager
    def naming_damage() -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, AttributeError) as error:
            kind = "Parquet" if is_parquet else "Arrow"
            raise InputError(f"cannot read the {kind} file {path}: {first_line(error)}") from error

    def rows(batches: Iterable[Any]) -> Iterator[Row]:
        with naming_damage():
            for batch in batches:
                for start in range(0, len(batch), ARROW_ROWS_AT_ONCE):
                    some = batch.slice(start, ARROW_ROWS_AT_ONCE).rename_columns(columns)
                    for row in some.to_pylist():
                        for name, names in classes.items():
                            row[name] = _named(row.get(name), names)
                        yield row

    with naming_damage():
        file = pa.OSFile(str(path)) if is_parquet else pa.memory_map(str(path))
    with file:
        with naming_damage():
            if is_parquet:
                reader = ParquetFile(file)
                schema, batches = reader.schema_arrow, reader.iter_batches(ARROW_ROWS_AT_ONCE)
            elif file.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(file)
                schema = reader.schema
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            columns = [name.strip().lower() for name in schema.names]
            classes = _class_names(path, schema.metadata or {})
        yield Rows(columns, enumerate(rows(batches), start=1), "row")


def _class_names(path: Path, metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    """Read the names of the classes, which Hugging Face stores as numbers in the rows."""
    info = parse_json(metadata.get(b"huggingface", b"{}")).get("info", {})
    if path.suffix == ".arrow" and (beside := path.with_name(DATASET_INFO)).is_file():
        info = parse_json(beside.read_bytes())
    names = {}
    for column, feature in (info.get("features") or {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature.get("names"), list):
            names[column.strip().lower()] = feature["names"]
    return names


def _named(cell: Any, names: list[str]) -> Any:
    if isinstance(cell, list):
        return [_named(part, names) for part in cell]
    return names[cell] if isinstance(cell, int) and 0 <= cell < len(names) else None


@contextmanager
def _excel(
    path: Path, is_header: IsHeader, header: str | None, wanted: str | None
) -> Iterator[Rows]:
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    @contextmanager
    def naming_damage() -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        # openpyxl passes on whatever its parsers raise.
        except (*DAMAGE, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read the workbook {path}: {first_line(error)}") from error

    def lines(sheet: Any) -> Iterator[tuple[int, list[str]]]:
        with naming_damage():
            # Some programs state too small a size.
            sheet.reset_dimensions()
            for number, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
                yield number, [unescape(cell_text(cell)) for cell in cells]

    def read(sheet: Any) -> Rows:
        rest, names = lines(sheet), column_names((header or "").split(","))
        for _, cells in () if header else islice(rest, MAX_LINES_ABOVE_HEADER + 1):
            if is_header(found := column_names(cells)):
                names = found
                break
            names = max(names, found, key=len)
        filled = ((number, cells) for number, cells in rest if "".join(cells).strip())
        rows = ((number, dict(zip(names, cells, strict=False))) for number, cells in filled)
        return Rows(
            names, ((n, _unescaped(x) if ESCAPED & {*names} else x) for n, x in rows), "row"
        )

    with naming_damage(), warnings.catch_warnings(action="ignore"):
        with zipfile.ZipFile(path) as archive:
            expanded = sum(member.file_size for member in archive.infolist())
        require_plausible(path, expanded, path.stat().st_size)
        book = load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        sheets = [
            sheet
            for sheet in book.worksheets
            if (sheet.title.lower() == wanted.lower() if wanted else sheet.sheet_state == "visible")
        ]
        tables = {sheet.title: read(sheet) for sheet in sheets}
        fitting = [title for title, table in tables.items() if is_header(table.columns)]
        if not tables or len(fitting) > 1:
            choices = ", ".join(map(repr, fitting or book.sheetnames))
            raise InputError(f"{path} has the sheets {choices}: --sheet says which to read")
        yield tables[(fitting or [*tables])[0]]
