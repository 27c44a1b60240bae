"""Give columns their meaning: the audio, its stretch, texts and events, and which rows are used."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from open_clap.errors import AudioError, InputError, flag
from open_clap.events import FRAMES_PER_SECOND
from open_clap.io.formats import parse_json
from training.data.source import Needs, cell_text, cell_texts, split_suffix, tidy_texts
from training.data.sources.formats.cells import Row, number_in, seconds_in, unlisted
from training.settings.data import ReadingConfig

# ---- The conditions that select a table's rows, such as `fold=1,2` and `clap_score>0.2`.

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
            values = frozenset(map(_plain, parts[3].split(",")))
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
        return [*map(_plain, cell_texts(unlisted(row.get(self.column))) or [""])]


def _plain(value: str) -> str:
    """Spell a cell in the one way that conditions compare.

    pandas writes the fold 1 as `1.0` once its column has a gap, and Excel `True` as `TRUE`.
    """
    return re.sub(r"^(-?\d+)\.0+$", r"\1", value.strip().casefold())


# ---- Give columns their meaning: the audio, its stretch, the captions, the labels and the events.

# In each list, the first that a table has is taken.
AUDIO = (
    *("audio", "audio_path", "audio_filepath", "path", "file_path", "filepath", "file", "wav"),
    *("file_name", "filename", "slice_file_name"),
)
YOUTUBE_ID = ("youtube_id", "ytid")
# Of AudioSet's strong labels: the video's id, and the clip's start in milliseconds.
SEGMENT_ID = "segment_id"
ID = ("id", "fname", *YOUTUBE_ID)
CAPTION = (r"captions?([ _]?\d+)?", "text")
LABEL = ("label", "labels")
EVENT_LABEL = "event_label"
# Beside captions these are just notes, as in WavCaps.
LABEL_WITHOUT_CAPTIONS = ("category", "class", "positive_labels", "tags", "tag", EVENT_LABEL)
SEVERAL_LABELS = ("labels", "positive_labels", "tags")
# Where in a video a clip was cut from: part of its file's name, not a place within that file.
YOUTUBE_START = ("start_time", "start_s", "start_seconds")
# Tables differ on whether such a column is a place within the file, so the user must say.
UNCLEAR_START = r"(start|begin)[ _]?(time|s|secs?|seconds)|begin|onset|offset"
EVENT_TIMES = (("onset", "offset"), ("start_time_seconds", "end_time_seconds"))
PHRASES = "phrases"
WAVCAPS_PLACEHOLDER = "wav_path"
TIMES = ("start", "end", "duration")
SLOT = r"\{([^{}]+)\}"

Events = list[tuple[float, float, str]]
Meaning = tuple[float, float | None, list[str], list[str], Events | None, dict[str, Any] | None]
"""A row's start, end, captions, labels, events and other cells."""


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
    start: str | None = None
    end: str | None = None
    duration: str | None = None
    """With a start, it gives the end."""
    ignored_start: str | None = None
    """A column that looks like a start, but is not taken for one."""
    event_times: Sequence[str] = ()
    """The columns that say when a row's labels begin and end to be heard."""
    has_phrases: bool = False
    """Whether each row lists its events, as phrases with their segments."""
    needs: Needs = field(default_factory=Needs)
    others: Sequence[str] = ()
    """The user's other columns, and any that the job asks for."""

    def read(self, row: Row, label_names: Mapping[str, str]) -> Meaning | None:
        """Read all of a row but its audio. Return None for one that is of no use to this job."""
        labels, events = self.labels_of(row) if self.labels else [], None
        if label_names:
            labels = [name_label(label, label_names) for label in labels]
        captions = self.captions_of(row)
        if not (self.event_times or self.has_phrases):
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
        return start, end, captions, labels, events, cells

    def names(self, row: Row) -> Names:
        if self.template:
            path = re.sub(SLOT, lambda m: cell_text(row.get(m[1].lower())).strip(), self.template)
            return Names([path], True)
        cell = row.get(self.audio or "")
        path = cell_text(cell.get("path") if isinstance(cell, dict) else cell)
        if path.strip() and path != WAVCAPS_PLACEHOLDER:
            file = path.partition("?")[0] if "://" in path else path
            return Names([path], bool(split_suffix(file)[1]))
        name = self.id_of(row)
        if self.id == SEGMENT_ID and (parts := re.fullmatch(r"(.+)_(\d+)", name)):
            start = {YOUTUBE_START[0]: str(int(parts[2]) / 1000)}
            return Names([name, f"Y{name}", *_youtube_names(parts[1], start)], False)
        return Names(_youtube_names(name, row) if self.id in YOUTUBE_ID else [name], False)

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
        labels: list[str] = []
        for column in self.labels:
            cell = unlisted(row.get(column), numbers=True)
            separator = self.label_separator or ("," if column in SEVERAL_LABELS else None)
            several = separator and isinstance(cell, str)
            labels += cell.split(separator) if several else cell_texts(cell)
        return labels

    def events_of(self, row: Row, labels: Sequence[str]) -> list[tuple[Any, Any, str]] | None:
        """Return a row's events as cells of onset, offset and label; None if it gives no times."""
        if self.has_phrases:
            return _phrases(row.get(PHRASES))
        onset, offset = (cell_text(row.get(column)).strip() for column in self.event_times)
        labels = [label for label in labels if label.strip()]
        if not labels and (onset or offset):
            raise AudioError("has times, and no label")
        return (
            [(onset, offset, label) for label in labels] if onset or offset or not labels else None
        )

    def stretch(self, row: Row) -> tuple[float, float | None]:
        """Where the clip starts and ends within its file, in seconds."""
        start = seconds_in(row.get(self.start)) if self.start else None
        end = seconds_in(row.get(self.end)) if self.end else None
        # A row with no start at all is a whole file, whose duration may be rounded.
        if end is None and self.duration and self.start in row:
            # To NeMo, a duration of 0 is the rest of the file.
            duration = seconds_in(row.get(self.duration))
            end = round((start or 0) + duration, 9) if duration else None
        if end is not None and end <= (start or 0):
            raise AudioError(f"ends at {end:g} s, not after its start at {start or 0:g} s")
        return start or 0.0, end


