"""Read the label tracks of Audacity and the selection tables of Raven as tables of events."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from open_clap.errors import AudioError, InputError
from training.data.source import cell_text
from training.data.tables.cells import PROBLEM, Row, Rows, seconds_in

UNNAMED = "sound"
"""The label of a stretch that was marked and given no text."""
NUMBER = r"-?\d+[.,]?\d*(?:[eE][-+]?\d+)?"
AUDACITY_LINE = rf"({NUMBER}) *\t *({NUMBER}) *(?:\t(.*))?"
RAVEN_BEGIN, RAVEN_END, RAVEN_OFFSET = "begin time (s)", "end time (s)", "file offset (s)"
RAVEN_FILES = ("begin file", "begin path")
RAVEN_LABELS = ("annotation", "species", "common name", "call type", "class")
# With those that give their unit in brackets, these are what Raven itself writes.
RAVEN_OWN = r"selection|view|channel|(begin|end) .*|.*\(.*\)"


def is_label_file(first_line: str) -> bool:
    """Whether a text file that begins so is Audacity's label track, or Raven's selection table."""
    return is_audacity(first_line) or RAVEN_BEGIN in first_line.lower().split("\t")


def is_audacity(first_line: str) -> bool:
    return bool(re.fullmatch(AUDACITY_LINE, first_line.rstrip("\r\n")))


def read_audacity(lines: Iterable[str], path: Path) -> Rows:
    """Read a label track, whose recording has the same name. An empty one has no events."""

    def rows() -> Iterator[tuple[int, Row]]:
        audio = {"id": path.stem}
        yield 0, audio
        for number, line in enumerate(lines, start=1):
            # A line that begins with a backslash has the frequencies of the one above.
            if not line.strip() or line.startswith("\\"):
                continue
            if not (cells := re.fullmatch(AUDACITY_LINE, line.rstrip("\r\n"))):
                raise InputError(f"{path}, line {number}: is not a start, an end and a label")
            onset, offset = (
                re.sub("^-.*", "0", one.replace(",", ".")) for one in cells.group(1, 2)
            )
            label = (cells[3] or "").strip() or UNNAMED
            yield number, audio | {"onset": onset, "offset": offset, "event_label": label}

    return Rows(["id", "onset", "offset", "event_label"], rows())


def is_raven(columns: Sequence[str]) -> bool:
    return RAVEN_BEGIN in columns and RAVEN_END in columns


def read_raven(table: Rows, path: Path) -> Rows:
    """Add the columns of an event table to a selection table. Its own columns win over them."""
    columns = table.columns
    users = [name for name in columns if not re.fullmatch(RAVEN_OWN, name)]
    usual = [name for name in RAVEN_LABELS if name in columns]
    label = next(iter(usual or users * (len(users) == 1)), None)
    file = next((name for name in RAVEN_FILES if name in columns), None)
    # Raven calls the table of `dawn.wav` `dawn.Table.1.selections.txt`.
    recording = re.sub(r"(?i)(\.(table|band|birdnet)\b.*|\.selections?)?\.\w+$", "", path.name)

    def rows() -> Iterator[tuple[int, Row]]:
        first_file = None
        for number, row in table.rows:
            name = re.split(r"[/\\]", cell_text(row.get(file)))[-1] if file else recording
            first_file = first_file or name
            if name != first_file and RAVEN_OFFSET not in columns:
                raise InputError(
                    f"{path} covers several files: add the measurement File Offset (s)"
                )
            added = {"id": name, "event_label": cell_text(row.get(label or "")).strip() or UNNAMED}
            try:
                yield number, {**added, **_raven_times(row), **row}
            except AudioError as error:
                yield number, {**added, **row, PROBLEM: str(error)}
        if first_file is None:
            yield 0, {"id": recording}

    added = ["id", "onset", "offset", *["event_label"] * (bool(label) or not users)]
    return Rows([*columns, *(name for name in added if name not in columns)], rows(), table.unit)


def _raven_times(row: Row) -> dict[str, str]:
    """In a table over several files the times run on, and the file offset places the start."""
    begin, end, offset = (seconds_in(row.get(n)) for n in (RAVEN_BEGIN, RAVEN_END, RAVEN_OFFSET))
    if begin is None or end is None:
        raise AudioError("has no begin or no end time")
    onset = begin if offset is None else offset
    return {"onset": f"{onset:.9f}", "offset": f"{max(onset + end - begin, 0):.9f}"}
