"""Gather rows from all ranks in a way that gradients can flow back through."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from training.distributed.world import World


def gather_rows(rows: Tensor, world: World) -> Tensor:
    """Join every rank's (batch, ...) into (ranks * batch, ...), in rank order.

    A row's gradient is the sum of what all ranks' losses ask of it. Averaged by DDP, that makes
    the gradient of the mean of their losses.
    """
    return rows if world.size == 1 else _GatherRows.apply(rows, world)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, world: World) -> Tensor:
        context.world = world
        gathered = rows.new_empty(world.size, *rows.shape)
        dist.all_gather(list(gathered), rows.contiguous())
        return gathered.flatten(0, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(context.world.size)[context.world.rank], None