def find_layout(
    columns: Sequence[str], config: ReadingConfig, needs: Needs | None = None
) -> TableLayout:
    """Find which columns hold what.

    Flags name columns; usual names do for the rest. The `InputError` names no table.
    """
    needs, layout = needs or Needs(), None
    if needs.events and EVENT_LABEL in columns and not config.label_column:
        layout = _find(columns, replace(config, label_column=(EVENT_LABEL,)), needs)
    if not (layout and (layout.event_times or layout.has_phrases)):
        layout = _find(columns, config, needs)
    asked = [name.strip().lower() for name in needs.columns]
    for name in asked:
        require_column(name, columns, "a loss term or --group-by")
    own = {*layout.captions, *{"label"} & {*layout.labels}, *{"audio"} & {layout.audio}}
    own |= {"start", "end"} & {layout.start, layout.end}
    others = [name for name in columns if name in asked or (name not in own and name[:1] > "\0")]
    return replace(layout, needs=needs, others=others)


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
    if (has_text and not needs.events) or (given := read_events()) is None:
        return *tidy_texts(captions, labels, needs.texts), None
    cells = [(onset, offset, tidy_texts([], [label])[1][0]) for onset, offset, label in given]
    names = [name for *_, name in cells]
    if needs.events:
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


def _unless_a_file(cell: Any) -> Any:
    """Leave out what is audio itself, or another file."""
    if cell is None or isinstance(cell, str | int | float):
        return cell
    is_file = isinstance(cell, dict) and not cell.keys().isdisjoint(["bytes", "array"])
    return None if is_file or isinstance(cell, bytes) or hasattr(cell, "shape") else cell


def name_label(label: str, names: Mapping[str, str]) -> str:
    """Look a label up in `--label-names`, if there are any."""
    if not names or not (label := label.strip()):
        return label
    if label not in names:
        raise AudioError(f"has the label {label}, which has no name")
    return names[label]


def _find(columns: Sequence[str], config: ReadingConfig, needs: Needs) -> TableLayout:
    def pick(setting: str, usual: Sequence[str]) -> list[str]:
        given = getattr(config, setting)
        if given is None or given == ():
            matches = ([name for name in columns if re.fullmatch(one, name)] for one in usual)
            found = next(filter(None, matches), [])
        else:
            found = [n.strip().lower() for n in ([given] if isinstance(given, str) else given) if n]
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
    )
    if not (layout.audio or layout.template or layout.id):
        layout = replace(layout, id=one("id_column", [SEGMENT_ID]))
    has_phrases = PHRASES in columns
    lacking = []
    if needs.audio and not (layout.audio or layout.template or layout.id):
        lacking.append("a column named audio (or --audio-column, --id-column or --audio-template)")
    if needs.texts and not (layout.captions or layout.labels or has_phrases):
        lacking.append("a column named caption or label (or --caption-column or --label-column)")
    if lacking:
        raise InputError(f"needs {', and '.join(lacking)}; {_listed(columns)}")
    # Named as a stretch's, those columns cut the clips.
    cutting = (config.start_column or "").strip().lower()
    times = next((pair for pair in EVENT_TIMES if {*pair} <= {*columns} and pair[0] != cutting), ())
    layout = replace(layout, event_times=times if layout.labels else (), has_phrases=has_phrases)
    # UrbanSound8K's say where its slices were cut from.
    already_cut = layout.audio == "slice_file_name" or layout.id in YOUTUBE_ID
    if already_cut:
        start, end, duration = (one(f"{time}_column", ()) for time in TIMES)
        return replace(layout, start=start, end=end, duration=duration)
    # NeMo's offset is a start; beside an onset, it is an end.
    is_nemo = "onset" not in columns and ("duration" in columns or layout.audio == "audio_filepath")
    start = one("start_column", ["start", "offset"] if is_nemo else ["start"])
    takes_end = start and config.end_column != ""
    unclear = [name for name in columns if re.fullmatch(UNCLEAR_START, name)]
    return replace(
        layout,
        start=start,
        end=one("end_column", ["end"]),
        duration=one("duration_column", ["duration"] if takes_end else ()),
        ignored_start=unclear[0] if unclear and not start and config.start_column is None else None,
    )


def require_column(name: str, columns: Sequence[str], wanted_by: str) -> None:
    if name not in columns:
        raise InputError(f"has no column {name!r} for {wanted_by}; {_listed(columns)}")
    if columns.count(name) > 1:
        raise InputError(f"has more than one column named {name}")


def _phrases(cell: Any) -> list[tuple[Any, Any, str]] | None:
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
    return f"its columns are {', '.join(map(repr, columns))[:400]}"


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
