"""Refuse a reading that the rest of its source speaks against.

The evidence is in rows that came to be one clip, in texts that are not words, and in splits.
`--literal-reading` leaves all of this out.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from open_clap.errors import AudioError, InputError
from training.data.source import Source
from training.data.sources.columns import EVENT_LABEL, TableLayout
from training.data.sources.formats.cells import (
    MISSING,
    channel_in,
    flag_in,
    plain,
    seconds_in,
)
from training.data.table import USERS, ClipTable
from training.settings.data import ReadingConfig

DATE = r"\d{4}-\d\d|\d+[/.]\d+[/.]\d+"
AUDIOSET_ID = r"\s*/[gmt]/\w+"
JSON = r"""(?s)\s*(\[\s*)?(\{\s*["']|\[\s*["'\d]).*[\]}]\s*$"""


def words_in(name: str) -> str:
    """Spell a name such as `start_(s)` as `start s`."""
    return " ".join(re.findall(r"[^\W_]+", name))


def mostly(tests: Iterable[bool]) -> bool:
    return 2 * sum(results := [*tests]) > len(results)


def time_in(cell: Any) -> float | None:
    """Read a time in seconds; None if the cell has none, or anything else."""
    with suppress(AudioError):
        return seconds_in(cell)
    return None


def precede(starts: Sequence[float | None], ends: Sequence[float | None]) -> bool:
    """Whether two columns could be starts and ends."""
    pairs = zip(starts, ends, strict=True)
    return mostly(None not in pair for pair in zip(starts, ends, strict=True)) and all(
        start < end for start, end in pairs if start is not None and end is not None
    )


def is_of_events(layout: TableLayout) -> bool:
    """Whether a table's times are those of events, also if this job does not read them."""
    return layout.has_events or {EVENT_LABEL, "onset", "offset"} <= {*layout.others}


# ---- Rows that came to be one clip, and differ in a column that nothing read.

CLIPS_COMPARED = ROWS_COMPARED = 100
BOUND = r"start|begin|stop|onset|offset|\bend\b"
PLACE = (
    rf"{BOUND}|\b(time|timestamp|sec|secs|seconds?|ms|dur|duration|pos"
    r"|position|samples?|frames?|seg|segment|chunk|window|chan|channel|track|mic)\b"
)
# What tells one annotation from another. `lead_time` is how long it took in Label Studio.
NO_PLACE = (
    r"^(unnamed \d+)?$|score|conf|prob|rat(ing|er)|annotat|worker|freq|\bsim|(lead|work) ?time"
    r"|\b(index|idx|row|target|class|label|caption|text|words?|tokens?|votes?|rank|weight|fold|hz"
    r"|db|low|high|count|version|quality|user|year)\b"
)
RANGE = r"\W?\d[\d:.]* *(-+>?|\N{EN DASH}|to|,) *\d[\d:.]*\W?"
# Up to here, whole numbers that differ among a few rows are grades or the annotators' numbers.
HIGHEST_GRADE = MOST_ANNOTATORS = 5


class _Differing(NamedTuple):
    """A column's cells, in the rows of some clips in which they differ."""

    clips: list[int]
    cells: list[list[str]]

    @property
    def texts(self) -> list[str]:
        return [text for some in self.cells for text in some if text not in MISSING]

    @property
    def times(self) -> list[float | None]:
        return [time_in(text) for some in self.cells for text in some]


def require_same_clips(
    table: ClipTable, layout: TableLayout, config: ReadingConfig, selected: Collection[str]
) -> None:
    """Refuse rows that were joined as one clip, if they seem to be about different sounds.

    The `InputError` names no table.
    """
    if "rows" not in table.arrow.column_names:
        return
    roles = layout.roles()
    unused = [name for name in table.columns if name not in roles or name in layout.event_times]
    columns = {name: found for name in unused if (found := _differing(table, name))}
    for name, following in zip(columns, [*columns, ""][1:], strict=True):
        column, after = columns[name], None if is_no_place(following) else columns[following]
        row, values = table.row(column.clips[0]), {*column.texts}
        shown = " and ".join(map(repr, [*dict.fromkeys(column.cells[0])][:2]))[:100]
        problem = f"has rows for {row.member or row.file} that differ in {name!r} ({shown})"
        are_flags = len(values) > 1 and all(flag_in(text) is not None for text in values)
        is_place = _is_place(name, column, after)
        is_about_labels = len({*row.labels}) > 1 and not (row.captions or layout.presence)
        is_known = name in selected or is_place or is_no_place(name) or _is_channel(name, values)
        if is_about_labels and are_flags and not is_known:
            raise InputError(
                f"{problem}, which may say that a label is not heard: select the rows to use, as "
                f"in ::where={name}={max(values)}"
            )
        # Events differ in their times. Their captions would not.
        if is_of_events(layout) and len({*row.captions}) < 2:
            continue
        if _is_channel(name, values):
            if not layout.channel and config.channel_column is None:
                raise InputError(
                    f"{problem}, and would be one clip: if that is a channel, give "
                    f"--channel-column {name!r}; else --channel-column ''"
                )
        elif not layout.start and config.start_column is None and is_place:
            raise InputError(
                f"{problem}, and would be one clip: if they are stretches, name their times in "
                "seconds by --start-column and --end-column; else give --start-column ''"
            )


def _differing(table: ClipTable, column: str) -> _Differing | None:
    import pyarrow as pa
    import pyarrow.compute as pc

    lists = table.arrow[USERS + column]
    cells, clips = pc.list_flatten(lists), np.asarray(pc.list_parent_indices(lists))
    if pa.types.is_nested(cells.type) or pa.types.is_null(cells.type):
        return None
    changes = np.asarray(pc.not_equal(cells[1:], cells[:-1]).fill_null(False))
    found = np.unique(clips[1:][changes & (clips[1:] == clips[:-1])])
    found = found[:: math.ceil(len(found) / CLIPS_COMPARED) or 1].tolist()
    texts = [[*map(plain, lists[clip].values[:ROWS_COMPARED].to_pylist())] for clip in found]
    return _Differing(found, texts) if found else None


def is_no_place(name: str) -> bool:
    """Whether a column's name says that its numbers are ids, scores or the like."""
    words = words_in(name)
    is_bound = re.search(BOUND, words) and not re.search("freq|hz", words)
    return (bool(re.search(NO_PLACE, words)) and not is_bound) or words.endswith("id")


def _is_channel(name: str, values: set[str]) -> bool:
    is_named = re.search(r"\b(ch|chan|channel|track|mic|side)\b", words_in(name))
    with suppress(AudioError):
        channels = {*map(channel_in, values)}
        return len(channels) > 1 and bool(is_named or values <= {"l", "r", "left", "right"})
    return False


def _is_place(name: str, column: _Differing, after: _Differing | None) -> bool:
    """Whether a column may say where each row lies. Numbers do, unless they are plainly others."""
    times = [time for time in column.times if time is not None]
    if is_no_place(name):
        return False
    if 2 * len(times) <= len(column.texts):
        return mostly(
            bool(re.fullmatch(RANGE, text)) and not re.match(DATE, text) for text in column.texts
        )
    is_interval = after and after.clips == column.clips and precede(column.times, after.times)
    if re.search(PLACE, words_in(name)) or is_interval or any(":" in text for text in column.texts):
        return True
    are_few = max(map(len, column.cells)) <= MOST_ANNOTATORS
    are_grades = are_few and all(one.is_integer() and one <= HIGHEST_GRADE for one in times)
    count_rows = len(column.clips) > 1 and all(b - a == 1 for a, b in pairwise(sorted(times)))
    return not (are_grades or count_rows or max(times) <= 1)


# ---- Captions and labels that are not words.

TEXTS_SAMPLED = 1000
DECIMAL = r"\d+([.:,]\d+)+"
TIMED_LINE = rf"^{DECIMAL}[ \t,;]+{DECIMAL}([ \t,;]|$)|[\t,;]{DECIMAL}[\t,;]{DECIMAL}$|\d --> \d"
NUMBERS = r"[-+\d\s.,;\[\]()]*\d[\s.\])]*|[-+\d.]+e[-+]?\d+"
LONG_ID = r"(?=.*\d)[0-9a-f-]{16,}|n\d{8}"


def labels_of(table: ClipTable) -> list[str]:
    """List a table's distinct labels, or the first of very many."""
    import pyarrow.compute as pc

    return pc.unique(pc.list_flatten(table.arrow["labels"]))[:TEXTS_SAMPLED].to_pylist()


def captions_of(table: ClipTable) -> list[str]:
    return [text for some in table.arrow["captions"][:TEXTS_SAMPLED].to_pylist() for text in some]


def are_flags(labels: Collection[str]) -> bool:
    """Whether labels only say true or false. `yes` and `no` may be words that are spoken."""
    return bool(labels) and {*map(plain, labels)} <= {"0", "1", "true", "false"}


def require_words(name: str, table: ClipTable, config: ReadingConfig, numbers: bool) -> None:
    """Refuse captions and labels that are an encoding of something else.

    Args:
        numbers: whether labels may be ids, since they go into no prompt.
    """
    labels, captions = labels_of(table), captions_of(table)
    for texts, kind in ((captions, "caption"), (labels, "label")):
        odd = [text for text in texts if re.match(JSON, text) or re.search(TIMED_LINE, text)]
        tracks = [text for text in texts if re.search(r"\d\t[\d.]+(\t|$)", text)]
        if odd := tracks or (odd if 2 * len(odd) > len(texts) else []):
            raise InputError(
                f"the {kind}s of {name} are JSON or have times, such as {odd[0][:100]!r}: give "
                f"a table with a row for each, or name another column by --{kind}-column"
            )
    columns = [n for n, role in table.reading.columns.items() if role.endswith("labels")]
    where = f"the labels of {name}" + (f" in {', '.join(map(repr, columns))}" if columns else "")
    for label, known in ((one, {*labels}) for one in labels if re.search("[,;|]", one)):
        parts = {part.strip() for part in re.split("[,;|]", label)}
        if (
            columns
            and not (config.label_separator or config.label_names)
            and len(parts) > 1
            and parts <= known
        ):
            separator = re.findall("[,;|]", label)[0]
            raise InputError(
                f"{where} include {label!r}, and each of its parts: give --label-separator "
                f"{separator!r}, or one that no cell has"
            )
    if numbers or captions or config.label_names or not labels:
        return
    are_whole = all(re.fullmatch(r"-?\d+", plain(label)) for label in labels)
    # Whole numbers may be words, as for spoken digits. To name their one column says so.
    may_be_words = (
        are_whole
        and not are_flags(labels)
        and [*table.reading.columns.values()].count("labels") == 1
    )
    ids = f"{NUMBERS}|{AUDIOSET_ID}|{LONG_ID}"
    if are_flags(labels) or all(re.fullmatch(ids, label) for label in labels):
        if may_be_words and config.label_column:
            return
        raise InputError(
            f"{where} are ids, flags or numbers, such as {labels[0][:100]!r}: give a table of "
            "their names by --label-names, or name a column of words by --label-column"
            + (f". --label-column {columns[0]!r} takes them for words" if may_be_words else "")
        )


# ---- Splits that would be used as one.

SPLIT = (
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev(?:elopment)?|eval(?:uation)?"
    r"|held[ _-]?out|holdout)(?:set|data)?(?![a-z])"
)


def split_in(name: str) -> str:
    """Return the word in a name that makes it a split's, such as `dev` in `dev-clean`."""
    return found[1] if (found := re.search(SPLIT, name.lower())) else ""


def find_splits(paths: Iterable[str]) -> dict[str, str]:
    """Find the files, or folders on their way, that lie beside another split, each with its word.

    Their names differ in that word alone: `train-0.tar` and `test-3.tar` do, but not `train_horn`
    and `test_tone`.
    """
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    places = {path[: m.start()] for path in {*paths} for m in re.finditer("/|$", path)}
    for place in sorted(places):
        folder, _, name = place.rpartition("/")
        if word := split_in(name):
            words = re.findall(r"[a-z0-9]+", re.sub(SPLIT, " ", name.lower()))
            rest = (one for one in words if one.isalpha() and not one.endswith("balanced"))
            groups.setdefault((folder, *rest), {})[place] = word
    mixed = (group for group in groups.values() if len({w[:3] for w in group.values()}) > 1)
    return {place: word for group in mixed for place, word in group.items()}


def require_training_rows(source: Source, selected: Collection[str]) -> None:
    """Refuse to train on rows that a column marks as held out, unless that is one `selected` by."""
    names = [name for name in source.reading.unused if name not in selected]
    first = source.source_rows(0)[0].cells if names else {}
    for name in names:
        is_named = re.search("split|subset|partition", name)
        if not (is_named or re.fullmatch(SPLIT, plain(first[name]))):
            continue
        cells = source.column(USERS + name).flatten()
        values = {*map(plain, cells.unique().to_pylist())} if not cells.type.num_fields else set()
        words = {value: word[:3] for value in sorted(values) if (word := split_in(value))}
        trained = [one for kind in ("tra", "dev") for one in words if words[one] == kind]
        if trained and len({*words.values()}) > 1 and (is_named or values <= {*words, *MISSING}):
            raise InputError(
                f"the column {name!r} of {source.name} has the splits {', '.join(words)}: select "
                f"those to train on, as in --train-where {name}={trained[0]}"
            )
