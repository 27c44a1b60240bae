"""Give columns their meaning: the audio, its stretch, texts and events."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal, NamedTuple

from open_clap.errors import AudioError, InputError, flag
from open_clap.events import FRAMES_PER_SECOND
from open_clap.io.formats import parse_json
from training.data.source import Needs, cell_text, cell_texts, split_suffix, tidy_texts
from training.data.sources.formats.cells import (
    MISSING,
    Row,
    channel_in,
    flag_in,
    plain,
    seconds_in,
    unlisted,
)
from training.data.sources.metadata import (
    ALWAYS_KNOWN,
    LABEL,
    makes_texts,
    name_cells,
    name_label,
    with_metadata,
)
from training.settings.data import ReadingConfig

# In each list, the first that a table has is taken.
AUDIO = (
    *("audio", "audio_path", "audio_filepath", "path", "file_path", "filepath", "file", "wav"),
    *("file_name", "filename", "slice_file_name"),
)
YOUTUBE_ID = ("youtube_id", "ytid")
# Of AudioSet's strong labels: the video's id, and the clip's start in milliseconds.
SEGMENT_ID = "segment_id"
ID = ("id", "fname", *YOUTUBE_ID)
# For a table that has none of the names above.
OTHER_AUDIO = (
    r"(audio|sound|wav|recording)[ _]?(file[ _]?(name|path)?|path|url)",
    r"file[ _](name|path)",
)
OTHER_LABEL = (r"(event|class|label)[ _-]?(label|name)",)
OTHER_ID = (SEGMENT_ID, r"(audio|clip|file|recording|sound|video)[ _]?id")
CAPTION = (r"captions?([ _]?\d+)?", "text")
EVENT_LABEL = "event_label"
# Beside captions these are just notes, as in WavCaps.
LABEL_WITHOUT_CAPTIONS = ("category", "class", "positive_labels", "tags", "tag", EVENT_LABEL)
SEVERAL_LABELS = ("labels", "positive_labels", "tags")
# Where in a video a clip was cut from: part of its file's name, not a place within that file.
YOUTUBE_START = ("start_time", "start_s", "start_seconds")
EVENT_TIMES = (("onset", "offset"), ("start_time_seconds", "end_time_seconds"))
PHRASES = "phrases"
# The keys of a region's onset, offset and labels.
REGION = (
    ("start", "start_time", "onset", "begin"),
    ("end", "end_time", "offset", "stop"),
    ("labels", "label", "event_label", "choices"),
)
WAVCAPS_PLACEHOLDER = "wav_path"
TIMES = ("start", "end", "duration")
SLOT = r"\{([^{}]+)\}"

Events = list[tuple[float, float, str]]
Region = tuple[Any, Any, str]
"""The cells of an event's onset and offset, and its label."""
Meaning = tuple[
    float, float | None, list[str], list[str], Events | None, int | None, dict[str, Any] | None
]
"""A row's start, end, captions, labels, events, channel and other cells."""


class Names(NamedTuple):
    """What a row calls its audio."""

    options: list[str]
    are_paths: bool


