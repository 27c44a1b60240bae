"""A person's marks on a library's hits: their table, and the classifier that they teach."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from open_clap.errors import InputError
from open_clap.io.atomic import new_file
from open_clap.io.claims import locked
from open_clap.io.formats import require_known_format
from open_clap.messages import MARKS_VERSION, as_typed, not_a_formula, valid_unicode

# ---- The table, which is a source for training.

FORMAT_VERSION = 1
OPTIONAL = ("start", "end", "channel")
COLUMNS = ("label", "audio", *OPTIONAL, "wrong_for", MARKS_VERSION)
# Training needs a label. This one draws a clip away from that for which it is wrong.
OTHER = "something else"
LABEL_CHARACTERS = 200

Row = dict[str, str]


class Place(NamedTuple):
    """A whole file, or a stretch or a channel of one."""

    audio: str
    start: float | None
    end: float | None
    channel: int | None


class Mark(NamedTuple):
    place: Place
    label: str
    is_right: bool


def tidy_label(label: str) -> str:
    label = " ".join(normalize("NFC", label).split())
    if not 0 < len(label) <= LABEL_CHARACTERS or "\0" in label or valid_unicode(label) != label:
        raise InputError(f"a label must be a text of 1 to {LABEL_CHARACTERS} characters")
    return label


def read_marks(path: Path) -> list[Mark]:
    return [mark for mark, _ in _read(path)]


def write_mark(
    path: Path, old: Sequence[Place], new: Place, label: str, right: bool | None
) -> None:
    """Replace a label's marks at the `old` places with one at the `new`, or with none.

    The table is read afresh, so edits and the marks of other programs are kept.
    """
    if valid_unicode(new.audio) != new.audio:
        raise InputError(f"{valid_unicode(new.audio)} cannot be named in a table: rename it")
    with locked(path.with_name(f".{path.stem}.lock")):
        rows = [one for one in _read(path) if one[0].label != label or one[0].place not in old]
        if right is not None:
            cells = {
                name: "" if cell is None else str(cell) for name, cell in new._asdict().items()
            }
            rows.append((Mark(new, label, right), cells))
        labels = {mark.place: mark.label for mark, _ in rows if mark.is_right}
        for (place, own, is_right), row in rows:
            row["label"], row["wrong_for"] = (
                (own, "") if is_right else (labels.get(place, OTHER), own)
            )
            row[MARKS_VERSION] = str(FORMAT_VERSION)
        given = dict.fromkeys([*COLUMNS, *(name for _, row in rows for name in row)])
        names = [n for n in given if n not in OPTIONAL or any(row.get(n) for _, row in rows)]
        # Excel needs the byte order mark to read UTF-8.
        with new_file(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
            lines = [names, *([row.get(name, "") for name in names] for _, row in rows)]
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(not_a_formula, x) for x in lines)


def _read(path: Path) -> list[tuple[Mark, Row]]:
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [*csv.DictReader(file, restval="")]
        for version in {row[MARKS_VERSION] or "1" for row in rows}:
            require_known_format(int(version), FORMAT_VERSION, path)
        rows = [{as_typed(name): as_typed(cell) for name, cell in row.items()} for row in rows]
        return [(_mark_in(row), row) for row in rows]
    except InputError:
        raise
    except (csv.Error, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a table of marks ({error!r}): save it as CSV in UTF-8 with commas, "
            "or move it away"
        ) from error


def _mark_in(row: Row) -> Mark:
    start, end = (float(row[name]) if row.get(name) else None for name in ("start", "end"))
    place = Place(row["audio"], start, end, int(row["channel"]) if row.get("channel") else None)
    return Mark(place, row["wrong_for"] or row["label"], not row["wrong_for"])


# ---- The classifier.

# The spread of the logits over the library: that which the query gives, and which marks may add.
QUERY_SPREAD, MARKS_SPREAD = 1, 4
# It starts where the query's best hits are likely, so that a wrong one is a surprise to learn from.
FIRST_BIAS = -1
# Most of a library is not what is sought. For each right mark, its sample counts as so many wrong.
SAMPLE_WEIGHT = 2


def fit_marks(
    query: np.ndarray, marked: np.ndarray, are_right: np.ndarray, sample: np.ndarray
) -> tuple[np.ndarray, float]:
    """Fit a logistic regression whose weights stay near the query, so that one mark is enough.

    Args:
        query: (dim,).
        marked, sample: the vectors (rows, dim) that were marked, and some of the whole library.

    Returns:
        The weights (dim,), and the bias.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    centre = sample.mean(0, np.float64)
    rows = np.concatenate([marked, sample]) - centre
    prior = QUERY_SPREAD * query / max((sample @ query).std(), 1e-6)
    scale = MARKS_SPREAD / max(np.linalg.norm(rows, axis=1).mean(), 1e-6)
    signs = np.append(np.where(are_right, 1, -1), np.full(len(sample), -1))
    share = SAMPLE_WEIGHT * are_right.sum() / len(sample)
    counts = np.append(np.ones(len(marked)), np.full(len(sample), share))
    # The last weight is the bias.
    inputs, start = np.column_stack([scale * rows, np.ones(len(rows))]), rows @ prior + FIRST_BIAS

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        margins = signs * (start + inputs @ change)
        gradient = change - (counts * signs * expit(-margins)) @ inputs
        return counts @ np.logaddexp(0, -margins) + change @ change / 2, gradient

    change = minimize(loss, np.zeros(inputs.shape[1]), jac=True, method="L-BFGS-B").x
    weights = prior + scale * change[:-1]
    return weights, float(FIRST_BIAS + change[-1] - centre @ weights)
