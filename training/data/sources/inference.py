"""Complete a table's layout from its first rows, and from the headers of their files.

A column's name says only so much: `start_time` may be a place in the row's file, or in the video
that the file was cut from. `--literal-reading` leaves all of this out.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from open_clap.audio.excerpt import Excerpt
from open_clap.audio.frames import Header, read_header
from open_clap.errors import AudioError, InputError
from training.data.source import cell_text, cell_texts
from training.data.sources.columns import TableLayout, regions_in, vector_in
from training.data.sources.evidence import (
    AUDIOSET_ID,
    DATE,
    JSON,
    is_no_place,
    is_of_events,
    mostly,
    precede,
    time_in,
    words_in,
)
from training.data.sources.formats.cells import (
    CHANNEL,
    MISSING,
    PROBLEM,
    SCORE,
    SIDES,
    Row,
    flag_in,
    plain,
)
from training.data.table import ClipRow, excerpt_of
from training.settings.data import ReadingConfig

ROWS_SAMPLED, FILES_MEASURED = 1000, 100
# What a time may be off by, as tables round them and encoders pad.
SLACK_SECONDS = 0.1
# Up to here, a column named `end` is believed without a look at any file.
SURELY_SECONDS = 100
UNREADABLE = Header(0, 0, None, False)

TIME_COLUMN = re.compile(
    r"(?:(?:seg|segment|clip|event|window|time|t) ?)?"
    r"(?:(?P<start>start|begin|from|t ?min)|(?P<end>end|stop|finish|to|t ?max)"
    r"|(?P<onset>onset)|(?P<offset>offset)|(?P<duration>dur(?:ation)?))"
    r" ?(?:time ?(?:stamp|code)?)?(?: in)? ?"
    r"(?:s|sec(?:ond)?s?|h* ?m+ ss|(?P<ms>ms|msecs?|millis(?:econds)?)|(?P<min>min(?:ute)?s?))?"
)
BOUNDS = [("start", "end"), ("start", "stop"), ("begin", "end"), ("onset", "offset"), ("t0", "t1")]
SOME = (str, int, float, list, dict)
# By its name, the flag with which a column says that a row's label is heard.
PRESENCE = {
    r"(is )?(present|presence|detected|heard|audible|positive)": True,
    r"(is )?(absent|absence|not present|negative)": False,
}
CHANNEL_COLUMN = r"(audio )?(channel|chan|ch)( (no|number|index|idx|id))?"


def header_of(excerpt: Excerpt) -> Header:
    with suppress(AudioError):
        # A pipe has no size, and would make the read wait.
        return read_header(excerpt) if excerpt.size() else UNREADABLE
    return UNREADABLE


class Sample:
    """A table's first rows. Each `InputError` names no table."""

    def __init__(
        self,
        rows: Iterable[Row],
        config: ReadingConfig,
        selected: Collection[str],
        header: Callable[[Row], Header | None],
    ) -> None:
        """Conditions have chosen the rows by the `selected` columns.

        `header` gives that of a row's whole file, or None if it is absent.
        """
        self._rows = [row for row in rows if PROBLEM not in row]
        self._config, self._selected, self._header = config, selected, header

    def complete(self, layout: TableLayout) -> dict[str, Any]:
        """Return what must change in a layout that the columns' names alone gave."""
        changes: dict[str, Any] = {}
        steps = [self._labels, self._presence, self._times, self._units]
        # What `training.score` wrote says exactly what it scored.
        for step in [*steps * (SCORE not in layout.others), self._channel]:
            changes |= step(replace(layout, **changes)) if self._rows else {}
        return changes

    def _labels(self, layout: TableLayout) -> dict[str, Any]:
        cells = [row.get(name) for row in self._rows for name in layout.labels]
        if not (cells := [cell for cell in cells if isinstance(cell, SOME) and cell != ""]):
            return {}
        if any(map(_has_regions, cells)):
            return {"label_form": "regions", "event_times": ()}
        texts = [text for cell in cells for text in cell_texts(cell)]
        if len(layout.labels) > 1:
            if mostly(flag_in(text) is not None for text in texts if plain(text) not in MISSING):
                return as_flags(layout, self._config)
            return {}
        vectors = [*map(vector_in, cells)]
        lengths, values = {*map(len, vectors)}, {plain(part) for one in vectors for part in one}
        if len(lengths) == 1 and max(lengths) > 1 and values == {"0", "1"}:
            return {"label_form": "vector"}
        has_ids = all(re.fullmatch(rf"({AUDIOSET_ID} *,?)+", text) for text in texts)
        return {"label_separator": ","} if has_ids and not layout.label_separator else {}

    def _presence(self, layout: TableLayout) -> dict[str, Any]:
        for name in self._unused(layout) if layout.labels else ():
            values = {words_in(plain(text)) for text in self._texts(name)}
            wanted = [flag for one, flag in PRESENCE.items() if re.fullmatch(one, words_in(name))]
            if name in self._selected or not (wanted or values & {"not present", "absent", "neg"}):
                continue
            if any(flag_in(value) is not None for value in values):
                return {"presence": (name, all(wanted))}
            if len(values) > 1:
                raise InputError(
                    f"has the column {name!r}, which may say that a label is not heard: select the "
                    f"rows to use, as in ::where={name}={max(values)}"
                )
        return {}

    def _times(self, layout: TableLayout) -> dict[str, Any]:
        config, unused = self._config, self._unused(layout)

        def named(*roles: str) -> str | None:
            """The first column with such a name that holds times, and not dates or words."""
            found = (name for role in roles for name in unused if _role(name) == role)
            return next((name for name in found if self._looks_timed(name)), None)

        start = layout.start
        if not start:
            if config.start_column is not None or layout.is_already_cut or is_of_events(layout):
                return {}
            if not (start := named("start", "onset", "offset")):
                self._refuse_intervals(unused)
                return {}
        unused = [name for name in unused if name != start]
        end, duration = layout.end, layout.duration
        if not (end or duration) and config.end_column is None:
            end = named("end", *["offset"] * (_role(start) == "onset"))
            duration = None if end or config.duration_column == "" else named("duration")
            if layout.start and not (end or duration):
                self._refuse_ends(layout, start, unused)
        changes: dict[str, Any] = {"start": start, "end": end, "duration": duration}
        if layout.start:
            # Large times may be milliseconds, or those of what the files were cut from.
            ends = (time_in(row.get(end or "")) or 0 for row in self._rows)
            is_clear = config.start_column or max(ends) < SURELY_SECONDS
            if is_clear or self._are_stretches(replace(layout, **changes), by_name=True):
                return changes
            return dict.fromkeys(changes)
        if layout.labels and (_role(start), _role(end or "")) == ("onset", "offset"):
            return {"event_times": (start, end)}
        return changes if self._are_stretches(replace(layout, **changes)) else {}

    def _are_stretches(self, layout: TableLayout, by_name: bool = False) -> bool:
        """Whether times are places in the rows' files, and not in what those were cut from.

        Args:
            by_name: whether they are, unless the files say otherwise.
        """
        layout = replace(layout, **self._units(layout))
        stretches: list[tuple[float, float | None, float | None]] = []
        for row, header in self._headers():
            with suppress(AudioError):
                stretches.append((*layout.stretch(row), header.seconds))
        has_end = bool(layout.end or layout.duration)
        known = [(start, end, length) for start, end, length in stretches if length]
        if not known:
            # With no length to go by, they are places if one file has several.
            names = {tuple(layout.names(row).options) for row in self._rows}
            if by_name or not stretches or (has_end and len(names) < len(self._rows)):
                return has_end
        elif has_end:
            fills = [
                abs((end or size) - start - size) <= SLACK_SECONDS for start, end, size in known
            ]
            is_cut = (
                one and start > SLACK_SECONDS for one, (start, *_) in zip(fills, known, strict=True)
            )
            if (all(fills) and not by_name) or mostly(is_cut):
                return False
            # A detector's last window may reach past the end.
            if mostly(start < size and (end or 0) < 2 * size + 1 for start, end, size in known):
                return True
        elif mostly(start >= size for start, _, size in known) or not any(s for s, *_ in known):
            return False
        raise InputError(
            f"has the column {layout.start!r}, and its files' lengths do not show what that means. "
            "If a row is a stretch of its file, name the columns by --start-column and "
            "--end-column: in seconds, or with names that end in _ms. If it is the whole file, "
            "give --start-column ''"
        )

    def _refuse_intervals(self, unused: Sequence[str]) -> None:
        """Refuse a pair such as `call_start` and `call_end`, unless it spans each file."""
        for start, (first, last) in product(unused, BOUNDS):
            end = start.replace(first, last)
            if end == start or end not in unused or is_no_place(start):
                continue
            if not precede(*([time_in(row.get(n)) for row in self._rows] for n in (start, end))):
                continue
            parts = []
            for row, header in self._headers():
                begin, finish = (time_in(row.get(name)) or 0 for name in (start, end))
                # In seconds, milliseconds or samples.
                units = [1, 1000, header.rate] if (length := header.seconds or 0) else []
                fills = any(abs((finish - begin) / one - length) <= SLACK_SECONDS for one in units)
                parts.append(not fills and any(finish <= length * one for one in units))
            if mostly(parts):
                raise InputError(
                    f"has the columns {start!r} and {end!r}: if a row is that stretch of its file, "
                    "name them by --start-column and --end-column; else give --start-column ''"
                )

    def _refuse_ends(self, layout: TableLayout, start: str, unused: Sequence[str]) -> None:
        starts = [time_in(row.get(start)) for row in self._rows]
        names = [tuple(layout.names(row).options) for row in self._rows]
        # Stretches of one file rarely all run to its end.
        overlap = len({*zip(names, starts, strict=True)}) > len({*names})
        for name in unused if len({*starts}) > 1 else ():
            ends = [time_in(row.get(name)) for row in self._rows]
            are_ends = precede(starts, ends) and len({*ends}) > 1
            if (are_ends or (overlap and all(ends))) and not is_no_place(name):
                raise InputError(
                    f"has starts and no ends, which its column {name!r} may hold: name it by "
                    "--end-column or --duration-column, or give --end-column '' to hear each file "
                    "to its end"
                )

    def _units(self, layout: TableLayout) -> dict[str, Any]:
        names = filter(None, (layout.start, layout.end, layout.duration, *layout.event_times))
        found = {name: TIME_COLUMN.fullmatch(words_in(name)) for name in names}
        units = {
            n: 1e-3 if m["ms"] else 60 for n, m in found.items() if m and (m["ms"] or m["min"])
        }
        if counted := [name for name in found if re.search(r"\bsamples?\b", words_in(name))]:
            if len(rates := {one.rate for _, one in self._headers()} - {0}) > 1:
                raise InputError(f"has {counted[0]!r} for files of several rates: give seconds")
            units |= {name: 1 / rate for name in counted for rate in rates}
        return {"units": units}

    def _channel(self, layout: TableLayout) -> dict[str, Any]:
        if CHANNEL in self._rows[0] and self._config.channel_column is None:
            return {"channel": CHANNEL}
        usual = (
            name for name in self._unused(layout) if re.fullmatch(CHANNEL_COLUMN, words_in(name))
        )
        # An event is heard in the mix too, whichever channel it was marked in.
        may_infer = self._config.channel_column is None and not is_of_events(layout)
        if not (name := layout.channel or next(usual if may_infer else iter(()), None)):
            return {}
        values = {*map(plain, self._texts(name))}
        if not values or not all(one in SIDES or re.fullmatch(r"\d{1,3}", one) for one in values):
            return {}
        counts = [(plain(row.get(name)), one.channels) for row, one in self._headers()]
        is_last = [cell == str(count) for cell, count in counts if count]
        # It may be each file's number of channels, or all files may have just one.
        if not layout.channel and (all(is_last) or all(count < 2 for _, count in counts)):
            return {}
        from_one = any(is_last) and "0" not in values
        if not (layout.channel or from_one or values & {"0", *SIDES} or SCORE in layout.others):
            raise InputError(
                f"has the column {name!r}, whose numbers may count from 0 or from 1: give "
                f"--channel-column {name!r} if from 0, or --channel-column '' to mix the channels"
            )
        return {"channel": name, "first_channel": int(from_one)}

    def _unused(self, layout: TableLayout) -> list[str]:
        roles = layout.roles()
        return [name for name in layout.others if name not in roles]

    def _texts(self, column: str) -> list[str]:
        texts = (cell_text(row.get(column)).strip() for row in self._rows)
        return [text for text in texts if text.casefold() not in MISSING]

    def _looks_timed(self, column: str) -> bool:
        texts = self._texts(column)
        return mostly(bool(re.match(r"\W*\d", one)) and not re.match(DATE, one) for one in texts)

    def _headers(self) -> Iterator[tuple[Row, Header]]:
        for row in self._rows[:: math.ceil(len(self._rows) / FILES_MEASURED)]:
            with suppress(AudioError):
                if header := self._header(row):
                    yield row, header