@dataclass(frozen=True, kw_only=True)
class TableLayout:
    audio: str | None
    template: str | None
    id: str | None
    captions: Sequence[str]
    labels: Sequence[str]
    label_separator: str | None
    label_form: Literal["text", "flags", "vector", "regions"] = "text"
    """What a label's cell holds: names or ids; whether the column's class is heard; that for each
    class in turn; or JSON with labels and their times."""
    classes: Sequence[str] = ()
    """For flags, each column's name as the user spelt it."""
    presence: tuple[str, bool] | None = None
    """The column that says whether a row's label is heard, and the flag by which it says so."""
    start: str | None = None
    end: str | None = None
    duration: str | None = None
    """With a start, it gives the end."""
    units: Mapping[str, float] = field(default_factory=dict)
    """The seconds in a unit of each column of times that has another."""
    channel: str | None = None
    first_channel: int = 0
    event_times: Sequence[str] = ()
    """The columns that say when a row's labels begin and end to be heard."""
    has_phrases: bool = False
    """Whether each row lists its events, as phrases with their segments."""
    needs: Needs = field(default_factory=Needs)
    others: Sequence[str] = ()
    """The user's other columns, and any that the job asks for."""
    metadata: ReadingConfig | None = None
    """The settings, if they have a name pattern or caption templates."""

    def read(self, row: Row, label_names: Mapping[str, str]) -> Meaning | None:
        """Read all of a row but its audio. Return None for one that is of no use to this job."""
        captions, labels, events = self.captions_of(row), [], None
        if self.labels:
            if self.presence and not self._is_present(row, *self.presence):
                return None
            labels = self.labels_of(row)
            if not (labels or captions) and self.label_form in ("flags", "vector"):
                return None
            if label_names:
                labels = [name_label(label, label_names) for label in labels]
        named: dict[str, str] = {}
        if self.metadata:
            given = self.metadata, self.file_name(row), row, captions, labels, label_names
            # A job that needs no text can use a clip of any name.
            with suppress(*() if self.needs.texts else [AudioError]):
                captions, labels, named = with_metadata(*given)
        if not self.has_events:
            captions, labels = tidy_texts(captions, labels, self.needs.texts)
        elif found := tidy_with_events(
            captions, labels, lambda: self.events_of(row, labels), self.needs
        ):
            captions, labels, events = found
        else:
            return None
        start, end = self.stretch(row) if self.start or self.end else (0.0, None)
        cells = (
            {name: _unless_a_file(row.get(name)) for name in self.others} if self.others else None
        )
        channel = channel_in(row.get(self.channel), self.first_channel) if self.channel else None
        cells = {**(cells or {}), **named} if named else cells
        return start, end, captions, labels, events, channel, cells

    @property
    def has_events(self) -> bool:
        return bool(self.event_times) or self.has_phrases or self.label_form == "regions"

    @property
    def is_already_cut(self) -> bool:
        """Whether it is a published table whose times say where its files were cut from."""
        return self.audio == "slice_file_name" or self.id in YOUTUBE_ID

    def roles(self) -> dict[str, str]:
        """Say what each column that is used becomes."""
        forms = {"flags": "0/1 labels", "vector": "0/1 labels", "regions": "events"}
        columns: dict[str, Sequence[str | None]] = {
            "audio": [self.audio, *re.findall(SLOT, (self.template or "").lower())],
            "id": [self.id],
            "start": [self.start],
            "end": [self.end],
            "duration": [None if self.end else self.duration],
            "channel": [self.channel],
            "onset": self.event_times[:1],
            "offset": self.event_times[1:],
            "phrases": [PHRASES] * self.has_phrases,
            "captions": self.captions,
            forms.get(self.label_form, "labels"): self.labels,
            "presence": [self.presence and self.presence[0]],
        }
        roles: dict[str, str] = {}
        for role, names in columns.items():
            roles |= {name: role for name in names if name and name not in roles}
        return roles

    def names(self, row: Row) -> Names:
        if self.template:
            path = re.sub(SLOT, lambda m: cell_text(row.get(m[1].lower())).strip(), self.template)
            return Names([path], True)
        cell = row.get(self.audio or "")
        path = cell_text(cell.get("path") if isinstance(cell, dict) else cell)
        if path.strip() and path != WAVCAPS_PLACEHOLDER:
            return Names([path], bool(split_suffix(_without_query(path))[1]))
        name = self.id_of(row)
        if self.id == SEGMENT_ID and (parts := re.fullmatch(r"(.+)_(\d+)", name)):
            start = {YOUTUBE_START[0]: str(int(parts[2]) / 1000)}
            return Names([name, f"Y{name}", *_youtube_names(parts[1], start)], False)
        return Names(_youtube_names(name, row) if self.id in YOUTUBE_ID else [name], False)

    def file_name(self, row: Row) -> str:
        return _without_query(self.names(row).options[0])

    def with_name_cells(self, row: Row) -> Row:
        """Add the columns that `--name-pattern` gives, for selecting rows."""
        pattern = self.metadata and self.metadata.name_pattern
        return {**name_cells(pattern, self.file_name(row)), **row} if pattern else row

    def id_of(self, row: Row) -> str:
        return cell_text(row.get(self.id or "")).strip()

    def captions_of(self, row: Row) -> list[str]:
        captions: list[str] = []
        for column in self.captions:
            cell = row.get(column)
            if isinstance(cell, str) and "[" not in cell:
                captions.append(cell)
            else:
                captions += cell_texts(unlisted(cell))
        return captions

    def labels_of(self, row: Row) -> list[str]:
        if self.label_form == "flags":
            heard = (_flag(row.get(column), column) for column in self.labels)
            return [*compress(self.classes, heard)]
        if self.label_form == "vector":
            cells = vector_in(row.get(column := self.labels[0]))
            return [str(place) for place, cell in enumerate(cells) if _flag(cell, column)]
        if self.label_form == "regions":
            return [label for column in self.labels for *_, label in regions_in(row.get(column))]
        labels: list[str] = []
        for column in self.labels:
            cell = unlisted(row.get(column), numbers=True)
            separator = self.label_separator or ("," if column in SEVERAL_LABELS else None)
            several = separator and isinstance(cell, str)
            labels += cell.split(separator) if several else cell_texts(cell)
        return labels

    def events_of(self, row: Row, labels: Sequence[str]) -> list[Region] | None:
        """Return a row's events as cells of onset, offset and label; None if it gives no times."""
        if self.has_phrases:
            return _phrases(row.get(PHRASES))
        if self.label_form == "regions":
            regions = [one for column in self.labels for one in regions_in(row.get(column))]
            is_blank = not any(row.get(column) not in (None, "") for column in self.labels)
            if is_blank or any(onset is None for onset, *_ in regions):
                return None
            return [(*one[:2], label) for one, label in zip(regions, labels, strict=True)]
        onset, offset = (cell_text(row.get(column)).strip() for column in self.event_times)
        if self.units and onset and offset:
            onset, offset = (f"{self.seconds(row, column):.9f}" for column in self.event_times)
        labels = [label for label in labels if label.strip()]
        if not labels and (onset or offset):
            raise AudioError("has times, and no label")
        return (
            [(onset, offset, label) for label in labels] if onset or offset or not labels else None
        )

    def stretch(self, row: Row) -> tuple[float, float | None]:
        """Where the clip starts and ends within its file, in seconds."""
        if self.units:
            start, end = self.seconds(row, self.start), self.seconds(row, self.end)
        else:
            start = seconds_in(row.get(self.start)) if self.start else None
            end = seconds_in(row.get(self.end)) if self.end else None
        # A row with no start at all is a whole file, whose duration may be rounded.
        if end is None and self.duration and self.start in row:
            # To NeMo, a duration of 0 is the rest of the file.
            duration = self.seconds(row, self.duration)
            end = round((start or 0) + duration, 9) if duration else None
        if end is not None and end <= (start or 0):
            raise AudioError(f"ends at {end:g} s, not after its start at {start or 0:g} s")
        return start or 0.0, end

    def seconds(self, row: Row, column: str | None) -> float | None:
        if not column:
            return None
        time = seconds_in(row.get(column))
        return round(time * self.units[column], 9) if time and column in self.units else time

    def _is_present(self, row: Row, column: str, wanted: bool) -> bool:
        """A blank says nothing against a row. A word such as `uncertain` does."""
        text = cell_text(row.get(column)).strip()
        return not text or flag_in(text) == wanted


