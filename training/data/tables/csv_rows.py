"""Read the rows of a CSV or TSV table."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

from open_clap.errors import InputError

SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 1 << 24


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
