"""Text for people: one-line messages, cells for spreadsheets, and progress bars."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar
from unicodedata import normalize

from tqdm import tqdm

# ---- Make other people's text fit for a one-line message.

# One that begins with apostrophes is escaped too, so that the escape can be undone.
FORMULA, NUMBER = r"'*\s*[=+@-]", r"[-+]\d+\.?\d*([eE][-+]?\d+)?"
MARKS_VERSION = "marks_version"
"""The column that shows a table to be a library's marks, whose cells are escaped like that."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def printable(text: str) -> str:
    """Spell a name or a label for the terminal, with no control characters to act on."""
    return text if text.isprintable() else repr(text)


def valid_unicode(text: str) -> str:
    """Escape whatever is not Unicode, as a file's name need not be."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def not_a_formula(text: str) -> str:
    """Spell a cell so that a spreadsheet shows it, and does not run it."""
    is_formula = re.match(FORMULA, normalize("NFKC", text)) and not re.fullmatch(NUMBER, text)
    return f"'{text}" if is_formula else text


def as_typed(cell: str) -> str:
    """Undo `not_a_formula`."""
    return cell[1:] if cell[:1] == "'" and not_a_formula(cell[1:]) == cell else cell


def public_name(source: str) -> str:
    """Shorten a path or URL to its last part, for a file that is shared. A Hub name stays."""
    if "://" in source:
        return Path(source.partition("?")[0]).name.rpartition("@")[2]
    path = Path(source).expanduser()
    return path.resolve().name if path.is_absolute() or path.exists() else source


# ---- Progress bars for work that is usually quick.

Item = TypeVar("Item")
BAR_AFTER_SECONDS = 2


def bar(items: Sequence[Item], unit: str, progress: bool | None = None) -> Iterable[Item]:
    """Wrap items in a progress bar, which by default is shown only on a terminal."""
    disable = None if progress is None else not progress
    return tqdm(items, unit=unit, disable=disable, delay=BAR_AFTER_SECONDS, leave=False)
