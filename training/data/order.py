"""The one stream of samples that all ranks and workers take slices of."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from training.seeding import Use, random_for


class Slot(NamedTuple):
    """A place in the stream, and the clip that sits there."""

    epoch: int
    position: int
    clip: int


@dataclass(frozen=True, kw_only=True)
class Order:
    """Each epoch is a new permutation of the clips, less those that do not fill a last batch."""

    clips: int
    global_batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return self.clips // self.global_batch_size

    def batches(self, steps: range, rank: int = 0, ranks: int = 1) -> Iterator[list[Slot]]:
        """Yield one rank's share of each of these steps, which count from 0."""
        share = self.global_batch_size // ranks
        for step in steps:
            epoch, batch = divmod(step, self.steps_per_epoch)
            if step == steps.start or batch == 0:
                permutation = random_for(self.seed, Use.ORDER, epoch).permutation(self.clips)
            start = batch * self.global_batch_size + rank * share
            yield [Slot(epoch, p, int(permutation[p])) for p in range(start, start + share)]
