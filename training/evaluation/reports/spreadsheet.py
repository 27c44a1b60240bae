"""Write CSV files that a spreadsheet opens safely."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from open_clap.atomic import partial_path, publish
from open_clap.messages import not_a_formula


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Excel needs the byte order mark to read UTF-8. A file's name need not be Unicode.
    options: dict = {"encoding": "utf-8-sig", "errors": "backslashreplace", "newline": ""}
    with partial_path(path).open("w", **options) as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)
    publish(path)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else round(value, 6)
    return not_a_formula(value) if isinstance(value, str) else value
