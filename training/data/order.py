"""The order of the training clips: which sits at each place of each epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from training.data.seeding import Use, random_for

Clips = NDArray[np.int64]

BLOCKS_MIXED = 16
BATCHES_SORTED_TOGETHER = 50
MIXUP_ALPHA = 0.5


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


class Slot(NamedTuple):
    """A place in the stream, and the clip that sits there."""

    epoch: int
    position: int
    clip: int
    """Counted through the sources, end to end."""
    partner: "Slot | None" = None
    """Under mixup, another place of the same global batch."""
    weight: float = 1.0
    """This clip's share of the mixture."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Order:
    """Says which clip comes at each place of each epoch.

    An epoch has as many places as there are clips, less those that do not fill a last batch.

    Without weights or classes, it is a new permutation of the clips.
    """

    sizes: Sequence[int]
    global_batch_size: int
    seed: int
    block: int | None = None
    weights: Sequence[float] | None = None
    """The sources' shares of an epoch, in any unit."""
    classes: Sequence[Sequence[Clips]] | None = None
    """To balance them: for each source, the clips of each of its classes."""
    seconds: NDArray[np.float32] | None = None
    """To batch similar ones together: each clip's length."""
    mixup: bool = False

    @property
    def clips(self) -> int:
        return sum(self.sizes)

    @property
    def steps_per_epoch(self) -> int:
        return self.clips // self.global_batch_size

    @cached_property
    def counts(self) -> list[int]:
        """Each source's places in an epoch."""
        shares = np.array(self.weights or self.sizes, dtype=float)
        bounds = np.cumsum(shares) / shares.sum()
        places = self.steps_per_epoch * self.global_batch_size
        counts = np.diff(np.round(bounds * places).astype(int), prepend=0)
        # Even the smallest share gets a place, at the cost of the largest.
        lacking = counts == 0
        counts[counts.argmax()] -= lacking.sum()
        return (counts + lacking).clip(min=0).tolist()

    def batches(self, steps: range, rank: int = 0, ranks: int = 1) -> Iterator[list[Slot]]:
        """Yield one rank's share of each of these steps, which count from 0."""
        share = self.global_batch_size // ranks
        for step in steps:
            epoch, batch = divmod(step, self.steps_per_epoch)
            if step == steps.start or batch == 0:
                clips = self._epoch(epoch)
            first = batch * self.global_batch_size
            own = range(first + rank * share, first + (rank + 1) * share)
            slots = [Slot(epoch, position, int(clips[position])) for position in own]
            yield self._with_partners(slots, clips, first) if self.mixup else slots

    def _with_partners(self, slots: list[Slot], clips: Clips, first: int) -> list[Slot]:
        """Give each slot a partner for mixup.

        They are drawn for the whole global batch, which starts at `first`, and so alike on any
        rank.
        """
        size, epoch = self.global_batch_size, slots[0].epoch
        random = random_for(self.seed, Use.MIXUP, epoch, first)
        partners = first + (np.arange(size) + random.randint(1, size, size)) % size
        weights = random.beta(MIXUP_ALPHA, MIXUP_ALPHA, size)
        mixed = []
        for slot in slots:
            other, weight = int(partners[slot.position - first]), weights[slot.position - first]
            partner = Slot(epoch, other, int(clips[other]))
            mixed.append(slot._replace(partner=partner, weight=float(weight)))
        return mixed

    def _epoch(self, epoch: int) -> Clips:
        places = self.steps_per_epoch * self.global_batch_size
        if self.weights or self.classes:
            clips = self._mixed(epoch, places)
        else:
            clips = Shuffled(self.clips, self.seed, (), self.block).take(epoch * self.clips, places)
        return clips if self.seconds is None else self._by_length(clips, self.seconds, epoch)

    def _mixed(self, epoch: int, places: int) -> Clips:
        """Draw from several sources by their weights.

        Each source goes on from where the last epoch left it, so that all of it is reached.
        """
        random, counts = random_for(self.seed, Use.MIXING, epoch), self.counts
        sources = random.permutation(np.repeat(np.arange(len(counts)), counts))
        clips = np.empty(len(sources), dtype=np.int64)
        for source, count in enumerate(counts):
            taken = self.walk(source).take(epoch * count, count)
            clips[sources == source] = sum(self.sizes[:source]) + taken
        return clips[:places]

    def walk(self, source: int) -> Walk:
        if self.classes:
            return Balanced(self.classes[source], self.seed, (source,))
        return Shuffled(self.sizes[source], self.seed, (source,), self.block)

    def _by_length(self, clips: Clips, seconds: NDArray[np.float32], epoch: int) -> Clips:
        random, size = random_for(self.seed, Use.LENGTHS, epoch), self.global_batch_size
        parts = []
        for start in range(0, len(clips), BATCHES_SORTED_TOGETHER * size):
            some = clips[start : start + BATCHES_SORTED_TOGETHER * size]
            # Within a batch the order stays random, so that no rank gets all the longest clips.
            batches = np.sort(np.argsort(seconds[some], kind="stable").reshape(-1, size))
            parts.append(some[random.permutation(batches)].ravel())
        return np.concatenate(parts)
