"""Endless ways through the clips of one source, from which each epoch takes a stretch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from training.data.seeding import Use, random_for

Clips = NDArray[np.int64]

BLOCKS_MIXED = 16


class Walk(Protocol):
    def take(self, start: int, count: int) -> Clips:
        """The clips at that many places, from `start` on."""


@dataclass(frozen=True)
class Shuffled:
    """One permutation after another."""

    clips: int
    seed: int
    key: tuple[int, ...] = ()
    """Sets this walk's permutations apart from the others'."""
    block: int | None = None
    """Clips that lie together on disk and are to be read at about the same time."""

    def take(self, start: int, count: int) -> Clips:
        laps = range(start // self.clips, (start + max(count, 1) - 1) // self.clips + 1)
        parts = [self._permutation(lap) for lap in laps]
        clips = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return clips[start % self.clips :][:count]

    def _permutation(self, lap: int) -> Clips:
        random = random_for(self.seed, Use.ORDER, lap, *self.key)
        if not self.block:
            return random.permutation(self.clips)
        # The blocks' bounds move too, so that no two clips are always read together.
        blocks = (np.arange(self.clips) + random.randint(self.block)) // self.block
        windows = (random.permutation(blocks[-1] + 1) // BLOCKS_MIXED)[blocks]
        return np.argsort(windows + random.rand(self.clips), kind="stable")


@dataclass(frozen=True)
class Balanced:
    """The classes take turns, and each goes through its own clips."""

    classes: Sequence[Clips]
    seed: int
    key: tuple[int, ...]

    def take(self, start: int, count: int) -> Clips:
        parts, turns = [], len(self.classes)
        for number, members in enumerate(self.classes):
            first, stop = (len(range(number, end, turns)) for end in (start, start + count))
            walk = Shuffled(len(members), self.seed, (*self.key, number))
            parts.append(members[walk.take(first, stop - first)])
        random = random_for(self.seed, Use.MIXING, start, *self.key)
        return random.permutation(np.concatenate(parts))
