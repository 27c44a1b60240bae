"""What the trainer needs from a set of clips, whatever it is stored as, and what it left out."""

import hashlib
import logging
import re
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from open_clap.audio.decode import Waveform
from open_clap.audio.excerpt import Excerpt
from open_clap.config import fill_prompts
from open_clap.errors import AudioError, InputError
from open_clap.events import Event, EventArray, merge_events
from open_clap.messages import printable
from training.data.captions import spoken, tell_order
from training.data.seeding import Use, random_for
from training.settings.data import DataConfig

log = logging.getLogger(__name__)

MAX_CAPTION_CHARACTERS = 20_000
LOG_MEL_SUFFIX = ".npy"
_ONE_THREAD = threading.Lock()

Suspects = Callable[["Source"], Sequence[int]]
PROBLEMS_SHOWN = 20
CLIPS_SAMPLED, MANY_EVENTS = 5000, 100
# The first replacements of a clip come from the same source, which so keeps its share.
ATTEMPTS_IN_SOURCE = 3
# So many absent files say nothing about a small table.
ABSENT_BY_CHANCE = 2
LABELS_SHOWN, COLUMNS_SHOWN, CHARACTERS_SHOWN = 5, 12, 100


@dataclass(frozen=True)
class Annotations:
    """What is written about a clip: its captions, its labels and its events."""

    captions: Sequence[str] = ()
    labels: Sequence[str] = ()
    events: Sequence[Event] | None = None
    """All that is heard in it, by onset; None for a clip with no times."""
    some_events: Sequence[Event] = ()
    """If just some of its labels have times, their events."""

    @classmethod
    def timed(cls, captions: Sequence[str], events: Iterable[Event]) -> Self:
        merged = merge_events(events)
        labels = [*dict.fromkeys(event.label for event in merged)]
        return cls(captions, labels, EventArray(merged) if len(merged) > MANY_EVENTS else merged)

    @property
    def known_events(self) -> Sequence[Event]:
        return self.events or self.some_events

    def texts(self, prompts: Sequence[str]) -> Sequence[str]:
        """The captions or, for a clip that has none, its events or labels put into the prompts."""
        if self.events is not None and not self.captions:
            return fill_prompts(prompts, tell_order(self.events))
        return self.captions or [
            text for label in self.labels for text in fill_prompts(prompts, label)
        ]


class Samples(NamedTuple):
    """Audio that is in no file."""

    waveform: Waveform
    rate: int


class Item(NamedTuple):
    """One clip, with its audio not yet read."""

    id: str
    audio: Excerpt | Samples
    file_name: str
    """Of the audio, also where that lies within an archive."""
    annotations: Annotations
    columns: Mapping[str, str] = {}
    """Its cells in the columns that the source was asked to keep."""

    @property
    def suffix(self) -> str:
        return "".join(self.file_name.rpartition(".")[1:]).lower()


class SourceRow(NamedTuple):
    """One of the rows that a clip was made from."""

    number: int
    """Its place among the source's usable rows."""
    annotations: Annotations
    cells: Mapping[str, Any]
    """In the user's other columns."""


class Needs(NamedTuple):
    """What a job needs of each row. One that lacks it is left out, and named."""

    texts: bool = True
    """A caption or a label."""
    audio: bool = True
    events: bool = False
    """Whether times are read. If not, an event gives just its label."""
    times: bool = False
    """Whether, without `events`, the same rows and labels come with any times that they have."""
    columns: tuple[str, ...] = ()
    """Those that each `Item` is to carry."""
    words: bool = True
    """Whether labels go into prompts. If not, they may be numbers."""
    everything: bool = False
    """Whether it only describes each clip, so that several splits and absent files do no harm."""
    sentences: bool = False
    """Whether a file of sentences, or a table of translations, is a source."""

    def of_side(self, side: str | None) -> Self:
        """Ask just for what the student of one side needs, if that is given."""
        return self._replace(texts=side != "audio", audio=side != "text", sentences=side == "text")


