"""What a table's cell says: its texts, the list that was written into it, or a time."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from unicodedata import normalize

from open_clap.errors import AudioError
from training.data.source import cell_text

Row = Mapping[str, Any]
PROBLEM = "\0problem"
"""The key under which a reader says why a row is of no use."""
CHANNEL = "\0channel"
"""The key under which a reader gives a row's channel, counted from 0."""
ORIGIN = "\0origin"
"""The key under which a label file says where its recording was, or else where it lies itself."""
SCORE = "clap_score"
"""The column that marks a table as written by `training.score`."""
MISSING = ("", "na", "n/a", "#n/a", "none", "null")
FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "y", "t", "x", "present", "pos", "positive"), True),
    **dict.fromkeys(("0", "false", "no", "n", "f", "absent", "not present", "neg"), False),
    "negative": False,
}
SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}

STRING = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
ITEM = re.compile(rf"(?:np\.str_\()?({STRING})\)?|(-?\d+)(?:\.0*)?(?![\d.])")
# NumPy prints no commas.
LIST = re.compile(rf"\[\s*+(?:(?:{ITEM.pattern})\s*+,?\s*+)*+\]\s*")


class Rows(NamedTuple):
    columns: list[str]
    """In lower case. JSON's grow as rows with other keys are read."""
    rows: Iterator[tuple[int, Row]]
    unit: str = "line"
    """What the rows' numbers count."""


def unlisted(cell: Any, numbers: bool = False) -> Any:
    """Return the list that Python, NumPy or JSON wrote as this text; any other cell as it is.

    Args:
        numbers: whether `[3]` is a list too. In a caption it is not.
    """
    if not isinstance(cell, str) or "[" not in cell or not LIST.fullmatch(cell.lstrip()):
        return cell
    items = ITEM.findall(cell)
    if not numbers and any(number for _, number in items):
        return cell
    with suppress(SyntaxError, ValueError):
        return [number or _unquoted(string) for string, number in items]
    return cell


def _unquoted(string: str) -> str:
    if "\\" not in string:
        return string[1:-1]
    # JSON spells a character beyond 16 bits as a pair, which Python would leave in halves.
    with suppress(ValueError):
        return json.loads(string)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(string)


def seconds_in(cell: Any) -> float | None:
    """Parse a time such as `90.5`, `90,5` or `1:30.5`. A blank cell has none."""
    text = cell if isinstance(cell, str) else cell_text(cell)
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    if not (text := normalize("NFKC", text).strip()):
        return None
    # With its unit, or as pandas writes a time span.
    text = re.sub(r"^0 days |(?<=\d) ?s(ec)?$", "", text)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise AudioError(f"has the time {text}, whose comma could be a point or mark thousands")
    if not re.fullmatch(r"(\d+:){0,2}(\d+[.,]?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
        raise AudioError(f"has the time {text!r}, which is not in seconds or h:mm:ss")
    parts = text.replace(",", ".").split(":")
    return sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))


def number_in(cell: Any) -> float:
    """Parse a number such as `-0.5` or `-0,5`. A blank cell, or `NA`, is NaN."""
    text = normalize("NFKC", cell_text(cell)).strip().replace("\N{MINUS SIGN}", "-")
    if text.casefold() in MISSING:
        return math.nan
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the comma in {text} could be a point or mark thousands")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text[:50]!r} is not a number") from None


def plain(cell: Any) -> str:
    """Spell a cell in one way.

    pandas writes the fold 1 as `1.0` once its column has a gap, and Excel `True` as `TRUE`.
    """
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell_text(cell).strip().casefold())


@lru_cache(256)
def flag_in(text: str) -> bool | None:
    """Read a yes or a no, such as `1`, `TRUE` or `NOT_PRESENT`. Anything else is None."""
    return FLAGS.get(plain(text).replace("_", " "))


def channel_in(cell: Any, first: int = 0) -> int | None:
    """Read a channel's number, which counts from `first`, or its letter. A blank has none."""
    if not (text := plain(cell)):
        return None
    if text not in SIDES and not (re.fullmatch(r"\d{1,3}", text) and int(text) >= first):
        raise AudioError(f"has the channel {text[:50]!r}, which is not one channel's number")
    return SIDES[text] if text in SIDES else int(text) - first
