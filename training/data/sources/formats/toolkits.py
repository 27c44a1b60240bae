"""Read what lhotse, Kaldi, Label Studio, Audacity and Raven write, as tables."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from open_clap.errors import AudioError, InputError
from training.data.source import cell_text, cell_texts
from training.data.sources.formats.cells import CHANNEL, ORIGIN, PROBLEM, Row, Rows, seconds_in
from training.data.sources.formats.text import open_text, rows_of_records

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
        for number, cut in cuts.rows:
            try:
                audio, channels = _lhotse_audio(cut)
                rows = [{**row, "audio": audio} for row in _supervised(cut, channels)]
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


def _lhotse_audio(cut: Row) -> tuple[str | Command, list[str]]:
    """Return a cut's audio, and lhotse's numbers for the channels of that."""
    if not (recording := cut.get("recording")):
        raise AudioError(f"is a {cut.get('type', 'cut')} with no recording of its own")
    if recording.get("transforms"):
        raise AudioError("has transforms, which only lhotse applies: save the cuts' audio there")
    wanted, sources = {*cell_texts(cut.get("channel"))}, recording["sources"]
    if len(sources) > 1:
        sources = [one for one in sources if wanted.intersection(cell_texts(one["channels"]))]
    if len(sources) != 1:
        raise AudioError(f"has its channels in {len(sources)} files, and not in one")
    kind, source = sources[0].get("type", "file"), sources[0]["source"]
    if kind not in ("file", "url", "command") or not source.strip():
        raise AudioError(f"has audio of the type {kind!r}, and not a file's name")
    return Command(source) if kind == "command" else source, cell_texts(sources[0].get("channels"))


def _supervised(cut: Row, channels: list[str]) -> Iterator[dict[str, Any]]:
    start, duration = float(cut.get("start", 0)), float(cut["duration"])
    supervisions = cut.get("supervisions") or [{}]
    for one in supervisions:
        name, first, last, heard = cut.get("id"), 0.0, duration, cut.get("channel")
        if len(supervisions) > 1:
            # A supervision's times count from its cut's start, and may reach outside it.
            name, first, heard = one.get("id"), float(one["start"]), one.get("channel", heard)
            first, last = max(first, 0), min(first + float(one["duration"]), duration)
        fields = {**(cut.get("custom") or {}), **one, **(one.get("custom") or {})}
        own = {key: cell for key, cell in fields.items() if key.lower() not in OWN_TO_A_CUT}
        times = {"start": f"{start + first:.9f}", "end": f"{start + last:.9f}"}
        places = [str(place) for place, n in enumerate(channels) if n in cell_texts(heard)]
        channel = "+".join(places) if len(places) < len(channels) else ""
        yield {**own, "id": name, LHOTSE: cut.get("id"), CHANNEL: channel, **times}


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
        found[CHANNEL] = ""
        if segments is not None:
            if len(fields := rest.split()) not in (3, 4):
                return found | {PROBLEM: f"{name} needs a recording, a start and an end"}
            if not (rest := recordings.get(fields[0], "")):
                return found | {PROBLEM: f"{fields[0]} is not in {KALDI_AUDIO}"}
            found |= {"start": fields[1], "end": "" if re.match(r"-1\b", fields[2]) else fields[2]}
            found[CHANNEL] = "".join(fields[3:])
        if re.search(r"\.ark:\d+$", rest):
            return found | {PROBLEM: f"{rest} lies in a Kaldi archive: write it out as a file"}
        return found | {"audio": Command(rest[:-1]) if rest.endswith("|") else rest}

    utterances = recordings if segments is None else segments
    rows = enumerate((row(name, rest) for name, rest in utterances.items()), start=1)
    return Rows(["id", "audio", "start", "end", CHANNEL, *columns], rows, "utterance")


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


# ---- Label Studio's full JSON, as the rows that its CSV has.


def is_label_studio(columns: Sequence[str]) -> bool:
    return {"annotations", "data"} <= {*columns} and "audio" not in columns


def read_label_studio(tasks: Rows, path: Path) -> Rows:
    """Make a row of each annotation, with a column for each of its controls."""

    def records() -> Iterator[tuple[int, Any]]:
        for number, task in tasks.rows:
            try:
                kept = [one for one in task["annotations"] if not one.get("was_cancelled")]
                for annotation in kept or [{"result": []}]:
                    row = dict[str, Any]()
                    for result in annotation["result"]:
                        value = result["value"]
                        row.setdefault(result["from_name"], []).extend(value.get("text", [value]))
                    yield number, {**task["data"], **row}
            except (AttributeError, LookupError, TypeError) as error:
                yield number, {PROBLEM: f"is not a task of Label Studio ({error!r})"}

    return rows_of_records(records(), path, tasks.unit)


# ---- Read the label tracks of Audacity and the selection tables of Raven as tables of events.

UNNAMED = "sound"
"""The label of a stretch that was marked and given no text."""
NUMBER = r"-?\d+[.,]?\d*(?:[eE][-+]?\d+)?"
# An editor may have put spaces for its tabs.
AUDACITY_LINE = rf" *({NUMBER})[ \t]+({NUMBER})(?:[ \t](.*))?"
RAVEN_BEGIN, RAVEN_END, RAVEN_OFFSET = "begin time (s)", "end time (s)", "file offset (s)"
RAVEN_PATH, RAVEN_FILE = "begin path", "begin file"
RAVEN_LABELS = ("annotation", "species", "common name", "call type", "class")
# With those that give their unit in brackets, these are what Raven itself writes.
RAVEN_OWN = r"selection|view|channel|(begin|end) .*|.*\(.*\)"
NOTES = r"(note|comment|remark)s?"
MADE_FROM = "\0made from"
"""The key under which a row says which of the user's columns gave each that was added."""


