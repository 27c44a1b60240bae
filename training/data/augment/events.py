"""A clip's events in training: kept in step with its audio, and turned into targets for frames."""

import logging
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter

import numpy as np
from torch import Tensor

from open_clap.audio.fit import Clip, filled
from open_clap.audio.packets import warn_once
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from open_clap.events import Event, active_frames, frame_edges, merge_events, within
from training.data.captions import spoken
from training.data.clip_reader import ClipReader
from training.data.source import CLIPS_SAMPLED, LOG_MEL_SUFFIX, Annotations, Item, Samples, Source
from training.data.workers import Deadline
from training.settings.data import DataConfig

log = logging.getLogger(__name__)

# ---- Find the events that lie beyond their recording's end, as times in milliseconds do.

# An event may be cut off by the end. One that would last this many recordings is in another unit.
MOST_LENGTHS = 10
LATE_SHOWN, HOURS_SAMPLED = 5, 100


def is_late(event: Event, length: float) -> bool:
    return event.onset >= length or event.offset > MOST_LENGTHS * length


def check_times(
    source: Source, front_end: FrontEndConfig, config: DataConfig, sample: bool = False
) -> int:
    """Count and name the events beyond their recordings' ends, and refuse a table with many.

    Args:
        sample: whether, of a large corpus, just some thousands of clips are looked at.
    """
    source, reader = source.stored(), ClipReader(front_end, Deadline(config.read_timeout))
    if not source.has_events or (column := source.column("events")) is None:
        return 0
    clips = np.flatnonzero(column.value_lengths().fill_null(0)).tolist()
    late, total, hours = list[str](), 0, 0.0
    for clip in clips[:: 1 + sample * len(clips) // CLIPS_SAMPLED]:
        # A clip that cannot be read is reported by the job itself.
        with suppress(AudioError):
            length = reader.seconds(item := source.item(clip))
            events = item.annotations.known_events
            late += [_told(item, one, length) for one in events if is_late(one, length)]
            total, hours = total + len(events), hours + length / 3600
        if sample and hours > HOURS_SAMPLED:
            break
    counts = f"{source.name}: {len(late)} of {total} events lie beyond the end of their recording"
    shown = "".join(f"\n  {one}" for one in late[:LATE_SHOWN])
    if len(late) > config.max_bad_fraction * total:
        raise InputError(f"{counts}. Give times in seconds from the start of each clip:{shown}")
    if late:
        log.warning("%s, and only what lies before that counts:%s", counts, shown)
    return len(late)


def lacks_events(source: Source) -> bool:
    """Whether a source's table says of every clip that nothing is heard in it."""
    column = source.column("events")
    return column is not None and not column.null_count and not len(column.flatten())


def require_most_in_time(item: Item, events: Sequence[Event], length: float) -> None:
    """Do for a clip that is drawn what `check_times` does, which cannot see all of a stream."""
    if events and is_late(middle := events[(len(events) - 1) // 2], length):
        raise AudioError(f"{_told(item, middle, length)}, so its times are not in seconds")
    if events and is_late(events[-1], length):
        warn_once(f"{_told(item, events[-1], length)}, and only what lies before that counts")


def _told(item: Item, event: Event, length: float) -> str:
    name = item.id if isinstance(item.audio, Samples) else item.audio.name
    when = f"from {event.onset:g} to {event.offset:g} s"
    return f"{name}: has {event.label!r} {when}, but ends at {length:g} s"


# ---- Keep a training clip's events in step with its audio, through crops, filling and speed.


def crop_at_event(
    item: Item, events: Sequence[Event], length: float, seconds: float, place: float
) -> Item:
    """Cut a crop in which one of a clip's events sounds, and give it just the events within it.

    Where events are far apart, most other crops would have no label.

    Args:
        events: by onset; the first must begin before `length`, the clip's.
        seconds: of the crop. A shorter clip stays whole.
        place: in [0, 1). It chooses the event, and where the crop lies around or within that.
    """
    number, place = divmod(place * bisect_left(events, length, key=attrgetter("onset")), 1)
    onset, offset, *_ = events[int(number)]
    first, last = sorted(
        min(max(x, 0), max(length - seconds, 0)) for x in (onset, offset - seconds)
    )
    start = first + place * (last - first)
    heard = Annotations.timed(
        item.annotations.captions, within(events, start, min(seconds, length))
    )
    return (_cut(item, start, seconds) if length > seconds else item)._replace(annotations=heard)


def read_timed(
    reader: ClipReader, item: Item, length: float, seconds: float, place: float
) -> tuple[Tensor, list[Event]]:
    """Read a crop of at most `seconds` from a clip of `length`, unfilled, with the events in it.

    The crop is chosen before decoding, so that its start is known whatever the file's header says.
    `place` is in [0, 1).
    """
    rate, audio, start = reader.front_end.sample_rate, item.audio, 0.0
    if item.suffix == LOG_MEL_SUFFIX:
        raise AudioError(f"{item.id}: a clip with events needs its audio, and not log-mels")
    if isinstance(audio, Samples):
        first = int(place * max(len(audio.waveform) - seconds * audio.rate, 0))
        start, item = first / audio.rate, _cut(item, first / audio.rate, length)
    elif length > seconds:
        start = round(place * (length - seconds), 2)
        item, reader = _cut(item, start, seconds), reader.uncached
    samples = reader.unfilled.read(item, [0]).in_floats().audio[: round(seconds * rate)]
    return samples, within(item.annotations.events or (), start, len(samples) / rate)


def _cut(item: Item, start: float, seconds: float) -> Item:
    audio = item.audio
    if isinstance(audio, Samples):
        waveform = audio.waveform[round(start * audio.rate) :][: round(seconds * audio.rate)]
        return item._replace(audio=audio._replace(waveform=waveform))
    end = min(audio.start + start + seconds, audio.end or float("inf"))
    return item._replace(audio=replace(audio, start=audio.start + start, end=end))


def fill_timed(
    samples: Tensor, events: Iterable[Event], config: FrontEndConfig
) -> tuple[Clip, list[Event]]:
    """Fill a clip as `data_filling` says. Where that repeats the audio, its events repeat too."""
    clip, rate, events = filled(samples, config), config.sample_rate, [*events]
    copies = (
        event
        for at in range(0, clip.length, len(samples))
        for event in within(events, -at / rate, clip.length / rate)
    )
    return clip, merge_events(copies)


def change_timed(
    samples: Tensor,
    events: Iterable[Event],
    effect: Callable[[Tensor], Tensor],
    config: FrontEndConfig,
) -> tuple[Clip, list[Event]]:
    """Apply an effect, which may change the speed. What then outlasts a clip is cut off."""
    changed = effect(samples)
    ratio, changed = len(changed) / len(samples), changed[: config.clip_samples]
    stretched = (one._replace(onset=ratio * one.onset, offset=ratio * one.offset) for one in events)
    return fill_timed(changed, within(stretched, 0, len(changed) / config.sample_rate), config)


# ---- Choose the phrases that a clip's frames are scored against, and mark where each is heard.

PHRASES_PER_CLIP = 20
UNKNOWN = -1
"""The target of a pair that does not count: padding, or a clip with no times."""
FILLERS = frozenset(
    [
        "a",
        "an",
        "and",
        "are",
        "as",
        "at",
        "by",
        "for",
        "from",
        "in",
        "is",
        "it",
        "of",
        "on",
        "or",
        "some",
        "someone",
        "the",
        "to",
        "while",
        "with",
    ]
)


class Phrases:
    """A source's phrases, from which its clips get their negatives.

    No other source's will do, as nobody has listened for those in these clips.
    """

    def __init__(self, phrases: Sequence[str]) -> None:
        self._phrases = phrases
        counts = Counter(stem for phrase in phrases for stem in _stems(phrase))
        # Such as "sound" or "class", which say nothing about the meaning.
        self._common = {stem for stem, count in counts.items() if count > max(2, len(phrases) / 2)}

    def for_clip(self, events: Sequence[Event], random: np.random.RandomState) -> list[str]:
        """Return a clip's own phrases, then others that share no word with them."""
        own = [*dict.fromkeys(event.label for event in events)]
        own = [own[at] for at in sorted(random.permutation(len(own))[:PHRASES_PER_CLIP])]
        heard = {stem for event in events for stem in _stems(event.label)} - self._common
        names = {spoken(event.label) for event in events}
        tried = random.permutation(len(self._phrases))[: 2 * PHRASES_PER_CLIP]
        others = (self._phrases[at] for at in tried)
        negatives = [one for one in others if spoken(one) not in names and not heard & _stems(one)]
        return [*own, *negatives][:PHRASES_PER_CLIP]


def frame_targets(
    events: Sequence[Event], phrases: Sequence[str], seconds: float, frames: int
) -> np.ndarray:
    """Mark (frames, PHRASES_PER_CLIP) with 1 where a phrase is heard, 0 where not, or `UNKNOWN`."""
    targets = np.full((frames, PHRASES_PER_CLIP), UNKNOWN, dtype=np.int8)
    active = active_frames(events, phrases, frame_edges(seconds))[:frames]
    targets[: len(active), : len(phrases)] = active
    return targets


@lru_cache(1 << 14)
def _stems(phrase: str) -> set[str]:
    """Cut words to what their forms share: "barks" and "barking", "sneeze" and "sneezing"."""
    words = (word for word in re.findall(r"[^\W_]+", phrase.casefold()) if word not in FILLERS)
    stems = (re.sub(r"(?<=..)(ing|ie[sd]|e[sd]|[esy])$", "", word) for word in words)
    return {re.sub(r"([^\W\d])\1$", r"\1", re.sub(r"(?<=..)y$", "", stem)) for stem in stems}
