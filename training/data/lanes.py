"""The order of a run on remote shards, of which only a few can be at hand at a time.

An epoch is a matrix, with a row for each step and a column for each place in the global batch.
The shards are shuffled, each within itself too, and laid end to end. That line is cut into lanes,
and each lane fills a few neighbouring columns from top to bottom. A node's ranks have neighbouring
columns, so it needs only its own lanes' shards, however many nodes there are.

Any part of the matrix follows from the seed by arithmetic, so an epoch is never held in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from training.data.order import BATCHES_SORTED_TOGETHER, MIXUP_ALPHA, Clips, Order, Slot
from training.data.seeding import Use, random_for

# By default, shards with this many clips are open at once: 64 of LAION's, or some 30 GB.
WINDOW_CLIPS = 32768
# But at least this many are, and beyond those at most this share of a source's.
FEWEST_LANES, MOST_OPEN = 8, 0.2
STEPS_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True, eq=False)
class LaneOrder(Order):
    shard_sizes: Sequence[Clips | None]
    """For each source, the clips in each of its shards; None if it is on a disk."""
    window: int | None = None
    """The clips in the shards that are open at once."""
    seconds_of: Callable[[Clips], NDArray[np.float32]] | None = None
    """To batch similar ones together: gives clips' lengths."""

    def batches(self, steps: range, rank: int = 0, ranks: int = 1) -> Iterator[list[Slot]]:
        size = self.global_batch_size
        own = np.arange(rank * size // ranks, (rank + 1) * size // ranks)
        bands = np.searchsorted(self.bands, own, "right") - 1
        # A partner comes from the next band or the one before, which the same node has.
        others = np.where((bands ^ 1) < len(self.bands) - 1, bands ^ 1, bands - 1)
        needed = np.concatenate([bands, others]) if self.mixup else bands
        wanted, at_once = range(needed.min(), needed.max() + 1), self.steps_at_once
        left = self.bands[wanted.start]
        for step in steps:
            epoch, row = divmod(step, self.steps_per_epoch)
            if step == steps.start or row % at_once == 0:
                top = row - row % at_once
                rows = range(top, min(top + at_once, self.steps_per_epoch))
                block = np.hstack([self.clips_in(epoch, band, rows) for band in wanted])
            first, clips = row * size, block[row - top].tolist()
            slots = [Slot(epoch, first + at, clips[at - left]) for at in own.tolist()]
            if self.mixup:
                random = random_for(self.seed, Use.MIXUP, epoch, first)
                places, weights = random.rand(size), random.beta(MIXUP_ALPHA, MIXUP_ALPHA, size)
                partners = self.bands[others] + places[own] * np.diff(self.bands)[others]
                slots = [
                    slot._replace(partner=Slot(epoch, first + at, clips[at - left]), weight=weight)
                    for slot, at, weight in zip(
                        slots, partners.astype(int).tolist(), weights[own].tolist(), strict=True
                    )
                ]
            yield slots

    @cached_property
    def bands(self) -> Clips:
        """The bounds of the groups of columns. Each has a lane or more of every source."""
        lanes = [count for count in self._wanted_lanes if count]
        most = max(lanes) // len(lanes)
        # So that the usual numbers of nodes divide them.
        most -= most % (8 if most >= 16 else 4 if most >= 4 else 1)
        count = min(max(most, 2), self.global_batch_size)
        return np.arange(count + 1) * self.global_batch_size // count

    @cached_property
    def lanes(self) -> list[int]:
        """For each source, its lanes in one band."""
        return [max(1, round(count / (len(self.bands) - 1))) for count in self._wanted_lanes]

    @cached_property
    def steps_in_a_shard(self) -> int:
        """About how long a shard stays open."""
        pairs = zip(self.shard_sizes, self.lanes, strict=True)
        clips = sum(lanes * sizes.mean() for sizes, lanes in pairs if sizes is not None)
        return int(clips * (len(self.bands) - 1) / self.global_batch_size) + 1

    @property
    def steps_at_once(self) -> int:
        """How many steps are planned, and sorted by length, together."""
        if self.seconds_of is None:
            return STEPS_AT_ONCE
        return min(max(self.steps_in_a_shard // 2, 4), BATCHES_SORTED_TOGETHER)

    def clips_in(self, epoch: int, band: int, rows: range) -> Clips:
        """Return the clips (rows, the band's columns) of a part of an epoch."""
        left, right = self.bands[band : band + 2].tolist()
        cells = np.arange(rows.start * (right - left), rows.stop * (right - left))
        clips, free = np.empty_like(cells), np.arange(len(cells))
        total = self.steps_per_epoch * (right - left)
        random = random_for(self.seed, Use.MIXING, epoch, band)
        # Each source takes cells at even distances, out of those that the earlier ones left.
        bounds = zip(self._drawn_before(left), self._drawn_before(right), strict=True)
        for source, (start, stop) in enumerate(bounds):
            if count := stop - start:
                phase, salt = random.randint(total), random.randint(2**31)
                drawn = (cells * count + phase) // total
                is_own = ((cells + 1) * count + phase) // total > drawn
                places = start + _in_lanes(drawn[is_own], count, self.lanes[source], band, salt)
                clips[free[is_own]] = sum(self.sizes[:source]) + self._at(source, epoch, places)
                free, cells, total = free[~is_own], (cells - drawn)[~is_own], total - count
        if self.seconds_of is None:
            return clips.reshape(len(rows), -1)
        # Every band puts its shortest clips into the same row, and so on up.
        batches = np.sort(np.argsort(self.seconds_of(clips), kind="stable").reshape(len(rows), -1))
        return clips[random_for(self.seed, Use.LENGTHS, epoch, rows.start).permutation(batches)]

    @cached_property
    def _wanted_lanes(self) -> list[int]:
        found = []
        for sizes, count in zip(self.shard_sizes, self.counts, strict=True):
            if sizes is None:
                found.append(0)
                continue
            lanes = (self.window or WINDOW_CLIPS) * count / sum(self.counts) / sizes.mean()
            if not self.window:
                lanes = max(min(lanes, MOST_OPEN * len(sizes)), FEWEST_LANES)
            found.append(min(max(round(lanes), 1), len(sizes)))
        return found

    def _drawn_before(self, column: int) -> list[int]:
        """Count each source's clips in all of an epoch's columns before this one."""
        cells, found = column * self.steps_per_epoch, []
        total = self.global_batch_size * self.steps_per_epoch
        for count in self.counts:
            count = min(count, total)
            found.append(count and cells * count // total)
            cells, total = cells - found[-1], total - count
        return found

    def first_of(self, source: int, epoch: int) -> int:
        """Under weights, a source goes on from where the last epoch left it."""
        return epoch * (self.counts if self.weights else self.sizes)[source]

    def _at(self, source: int, epoch: int, places: Clips) -> Clips:
        """Return the clips at these places of a source's line for an epoch."""
        if self.shard_sizes[source] is None:
            return _on_disk(self, epoch)[source][places]
        laps, places = np.divmod(self.first_of(source, epoch) + places, self.sizes[source])
        clips = np.empty_like(places)
        for lap in np.unique(laps).tolist():
            shards, bounds, starts = _shuffled_shards(self, source, lap)
            turns = np.where(laps == lap, np.searchsorted(bounds, places, "right") - 1, -1)
            for turn in np.unique(turns[turns >= 0]).tolist():
                shard, is_its = int(shards[turn]), turns == turn
                within = _shuffled_clips(self, source, lap, shard, bounds[turn + 1] - bounds[turn])
                clips[is_its] = starts[shard] + within[places[is_its] - bounds[turn]]
        return clips


def _in_lanes(drawn: Clips, count: int, lanes: int, band: int, salt: int) -> Clips:
    """Find where a band's n-th clips lie among its `count`, as its lanes take turns."""
    length, longer = divmod(count, lanes)
    rounds = drawn // lanes
    lane = (drawn + np.where(rounds < length, rounds * salt >> 16, 0)) % lanes
    # Every other lane runs backwards, so two that share a shard need it at the same time.
    rounds = np.where((band * lanes + lane) % 2, length + (lane < longer) - 1 - rounds, rounds)
    return lane * length + np.minimum(lane, longer) + rounds


@lru_cache(maxsize=1)
def _on_disk(order: LaneOrder, epoch: int) -> dict[int, Clips]:
    return {
        source: order.walk(source).take(order.first_of(source, epoch), order.counts[source])
        for source, sizes in enumerate(order.shard_sizes)
        if sizes is None
    }


@lru_cache(maxsize=64)
def _shuffled_shards(order: LaneOrder, source: int, lap: int) -> tuple[Clips, Clips, Clips]:
    """Return the shards in a lap's order, their bounds in it, and each one's first clip.

    Those that are open together come from all over the source, which may be sorted by class.
    """
    sizes = np.asarray(order.shard_sizes[source])
    random, count = random_for(order.seed, Use.STREAM, lap, source), len(sizes)
    # The source is cut into as many parts as there are lanes, and each turn takes one from each.
    parts = np.arange(count) * min(order.lanes[source] * (len(order.bands) - 1), count) // count
    firsts, ends = np.searchsorted(parts, parts), np.searchsorted(parts, parts, "right")
    turns = np.where(parts % 2, ends - 1 - np.arange(count), np.arange(count) - firsts)
    within = (np.argsort(parts + random.rand(count)) + random.randint(count)) % count
    shards = np.empty(count, np.int64)
    shards[np.argsort(turns + random.rand(count))] = within[np.argsort(turns + random.rand(count))]
    return shards, np.cumsum(np.append(0, sizes[shards])), np.cumsum(sizes) - sizes


@lru_cache(maxsize=512)
def _shuffled_clips(order: LaneOrder, source: int, lap: int, shard: int, size: int) -> Clips:
    return random_for(order.seed, Use.STREAM, lap, source, shard).permutation(size)