def is_label_file(first_line: str) -> bool:
    """Whether a text file that begins so is Audacity's label track, or Raven's selection table."""
    return is_audacity(first_line) or RAVEN_BEGIN in first_line.lower().split("\t")


def is_audacity(first_line: str) -> bool:
    return bool(re.fullmatch(AUDACITY_LINE, first_line.rstrip("\r\n")))


def read_audacity(lines: Iterable[str], path: Path) -> Rows:
    """Read a label track, whose recording has the same name. An empty one has no events."""

    def rows() -> Iterator[tuple[int, Row]]:
        audio = {"id": path.stem, ORIGIN: str(path)}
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


def read_raven(table: Rows, path: Path, literal: bool) -> Rows:
    """Add the columns of an event table to a selection table. Its own columns win over them."""
    columns, selections = table.columns, list(table.rows)
    users = [name for name in columns if not re.fullmatch(RAVEN_OWN, name)]
    labels = [name for name in RAVEN_LABELS if name in columns]
    if literal:
        labels = labels[:1]
    else:
        # Raven adds a column for annotations, which stays blank if the user keeps another.
        filled = {n: sum(bool(_text(row, n)) for _, row in selections) for n in users}
        users = [n for n in users if filled[n] and not (labels and re.fullmatch(NOTES, n))]
        labels = sorted(filter(filled.__getitem__, labels), key=lambda name: -filled[name])
    labels = labels or users * (len(users) == 1)
    # Raven calls the table of `dawn.wav` `dawn.Table.1.selections.txt`.
    recording = re.sub(r"(?i)(\.(table|band|birdnet)\b.*|\.selections?)?\.\w+$", "", path.name)
    file = next((name for name in (RAVEN_FILE, RAVEN_PATH) if name in columns), None)
    places = {_text(row, RAVEN_PATH) or _text(row, RAVEN_FILE) for _, row in selections}
    if len(places) > 1 and RAVEN_OFFSET not in columns:
        raise InputError(f"{path} covers several files: add the measurement File Offset (s)")
    made_from = {"id": [file] if file else [], "event_label": labels}
    made_from |= {"onset": [RAVEN_BEGIN], "offset": [RAVEN_END]}

    def rows() -> Iterator[tuple[int, Row]]:
        for number, row in selections:
            added = {
                "id": re.split(r"[/\\]", cell_text(row.get(file)))[-1] if file else recording,
                "event_label": next(filter(None, (_text(row, name) for name in labels)), UNNAMED),
                ORIGIN: _text(row, RAVEN_PATH) or str(path),
                MADE_FROM: made_from,
            }
            try:
                yield number, {**added, **_raven_times(row), **row}
            except AudioError as error:
                yield number, {**added, **row, PROBLEM: str(error)}
        if not selections:
            yield 0, {"id": recording, ORIGIN: str(path)}

    added = ["id", "onset", "offset", *["event_label"] * (bool(labels) or not users)]
    return Rows([*columns, *(name for name in added if name not in columns)], rows(), table.unit)


def _text(row: Row, column: str) -> str:
    return cell_text(row.get(column)).strip()


def _raven_times(row: Row) -> dict[str, str]:
    """In a table over several files the times run on, and the file offset places the start."""
    begin, end, offset = (seconds_in(row.get(n)) for n in (RAVEN_BEGIN, RAVEN_END, RAVEN_OFFSET))
    if begin is None or end is None:
        raise AudioError("has no begin or no end time")
    onset = begin if offset is None else offset
    return {"onset": f"{onset:.9f}", "offset": f"{max(onset + end - begin, 0):.9f}"}