def as_flags(layout: TableLayout, config: ReadingConfig) -> dict[str, Any]:
    """Return the changes by which each column of labels is a class, named as the user typed it."""
    typed = {name.strip().lower(): name.strip() for name in config.label_column}
    return {"label_form": "flags", "classes": [typed.get(name, name) for name in layout.labels]}


class Durations:
    """Finds the rows whose duration is less than their file's, as in NeMo's manifests.

    In most manifests none is, and to open every file would take too long. So after the first rows,
    and until one is found, only a file with an unusual number of bytes for its duration is opened.
    """

    def __init__(self, header: Callable[[Excerpt], Header]) -> None:
        self._header, self._rows, self._has_cut = header, 0, False
        self._usual: set[int] = set()

    def end_of(self, audio: ClipRow, layout: TableLayout, row: Row, column: str) -> float | None:
        """Return a row's duration, or None if that is all of its file."""
        if not (duration := (time_in(row.get(column)) or 0) * layout.units.get(column, 1)):
            return None
        self._rows, density = self._rows + 1, round(50 * math.log1p(audio.size / duration))
        if self._rows > ROWS_SAMPLED and density in self._usual and not self._has_cut:
            return None
        self._usual.add(density)
        if duration >= (self._header(excerpt_of(audio)).seconds or 0) - SLACK_SECONDS:
            return None
        self._has_cut = True
        return duration


def _role(column: str) -> str | None:
    found = TIME_COLUMN.fullmatch(words_in(column))
    return next(role for role, word in found.groupdict().items() if word) if found else None


def _has_regions(cell: Any) -> bool:
    if isinstance(cell, dict | list) or (isinstance(cell, str) and re.match(JSON, cell)):
        with suppress(AudioError):
            return "{" in str(cell)[:20] and bool(regions_in(cell))
    return False