def find_layout(
    columns: Sequence[str], config: ReadingConfig, needs: Needs | None = None
) -> TableLayout:
    """Find which columns hold what.

    Flags name columns; usual names do for the rest. The `InputError` names no table.
    """
    needs, layout = needs or Needs(), None
    if needs.events and EVENT_LABEL in columns and not config.label_column:
        layout = _find(columns, replace(config, label_column=(EVENT_LABEL,)), needs)
    if not (layout and layout.has_events):
        layout = _find(columns, config, needs)
    asked = [name.strip().lower() for name in needs.columns]
    if needs.texts:
        for name in {*config.template_columns} - {*ALWAYS_KNOWN, *config.name_columns}:
            require_column(name, columns, "--caption-template")
    for name in (one for one in asked if one not in config.name_columns):
        require_column(name, columns, "a loss term or --group-by")
    own = {*layout.captions, *{"label"} & {*layout.labels}, *{"audio"} & {layout.audio}}
    own |= {"start", "end"} & {layout.start, layout.end}
    others = [name for name in columns if name in asked or (name not in own and name[:1] > "\0")]
    metadata = config if config.uses_metadata else None
    return replace(layout, needs=needs, others=others, metadata=metadata)


def tidy_with_events(
    captions: Sequence[str],
    labels: Sequence[str],
    read_events: Callable[[], Iterable[Sequence[Any]] | None],
    needs: Needs,
) -> tuple[list[str], list[str], Events | None] | None:
    """Tidy the captions, labels and events of a row that may have times.

    Returns:
        None for a row that says that nothing is heard, if the job needs texts and no events.
    """
    has_text = bool("".join([*captions, *labels]).strip())
    is_timed = needs.events or (needs.times and any(map(str.strip, labels)))
    if (has_text and not is_timed) or (given := read_events()) is None:
        return *tidy_texts(captions, labels, needs.texts), None
    cells = [(onset, offset, tidy_texts([], [label])[1][0]) for onset, offset, label in given]
    names = [name for *_, name in cells]
    if has_text and not needs.events and {*names} != {*tidy_texts([], labels)[1]}:
        return *tidy_texts(captions, labels), None
    if needs.events or (needs.times and names):
        return tidy_texts(captions, [], needed=False)[0], names, [_event(*one) for one in cells]
    return ([], [*dict.fromkeys(names)], None) if names or not needs.texts else None


