"""Which columns of a table hold the audio, the captions and the labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from unicodedata import normalize

from open_clap.errors import AudioError, InputError, flag
from training.data.sources.locations import split_suffix
from training.data.tables.rows import Row, cell_text, cell_texts
from training.settings.data import ReadingConfig

# In each list, the first that a table has is taken.
AUDIO = (
    *("audio", "audio_path", "audio_filepath", "path", "file_path", "filepath", "file", "wav"),
    *("file_name", "filename", "slice_file_name"),
)
YOUTUBE_ID = ("youtube_id", "ytid")
ID = ("id", "fname", *YOUTUBE_ID)
CAPTION = (r"captions?([ _]?\d+)?", "text")
LABEL = ("label", "labels")
# Beside captions these are just notes, as in WavCaps.
LABEL_WITHOUT_CAPTIONS = ("category", "class", "positive_labels", "tags", "tag")
SEVERAL_LABELS = ("labels", "positive_labels", "tags")
# Where in a video a clip was cut from: part of its file's name, not a place within that file.
YOUTUBE_START = ("start_time", "start_s", "start_seconds")
WAVCAPS_PLACEHOLDER = "wav_path"
SLOT = r"\{([^{}]+)\}"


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
    start: str | None
    end: str | None

    def names(self, row: Row) -> Names:
        if self.template:
            path = re.sub(SLOT, lambda m: cell_text(row.get(m[1].lower())).strip(), self.template)
            return Names([path], True)
        cell = row.get(self.audio or "")
        path = cell_text(cell.get("path") if isinstance(cell, dict) else cell)
        if path.strip() and path != WAVCAPS_PLACEHOLDER:
            return Names([path], bool(split_suffix(path)[1]))
        name = self.id_of(row)
        return Names(_youtube_names(name, row) if self.id in YOUTUBE_ID else [name], False)

    def id_of(self, row: Row) -> str:
        return cell_text(row.get(self.id or "")).strip()

    def captions_of(self, row: Row) -> list[str]:
        return [text for column in self.captions for text in cell_texts(row.get(column))]

    def labels_of(self, row: Row) -> list[str]:
        labels = []
        for column in self.labels:
            cell = row.get(column)
            separator = self.label_separator or ("," if column in SEVERAL_LABELS else None)
            several = separator and isinstance(cell, str)
            labels += cell_text(cell).split(separator) if several else cell_texts(cell)
        return labels

    def stretch(self, row: Row) -> tuple[float, float | None]:
        """Where the clip starts and ends within its file, in seconds."""
        if not self.start and not self.end:
            return 0.0, None
        start, end = (_seconds(cell_text(row.get(name or ""))) for name in (self.start, self.end))
        if end is not None and end <= (start or 0):
            raise AudioError(f"ends at {end:g} s, not after its start at {start or 0:g} s")
        return start or 0.0, end


def find_layout(columns: Sequence[str], config: ReadingConfig) -> TableLayout:
    """Find which columns hold what.

    Flags name columns; usual names do for the rest. The `InputError` names no table.
    """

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
        start=None,
        end=None,
    )
    lacking = []
    if not (layout.audio or layout.template or layout.id):
        lacking.append("a column named audio (or --audio-column, --id-column or --audio-template)")
    if not (layout.captions or layout.labels):
        lacking.append("a column named caption or label (or --caption-column or --label-column)")
    if lacking:
        raise InputError(f"needs {', and '.join(lacking)}; {_listed(columns)}")
    # UrbanSound8K's say where its slices were cut from.
    already_cut = layout.audio == "slice_file_name" or layout.id in YOUTUBE_ID
    start, end = (one(f"{s}_column", () if already_cut else [s]) for s in ("start", "end"))
    return replace(layout, start=start, end=end)


def require_column(name: str, columns: Sequence[str], wanted_by: str) -> None:
    if name not in columns:
        raise InputError(f"has no column {name!r} for {wanted_by}; {_listed(columns)}")
    if columns.count(name) > 1:
        raise InputError(f"has more than one column named {name}")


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


def _seconds(text: str) -> float | None:
    """Parse a time such as `90.5`, `90,5` or `1:30.5`."""
    if not (text := normalize("NFKC", text).strip()):
        return None
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise AudioError(f"has the time {text}, whose comma could be a point or mark thousands")
    if not re.fullmatch(r"(\d+:){0,2}(\d+[.,]?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
        raise AudioError(f"has the time {text!r}, which is not in seconds or h:mm:ss")
    parts = text.replace(",", ".").split(":")
    return sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
