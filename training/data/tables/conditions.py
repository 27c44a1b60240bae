"""Select rows by their values, as in `fold=1,2` or `split!=test`."""

import re
from dataclasses import dataclass
from typing import Self

from open_clap.errors import InputError
from training.data.tables.rows import Row, cell_texts


@dataclass(frozen=True)
class Condition:
    column: str
    values: frozenset[str]
    negated: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (parts := re.fullmatch(r"(.+?)(!?)==?(.*)", text)):
            raise InputError(f"select rows by COLUMN=A,B or COLUMN!=A,B, got {text!r}")
        values = frozenset(map(_plain, parts[3].split(",")))
        return cls(parts[1].strip().lower(), values, bool(parts[2]))

    def holds(self, row: Row) -> bool:
        return self.values.isdisjoint(self.values_in(row)) == self.negated

    def values_in(self, row: Row) -> list[str]:
        return [*map(_plain, cell_texts(row.get(self.column)) or [""])]


def _plain(value: str) -> str:
    """pandas writes the fold 1 as `1.0` once its column has a gap, and Excel `True` as `TRUE`."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", value.strip().casefold())