def _event(onset: Any, offset: Any, label: str) -> tuple[float, float, str]:
    """Check an event's cells. A point lasts one frame."""
    first, last = seconds_in(onset), seconds_in(offset)
    if first is None or last is None:
        raise AudioError("has an event with no onset or no offset")
    if last < first:
        raise AudioError(f"has an event that ends at {last:g} s, before its onset at {first:g} s")
    return first, last + (last == first) / FRAMES_PER_SECOND, label


def _without_query(path: str) -> str:
    return path.partition("?")[0] if "://" in path else path


def _unless_a_file(cell: Any) -> Any:
    """Leave out what is audio itself, or another file."""
    if cell is None or isinstance(cell, str | int | float):
        return cell
    is_file = isinstance(cell, dict) and not cell.keys().isdisjoint(["bytes", "array"])
    return None if is_file or isinstance(cell, bytes) or hasattr(cell, "shape") else cell


def _find(columns: Sequence[str], config: ReadingConfig, needs: Needs) -> TableLayout:
    def pick(setting: str, usual: Sequence[str]) -> list[str]:
        given = getattr(config, setting)
        if given is None or given == ():
            matches = ([name for name in columns if re.fullmatch(one, name)] for one in usual)
            found = next(filter(None, matches), [])
        else:
            found = [n.strip().lower() for n in ([given] if isinstance(given, str) else given) if n]
        if setting in ("caption_column", "label_column"):
            found = [name for name in found if name in columns or name not in config.name_columns]
        for name in found:
            require_column(name, columns, flag(setting))
        return found

    def one(setting: str, usual: Sequence[str]) -> str | None:
        return next(iter(pick(setting, usual)), None)

    for name in re.findall(SLOT, config.audio_template or ""):
        require_column(name.lower(), columns, "--audio-template")
    captions = pick("caption_column", CAPTION)
    layout = TableLayout(
        audio=one("audio_column", () if config.id_column and config.audio_root else AUDIO),
        template=config.audio_template,
        id=one("id_column", ID),
        captions=captions,
        labels=pick("label_column", LABEL if captions else (*LABEL, *LABEL_WITHOUT_CAPTIONS)),
        label_separator=config.label_separator,
        channel=one("channel_column", ()),
    )
    if not (layout.audio or layout.template or layout.id):
        layout = replace(layout, id=one("id_column", OTHER_ID))
    if needs.audio and not (layout.audio or layout.template or layout.id):
        layout = replace(layout, audio=one("audio_column", OTHER_AUDIO))
    has_phrases = PHRASES in columns
    if needs.texts and not (captions or layout.labels or has_phrases):
        layout = replace(layout, labels=pick("label_column", OTHER_LABEL)[:1])
    lacking = []
    if needs.audio and not (layout.audio or layout.template or layout.id):
        lacking.append("a column named audio (or --audio-column, --id-column or --audio-template)")
    if needs.texts and not (layout.captions or layout.labels or has_phrases or makes_texts(config)):
        lacking.append("a column named caption or label (or --caption-column or --label-column)")
    if lacking:
        raise InputError(f"needs {', and '.join(lacking)}; {_listed(columns)}")
    # Named as a stretch's, those columns cut the clips.
    cutting = (config.start_column or "").strip().lower()
    times = next((pair for pair in EVENT_TIMES if {*pair} <= {*columns} and pair[0] != cutting), ())
    layout = replace(layout, event_times=times if layout.labels else (), has_phrases=has_phrases)
    if layout.is_already_cut:
        start, end, duration = (one(f"{time}_column", ()) for time in TIMES)
        return replace(layout, start=start, end=end, duration=duration)
    # NeMo's offset is a start; beside an onset, it is an end.
    is_nemo = "onset" not in columns and ("duration" in columns or layout.audio == "audio_filepath")
    start = one("start_column", ["start", "offset"] if is_nemo else ["start"])
    takes_end = start and config.end_column != ""
    return replace(
        layout,
        start=start,
        end=one("end_column", ["end"]),
        duration=one("duration_column", ["duration"] if takes_end else ()),
    )


