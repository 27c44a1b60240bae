"""Find clips whose embeddings are nearly the same."""

import numpy as np
import torch

from training.distributed.world import World

AT_ONCE = 2048


def nearest(
    clips: np.ndarray, others: np.ndarray | None, least: float, world: World
) -> dict[int, int]:
    """Map each clip to its nearest other one, if their cosine is at least `least`.

    Called on every rank. All pairs are compared, a block at a time.

    Args:
        clips: (clips, dim), each row of unit length.
        others: like `clips`. With None, each clip is compared with those before it.
    """
    found: dict[int, int] = {}
    among, turn = clips if others is None else others, AT_ONCE * world.size
    for first in range(world.rank * AT_ONCE, -(-len(clips) // turn) * turn, turn):
        own = torch.from_numpy(clips[first : first + AT_ONCE]).to(world.device)
        best, places = own.new_full([len(own)], -1), own.new_zeros(len(own), dtype=torch.long)
        for start in range(
            0, (first + 1 if others is None else len(among)) if len(own) else 0, AT_ONCE
        ):
            with torch.autocast(world.device.type, enabled=False):
                cosines = own @ torch.from_numpy(among[start : start + AT_ONCE]).to(world.device).T
            if others is None and start == first:
                cosines.masked_fill_(torch.ones_like(cosines, dtype=torch.bool).triu(), -1)
            values, columns = cosines.max(1)
            places, best = torch.where(values > best, start + columns, places), best.maximum(values)
        rows = (best >= least).nonzero()[:, 0]
        found |= zip((first + rows).tolist(), places[rows].tolist(), strict=True)
        world.agree()
    return {clip: other for some in world.gather_objects(found) for clip, other in some.items()}