@dataclass(frozen=True)
class Reading:
    """How a source was understood, for a person to check."""

    columns: dict[str, str] = field(default_factory=dict)
    """What each column that was used became."""
    unused: Sequence[str] = ()
    notes: Sequence[str] = ()
    from_youtube: bool = False
    """Whether its clips are cut from videos, some of which are always gone."""


class Omissions(NamedTuple):
    """What a source left out on opening. Each is a sentence that names its row, file or shard."""

    absent: Sequence[str] = ()
    """The rows whose files are not there."""
    bad: Sequence[str] = ()
    lost: int = 0
    """The rows and clips that `bad` stands for: a shard that is cut off loses many."""

    @property
    def dropped(self) -> int:
        return len(self.absent) + self.lost

    @property
    def missing(self) -> int:
        """The number of absent files. Each may have five rows."""
        return len({re.sub(r"^.*?, \w+ \d+: ", "", reason) for reason in self.absent})


class Source(ABC):
    """A set of clips. A subclass needs only `__len__` and `item`, for clips addressed by index."""

    name: str
    fingerprint: str
    """Changes when the clips or their texts do, but not when they are moved."""
    omissions = Omissions()
    reading = Reading()
    is_streamed = False
    is_indexed = False
    """Whether an index lists its files on disk."""
    has_files = True
    """Whether its clips are read from files, and not made in memory."""
    has_audio = True
    """False for texts alone."""
    has_translations = False
    """Whether a clip's captions after the first are that one in other languages."""
    has_log_mels = False
    """Whether any clip is stored as a spectrogram."""
    has_events = False
    """Whether its clips may say when their sounds are heard, for a job that `Needs.events`."""
    front_ends: Sequence[str] = ()
    """How those were made, as far as is known: each distinct description, as JSON."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def item(self, index: int) -> Item: ...

    def item_in_turn(self, index: int) -> Item:
        """Return `item` to one of the threads that decode ahead. A source is not thread-safe."""
        with _ONE_THREAD:
            return self.item(index)

    def annotations(self, index: int) -> Annotations:
        return self.item(index).annotations

    def excerpt(self, index: int) -> Excerpt | None:
        """Say where a clip's audio is, if an index knows that without reading anything."""
        audio = self.item(index).audio if self.is_indexed else None
        return audio if isinstance(audio, Excerpt) else None

    def source_rows(self, index: int) -> list[SourceRow]:
        return [SourceRow(index, self.annotations(index), {})]

    def draw(self, index: int, random: np.random.RandomState, reader: Any) -> Item:
        """Return a clip to train on. A source that makes its clips has the model's `ClipReader`."""
        return self.item(index)

    def repeat_of(self, index: int) -> tuple[int, int]:
        """Return the number of a clip among the distinct ones, and which repeat of it this is."""
        return index, 0

    def originals(self, texts: Sequence[str]) -> Sequence[str]:
        """Return what a teacher reads for each of a clip's texts."""
        return [texts[0]] * len(texts) if self.has_translations else texts

    def stand_in(self, index: int, attempt: int, random: np.random.RandomState) -> int | None:
        """Choose a clip to try in place of an unusable one; None leaves it to all the sources."""
        return random.randint(len(self)) if attempt <= ATTEMPTS_IN_SOURCE else None

    def stored(self) -> "Source":
        """Return the source whose files are read: this one, unless it mixes another's clips."""
        return self

    def some_annotations(self) -> Iterable[Annotations]:
        """Sample the clips' annotations evenly, at the same cost for any corpus."""
        for index in range(0, len(self), -(-len(self) // CLIPS_SAMPLED)):
            # A data set's bad row is named when it is trained on.
            with suppress(AudioError):
                yield self.annotations(index)

    def phrases(self) -> list[str]:
        """List the labels of its events, from some thousands of the clips."""
        return sorted({one.label for clip in self.some_annotations() for one in clip.events or ()})

    def column(self, name: str) -> Any:
        """Return a column of the clip table as an Arrow array, if the source has a table."""
        return None

    def files(self) -> list[bytes]:
        """List the paths of the files on disk that an index knows the clips to be in."""
        files = self.column("file")
        return [] if files is None else files.unique().to_pylist()

    def require_index(self, needed_by: str) -> None:
        """Raise an `InputError` unless all the clips are at hand at once."""
        return

    def without(self, unwanted: Callable[[Item], bool], suspects: Suspects) -> "Source":
        """Leave out the `unwanted` clips, all of which are among the rows that `suspects` lists."""
        kept = np.ones(len(self), dtype=bool)
        kept[[row for row in suspects(self) if unwanted(self.item(row))]] = False
        return self if kept.all() else Subset(self, kept.nonzero()[0])

    def share(self, proportion: float, seed: int) -> "Source":
        """Keep that share of the clips, at random. Those of one file or shard stay together."""
        files, groups = self.column("file"), np.arange(len(self))
        if files is not None:
            groups = files.dictionary_encode().indices.to_numpy()
        random = random_for(seed, Use.SUBSET)
        keys = random.permutation(groups.max() + 1)[groups] + random.rand(len(self))
        return Subset(self, np.sort(np.argsort(keys)[: int(proportion * len(self) + 1e-6)]))


class Subset(Source):
    """Some of a source's clips, in their order."""

    def __init__(self, whole: Source, rows: NDArray[np.int64]) -> None:
        self.whole, self.rows = whole, rows
        self.name, self.omissions, self.reading = whole.name, whole.omissions, whole.reading
        self.has_files, self.is_indexed = whole.has_files, whole.is_indexed
        self.has_events, self.has_audio = whole.has_events, whole.has_audio
        self.has_translations = whole.has_translations
        self.has_log_mels, self.front_ends = whole.has_log_mels, whole.front_ends
        self.fingerprint = hashlib.sha256(whole.fingerprint.encode() + rows.tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self.rows)

    def item(self, index: int) -> Item:
        return self.whole.item(int(self.rows[index]))

    def source_rows(self, index: int) -> list[SourceRow]:
        return self.whole.source_rows(int(self.rows[index]))

    def column(self, name: str) -> Any:
        whole = self.whole.column(name)
        return None if whole is None else whole.take(self.rows)


def tidy_texts(
    captions: Sequence[str], labels: Sequence[str], needed: bool = True
) -> tuple[list[str], list[str]]:
    """Tidy texts as a user wrote them. The `AudioError` for bad ones names no clip."""
    # What nearly every row of a large table has.
    only = captions[0].strip() if len(captions) == 1 and not labels else ""
    if only and only.isascii() and len(only) <= MAX_CAPTION_CHARACTERS:
        return [only], []
    captions, labels = _tidy(captions), [*dict.fromkeys(_tidy(labels))] if labels else []
    if needed and not (captions or labels):
        raise AudioError("has no caption or label")
    return captions, labels


def _tidy(texts: Iterable[str]) -> list[str]:
    kept = []
    for text in texts:
        if len(text) > MAX_CAPTION_CHARACTERS:
            raise AudioError(f"has a text of more than {MAX_CAPTION_CHARACTERS} characters")
        if not text.isascii():
            # JSON can spell half of a character.
            if text.encode(errors="ignore").decode() != text:
                raise AudioError("has a text that is not valid Unicode")
            # An accent has two spellings, which would be different tokens.
            text = normalize("NFC", text)
        if text := text.strip():
            kept.append(text)
    return kept


def cell_texts(cell: Any) -> list[str]:
    """A cell as a list of texts, whatever type its format gave it."""
    if isinstance(cell, str):
        return [cell]
    if isinstance(cell, list | tuple):
        return [text for part in cell for text in cell_texts(part)]
    if cell is None or cell != cell or isinstance(cell, dict | bytes):
        return []
    return [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)]


def cell_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else "".join(cell_texts(cell)[:1])


def split_suffix(name: str) -> tuple[str, str]:
    """The suffix is in lower case. This runs for every row, where `Path` would be slow."""
    stem, dot, suffix = name.rpartition(".")
    if "/" in suffix or not stem.rpartition("/")[2].strip("."):
        return name, ""
    return stem, dot + suffix.lower()


def count_labels(source: Source) -> Counter[str]:
    """Count how often each label is given in a source's clip table, if it has one."""
    if (labels := source.column("labels")) is None:
        return Counter()
    counts = labels.flatten().value_counts()
    return Counter(dict(zip(*(part.to_pylist() for part in counts.flatten()), strict=True)))


def similar_labels(labels: Iterable[str]) -> list[list[str]]:
    """Group the labels that are several classes, and differ just in case, width or punctuation."""
    groups: dict[str, dict[str, str]] = {}
    for label in labels:
        plain = " ".join(re.findall(r"[^\W_]+|[#+]", normalize("NFKC", label).casefold()))
        groups.setdefault(plain, {})[spoken(label)] = label
    return [sorted(group.values()) for plain, group in groups.items() if plain and len(group) > 1]


def describe_reading(source: Source, brief: bool = False) -> list[str]:
    """Say which column became what, which were not used, and what the labels are."""
    reading, labels = source.reading, count_labels(source)

    def some(texts: Sequence[str], most: int) -> str:
        return ", ".join([*texts[:most], *["..."] * (len(texts) > most)])

    roles: dict[str, list[str]] = {}
    for column, role in reading.columns.items():
        roles.setdefault(role, []).append(repr(column))
    lines = [f"{role} from {some(names, COLUMNS_SHOWN)}" for role, names in roles.items()]
    lines += reading.notes
    if unused := [*map(repr, reading.unused)]:
        lines.append(f"not used: {some(unused, COLUMNS_SHOWN if brief else len(unused))}")
    most = LABELS_SHOWN if brief else 2 * LABELS_SHOWN
    commonest = [f"{name[:CHARACTERS_SHOWN]!r} ({n})" for name, n in labels.most_common(most + 1)]
    if labels:
        lines.append(f"{len(labels)} label{'s' * (len(labels) > 1)}: {some(commonest, most)}")
    if similar := [" and ".join(map(repr, group)) for group in similar_labels(labels)]:
        lines.append(f"separate classes: {some(similar, most if brief else len(similar))}")
    return [*map(printable, lines)]


def warn_of_omissions(source: Source) -> None:
    """Log in brief how a source was read, and what it left out."""
    if lines := describe_reading(source.stored(), brief=True):
        log.info("%s: %s", source.name, "; ".join(lines))
    absent, bad, lost = source.omissions
    if absent:
        log.warning(f"{source.name}: left out {len(absent)} rows with no file, such as {absent[0]}")
    if bad:
        log.warning(f"{source.name}: left out {lost} bad rows or clips:{listed(bad)}")


def require_few_bad(name: str, usable: int, omissions: Omissions, config: DataConfig) -> None:
    _, bad, lost = omissions
    if config.too_many_bad(lost, lost + usable):
        raise InputError(
            f"{lost} of the {lost + usable} clips in {name} are bad, more than "
            f"--max-bad-fraction {config.max_bad_fraction}:{listed(bad)}"
        )


def require_few_absent(source: Source, rows: int, config: DataConfig) -> None:
    """Hold `--max-bad-fraction` for a table with so many usable `rows`, and some absent files."""
    omissions = source.omissions
    if not omissions.absent or source.reading.from_youtube or config.reading.allow_missing:
        return
    # Unlike the reads of a run so far, these are all there is: a small table can be judged too.
    dropped, total = omissions.dropped, rows + omissions.dropped
    is_judged = omissions.missing > ABSENT_BY_CHANCE and dropped > config.max_bad_fraction * total
    if is_judged or config.too_many_bad(dropped, total):
        raise InputError(
            f"{len(omissions.absent)} of the {total} rows of {source.name} have no file "
            f"({omissions.absent[0]}), and --max-bad-fraction is {config.max_bad_fraction}; "
            "--audio-root says where they are, and --allow-missing goes on without them"
        )


def listed(problems: Sequence[str]) -> str:
    more = ["python -m training.check lists them all"] * (len(problems) > PROBLEMS_SHOWN)
    return "".join(f"\n  {line}" for line in [*problems[:PROBLEMS_SHOWN], *more])
