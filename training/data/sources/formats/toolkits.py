"""Read the manifests of lhotse and Kaldi, and the labels of Audacity and Raven, as tables."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from open_clap.errors import AudioError, InputError
from training.data.source import cell_text
from training.data.sources.formats.cells import PROBLEM, Row, Rows, seconds_in
from training.data.sources.formats.text import open_text, rows_of_records

log = logging.getLogger(__name__)

# ---- The manifests of speech toolkits, lhotse's cuts and Kaldi's folders, as rows of a table.

KALDI_AUDIO = "wav.scp"
# Besides these, each `utt2NAME` file gives the column NAME.
KALDI_TEXT, KALDI_SEGMENTS = "text", "segments"
LHOTSE = "cut_id"
"""A column that the rows from lhotse have."""
OWN_TO_A_CUT = ("id", "audio", "start", "end", "duration", "recording_id", "custom", "alignment")


class Command(NamedTuple):
    """A shell command whose output is a recording."""

    text: str


def is_lhotse(columns: Sequence[str]) -> bool:
    return "supervisions" in columns or {"tracks", "type"} <= {*columns}


def read_lhotse(cuts: Rows, path: Path) -> Rows:
    """Make a row of each cut or, if it has several supervisions, of each of those."""

    def records() -> Iterator[tuple[int, Any]]:
        has_warned = False
        for number, cut in cuts.rows:
            try:
                audio, has_more_channels = _lhotse_audio(cut)
                if has_more_channels and not has_warned:
                    has_warned = True
                    log.warning("%s picks channels of its files, but all of them are mixed", path)
                rows = [{**row, "audio": audio} for row in _supervised(cut)]
            except AudioError as error:
                rows = [{"audio": "", "text": "", LHOTSE: "", PROBLEM: str(error)}]
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                rows = [
                    {
                        "audio": "",
                        "text": "",
                        LHOTSE: "",
                        PROBLEM: f"is not a lhotse cut ({error!r})",
                    }
                ]
            yield from ((number, row) for row in rows)

    return rows_of_records(records(), path, cuts.unit)


def _lhotse_audio(cut: Row) -> tuple[str | Command, bool]:
    """Return a cut's audio, and whether that has channels which the cut leaves out."""
    if not (recording := cut.get("recording")):
        raise AudioError(f"is a {cut.get('type', 'cut')} with no recording of its own")
    if recording.get("transforms"):
        raise AudioError("has transforms, which only lhotse applies: save the cuts' audio there")
    channel = cut.get("channel", [])
    wanted, sources = {*(channel if isinstance(channel, list) else [channel])}, recording["sources"]
    if len(sources) > 1:
        sources = [one for one in sources if wanted.intersection(one["channels"])]
    if len(sources) != 1:
        raise AudioError(f"has its channels in {len(sources)} files, and not in one")
    kind, source = sources[0].get("type", "file"), sources[0]["source"]
    if kind not in ("file", "url", "command") or not source.strip():
        raise AudioError(f"has audio of the type {kind!r}, and not a file's name")
    has_more = bool(wanted) and not wanted.issuperset(sources[0].get("channels", ()))
    return Command(source) if kind == "command" else source, has_more


def _supervised(cut: Row) -> Iterator[dict[str, Any]]:
    start, duration = float(cut.get("start", 0)), float(cut["duration"])
    supervisions = cut.get("supervisions") or [{}]
    for one in supervisions:
        name, first, last = cut.get("id"), 0.0, duration
        if len(supervisions) > 1:
            # A supervision's times count from its cut's start, and may reach outside it.
            name, first = one.get("id"), float(one["start"])
            first, last = max(first, 0), min(first + float(one["duration"]), duration)
        fields = {**(cut.get("custom") or {}), **one, **(one.get("custom") or {})}
        own = {key: cell for key, cell in fields.items() if key.lower() not in OWN_TO_A_CUT}
        times = {"start": f"{start + first:.9f}", "end": f"{start + last:.9f}"}
        yield {**own, "id": name, LHOTSE: cut.get("id"), **times}


def kaldi_files(audio_list: Path) -> list[Path]:
    folder = audio_list.parent
    others = [folder / KALDI_SEGMENTS, folder / KALDI_TEXT, *sorted(folder.glob("utt2*"))]
    return [audio_list, *(path for path in others if path.is_file())]


def read_kaldi(audio_list: Path) -> Rows:
    """Make a row of each line of `segments` or, if there is none, of `wav.scp`."""
    lists = {path.name.removeprefix("utt2"): _keyed(path) for path in kaldi_files(audio_list)}
    recordings, segments = lists.pop(KALDI_AUDIO), lists.pop(KALDI_SEGMENTS, None)
    columns = {name.lower(): cells for name, cells in lists.items() if name not in OWN_TO_A_CUT}

    def row(name: str, rest: str) -> Row:
        found: dict[str, Any] = {"id": name} | {key: one.get(name) for key, one in columns.items()}
        if segments is not None:
            if len(fields := rest.split()) not in (3, 4):
                return found | {PROBLEM: f"{name} needs a recording, a start and an end"}
            if not (rest := recordings.get(fields[0], "")):
                return found | {PROBLEM: f"{fields[0]} is not in {KALDI_AUDIO}"}
            found |= {"start": fields[1], "end": "" if re.match(r"-1\b", fields[2]) else fields[2]}
        if re.search(r"\.ark:\d+$", rest):
            return found | {PROBLEM: f"{rest} lies in a Kaldi archive: write it out as a file"}
        return found | {"audio": Command(rest[:-1]) if rest.endswith("|") else rest}

    utterances = recordings if segments is None else segments
    rows = enumerate((row(name, rest) for name, rest in utterances.items()), start=1)
    return Rows(["id", "audio", "start", "end", *columns], rows, "utterance")


def _keyed(path: Path) -> dict[str, str]:
    """Read the rest of each line, by its first word."""
    found: dict[str, str] = {}
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if parts := line.split(maxsplit=1):
                rest = "".join(parts[1:]).strip()
                if found.setdefault(parts[0], rest) != rest:
                    raise InputError(f"{path}, line {number}: gives {parts[0]} a second time")
    return found


# ---- Read the label tracks of Audacity and the selection tables of Raven as tables of events.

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
