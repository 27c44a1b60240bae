"""Batch norm's running statistics: the model's only state that no optimizer looks after."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from training.distributed.world import World


def as_one_update(snapshots: Sequence[list[Tensor]]) -> list[Tensor]:
    """Join the statistics that several passes left, each of which began with the same ones."""
    stacks = (torch.stack(values) for values in zip(*snapshots, strict=True))
    return [stack.mean(0) if stack.is_floating_point() else stack.amax(0) for stack in stacks]


class RunningStatistics:
    def __init__(self, model: nn.Module) -> None:
        self._buffers = [
            buffer
            for module in model.modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
            for buffer in module.buffers()
        ]

    def snapshot(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self._buffers]

    def restore(self, snapshot: list[Tensor]) -> None:
        for buffer, value in zip(self._buffers, snapshot, strict=True):
            buffer.copy_(value)

    def restore_if(self, condition: Tensor, snapshot: list[Tensor]) -> None:
        """Undo a forward pass, deciding on the device: a NaN here would stay for good."""
        for buffer, before in zip(self._buffers, snapshot, strict=True):
            torch.where(condition, before, buffer, out=buffer)

    def share(self, world: World) -> None:
        """Give all ranks the statistics of rank 0, so that they evaluate and save one model."""
        world.copy_from_main(self._buffers)
