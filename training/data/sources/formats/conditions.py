"""The conditions that select a table's rows, such as `fold=1,2` and `clap_score>0.2`."""

import math
import operator
import re
from dataclasses import dataclass
from typing import Self

from open_clap.errors import InputError
from training.data.source import cell_texts
from training.data.sources.formats.cells import Row, number_in, plain, unlisted

COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


@dataclass(frozen=True)
class Condition:
    column: str
    sign: str = "!="
    values: frozenset[str] = frozenset()
    """For `=` and `!=`."""
    limit: float = math.nan
    """For the `COMPARISONS`, none of which holds for a blank cell."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if parts := re.fullmatch(r"([^=<>]+)([<>]=?)([^=]*)", text):
            try:
                if not math.isnan(limit := number_in(parts[3])):
                    return cls(parts[1].strip().lower(), parts[2], limit=limit)
            except ValueError as error:
                raise InputError(f"cannot select rows by {text!r}: {error}") from None
        elif parts := re.fullmatch(r"(.+?)(!?=)=?(.*)", text):
            values = frozenset(map(plain, parts[3].split(",")))
            return cls(parts[1].strip().lower(), parts[2], values)
        raise InputError(
            f"select rows by COLUMN=A,B, COLUMN!=A,B or COLUMN>NUMBER (or >=, <, <=), got {text!r}"
            "; a shell needs quotes around < and >"
        )

    def holds(self, row: Row) -> bool:
        """Raises a `ValueError` if a cell that is compared is no number."""
        if self.sign in COMPARISONS:
            return COMPARISONS[self.sign](number_in(row.get(self.column)), self.limit)
        return self.values.isdisjoint(self.values_in(row)) == (self.sign == "!=")

    def values_in(self, row: Row) -> list[str]:
        return [*map(plain, cell_texts(unlisted(row.get(self.column))) or [""])]
