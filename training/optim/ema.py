"""An exponential moving average of the trained weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from training.distributed.parallel import own_shard
from training.optim.optimizers import NamedParameters

# Early on, the average looks back over only this share of the steps, and so forgets the start.
EARLY_SHARE = 1 / 9


class MovingAverage:
    """An exponential moving average of the trained parameters.

    Frozen weights and batch norm's statistics are not averaged: they are the model's own.
    """

    def __init__(self, parameters: NamedParameters, decay: float) -> None:
        self._parameters, self._decay = parameters, decay
        self.tensors = {name: one.detach().clone() for name, one in parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Take in the weights after the update that followed `step` earlier ones."""
        decay = min(self._decay, (1 + step) / (1 + step + 1 / EARLY_SHARE))
        torch._foreach_lerp_(*self._shards(), 1 - decay)

    @torch.no_grad()
    def restart(self) -> None:
        torch._foreach_copy_(*self._shards())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights inside this block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for average, weight in zip(*self._shards(), strict=True):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    def _shards(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        averages, weights = self.tensors.values(), self._parameters.values()
        return [*map(own_shard, averages)], [*map(own_shard, weights)]