def require_column(name: str, columns: Sequence[str], wanted_by: str) -> None:
    if name not in columns:
        raise InputError(f"has no column {name!r} for {wanted_by}; {_listed(columns)}")
    if columns.count(name) > 1:
        raise InputError(f"has more than one column named {name}")


def _flag(cell: Any, column: str) -> bool:
    text = cell_text(cell)
    if (found := flag_in(text)) is None and plain(text) not in (*MISSING, "nan"):
        raise AudioError(f"has {text[:50]!r} under {column}, which is not 0 or 1")
    return bool(found)


def vector_in(cell: Any) -> list[str]:
    """Split a cell such as `[0. 1. 0.]` or `0,1,0` into its parts."""
    parts = (
        re.split(r"[\s,;|]+", cell.strip(" []()")) if isinstance(cell, str) else cell_texts(cell)
    )
    return [part.removesuffix(".") for part in parts if part]


def regions_in(cell: Any) -> list[Region]:
    """Read a cell such as Label Studio's. A choice for the whole clip has no times."""

    def regions(one: Mapping[str, Any]) -> Iterable[Region]:
        onset, offset, labels = (next((one[k] for k in keys if k in one), None) for keys in REGION)
        # Beside a label with no times, any other key might have been one.
        if labels is None or (len(one) > 1 and None in (onset, offset)):
            raise ValueError(one)
        return ((onset, offset, label) for label in cell_texts(labels) if label.strip())

    try:
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
            # pandas writes Python's spelling of a list.
            cell = parse_json(cell) if re.match(r'[\s\[{]*["\]]', cell) else ast.literal_eval(cell)
        listed = cell if isinstance(cell, list) else [cell] if cell else []
        return [
            region
            for one in listed
            for region in regions({"label": one} if isinstance(one, str) else one)
        ]
    except (AttributeError, MemoryError, SyntaxError, TypeError, ValueError) as error:
        example = '[{"start": 0.5, "end": 2.0, "labels": ["rain"]}]'
        raise AudioError(f"has labels that are not like {example}") from error


def _phrases(cell: Any) -> list[Region] | None:
    if cell is None or cell == "":
        return None
    try:
        phrases = parse_json(cell) if isinstance(cell, str) else cell
        return [
            (onset, offset, cell_text(one["phrase"]))
            for one in phrases
            for onset, offset in one["segments"]
        ]
    except (KeyError, TypeError, ValueError) as error:
        example = '[{"phrase": "rain", "segments": [[0.5, 2.0]]}]'
        raise AudioError(f"has phrases that are not like {example}") from error


def _listed(columns: Sequence[str]) -> str:
    own = (repr(name) for name in columns if not name.startswith("\0"))
    return f"its columns are {', '.join(own)[:400]}"


def _youtube_names(video: str, row: Row) -> list[str]:
    """The names that the usual download scripts give, the most exact first."""
    starts = [cell_text(row[name]).strip() for name in YOUTUBE_START if name in row]
    endings = [""]
    if starts and re.fullmatch(r"\d+(\.\d*)?", starts[0]):
        start = float(starts[0])
        spans = [f"_{start:g}", f"_{start:g}_{start + 10:g}", f"_{start:.3f}_{start + 10:.3f}"]
        spans.append(f"_{start:06.0f}")
        endings = [*spans, f"_{1000 * start:.0f}_{1000 * start + 10000:.0f}", ""]
    return [f"{y}{video}{ending}" for ending in endings for y in ("", "Y")] if video else [""]
