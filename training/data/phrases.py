"""Choose the phrases that a clip's frames are scored against, and mark where each is heard."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from open_clap.events import Event, active_frames, frame_edges
from training.data.classes import spoken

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
