"""A clip's events in training: kept in step with its audio, and turned into targets for frames."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from torch import Tensor

from open_clap.audio.fit import Clip, filled
from open_clap.audio.frames import read_header
from open_clap.audio.recording import Recording
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError
from open_clap.events import Event, active_frames, frame_edges, merge_events
from training.data.captions import spoken
from training.data.clip_reader import ClipReader
from training.data.source import LOG_MEL_SUFFIX, Item, Samples

# ---- Keep a training clip's events in step with its audio, through crops, filling and speed.


def read_timed(reader: ClipReader, item: Item, place: float) -> tuple[Tensor, list[Event]]:
    """Read a crop of at most a clip, unfilled, with the events in it. `place` is in [0, 1).

    The crop is chosen before decoding, so that its start is known whatever the file's header says.
    """
    config, audio, start = reader.front_end, item.audio, 0.0
    if item.suffix == LOG_MEL_SUFFIX:
        raise AudioError(f"{item.id}: a clip with events needs its audio, and not log-mels")
    if isinstance(audio, Samples):
        first = int(place * max(len(audio.waveform) - config.clip_seconds * audio.rate, 0))
        start, audio = first / audio.rate, audio._replace(waveform=audio.waveform[first:])
    elif (spare := _seconds(reader, item) - config.clip_seconds) > 0:
        start = round(place * spare, 2)
        end = min(audio.start + start + config.clip_seconds, audio.end or float("inf"))
        # No other crop will be the same one.
        audio, reader = (
            replace(audio, start=audio.start + start, end=end),
            replace(reader, cache=None),
        )
    samples = reader.unfilled.read(item._replace(audio=audio), [0]).in_floats().audio
    events = item.annotations.events or ()
    return samples, within(events, start, len(samples) / config.sample_rate)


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


def within(events: Iterable[Event], start: float, seconds: float) -> list[Event]:
    """Cut events to the `seconds` from `start` on, and count their times from there."""
    moved = (
        one._replace(onset=max(one.onset - start, 0), offset=min(one.offset - start, seconds))
        for one in events
    )
    return [one for one in moved if one.onset < one.offset]


def _seconds(reader: ClipReader, item: Item) -> float:
    """Return a file's length. One whose header does not say is decoded to find out."""
    audio, rate = item.audio, reader.front_end.sample_rate
    assert not isinstance(audio, Samples)
    in_time = partial(reader.deadline.run, name=audio.name)
    stated = in_time(partial(read_header, audio)).seconds
    return stated or in_time(partial(Recording.open, audio, rate)).length / rate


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
