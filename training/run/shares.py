"""Each training source's share of the samples, and their mean loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from training.distributed.world import World


class Shares:
    def __init__(self, names: Sequence[str], world: World) -> None:
        self._names, self._world = names, world
        self._sums = torch.zeros(2, len(names), device=world.device)

    def record(self, sources: Tensor | None, losses: Tensor) -> None:
        """Add this rank's (batch,) sources and losses, on the device."""
        if sources is not None and len(self._names) > 1:
            finite = losses.isfinite()
            self._sums.index_add_(
                1, sources, torch.stack([finite.float(), losses.where(finite, 0)])
            )

    def report(self) -> dict[str, float]:
        """The figures since the last report, over all ranks. Called on every rank."""
        if len(self._names) == 1:
            return {}
        counts, losses = self._world.mean(self._sums).tolist()
        self._sums.zero_()
        scalars = {}
        for name, count, loss in zip(self._names, counts, losses, strict=True):
            scalars[f"share/{name}"] = count / (sum(counts) or 1)
            scalars |= {f"loss/{name}": loss / count} if count else {}
        return scalars
