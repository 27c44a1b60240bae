"""Choose the patches of a clip that a tower gets to see in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch

from open_clap.config import FrontEndConfig
from training.data.order import Order, Slot
from training.data.seeding import Use, random_for


@dataclass(frozen=True, kw_only=True)
class TokenDropping:
    """A slot alone decides what its clip keeps, so that any number of ranks drop the same."""

    front_end: FrontEndConfig
    patch_frames: int
    share: float
    until_step: int
    """From this step on, which counts from 0, all patches are kept."""
    order: Order

    def draw(self, slots: Sequence[Slot], lengths: Sequence[int]) -> dict[str, Any]:
        """Return `kept` and `kept_counts` of a `Batch`, for clips of these lengths in samples."""
        order, first = self.order, slots[0]
        step = first.epoch * order.steps_per_epoch + first.position // order.global_batch_size
        share = self.share if step < self.until_step else 0

        def patches(samples: int) -> int:
            return ceil(self.front_end.frames(samples) / self.patch_frames)

        def to_keep(count: int) -> int:
            return max(1, count - int(share * count + 1e-6))

        kept = np.full((len(slots), to_keep(patches(self.front_end.clip_samples))), -1)
        counts = [to_keep(patches(length)) for length in lengths]
        for row, slot, length, count in zip(kept, slots, lengths, counts, strict=True):
            random = random_for(order.seed, Use.TOKENS, slot.epoch, slot.position)
            row[:count] = np.sort(random.permutation(patches(length))[:count])
        return {"kept": torch.from_numpy(kept), "kept_counts": tuple(counts)}
