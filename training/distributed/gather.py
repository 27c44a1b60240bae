"""Gather rows from all ranks in a way that gradients can flow back through."""

from typing import Any

import torch
from torch import Tensor

from training.distributed.world import World


def gather_rows(rows: Tensor, world: World) -> Tensor:
    """Join every rank's (batch, ...) into (ranks * batch, ...), in rank order.

    A row's gradient is the sum of what all ranks' losses ask of it. Once the parameters' gradients
    are averaged over the ranks, that makes the gradient of the mean of their losses.
    """
    return rows if world.size == 1 else _GatherRows.apply(rows, world)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, world: World) -> Tensor:
        context.world = world
        return world.gather(rows).flatten(0, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        world = context.world
        return world.sum(gradient).chunk(world.size)[world.rank], None
