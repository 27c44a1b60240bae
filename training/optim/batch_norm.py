"""Batch norm in training: its running statistics, and statistics over all ranks' clips."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from open_clap.towers.fusion import MaskedBatchNorm
from training.distributed.gather import gather_rows
from training.distributed.world import World


def as_one_update(snapshots: Sequence[list[Tensor]]) -> list[Tensor]:
    """Join the statistics that several passes left, each of which began with the same ones."""
    stacks = (torch.stack(values) for values in zip(*snapshots, strict=True))
    return [stack.mean(0) if stack.is_floating_point() else stack.amax(0) for stack in stacks]


class RunningStatistics:
    """Copies and restores the buffers of a model's batch norms, which no optimizer looks after."""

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


class SharedBatchNorm(MaskedBatchNorm):
    """Normalises over all ranks' clips. torch's and Horovod's own need a GPU, and take no mask."""

    def __init__(self, original: nn.modules.batchnorm._BatchNorm, world: World) -> None:
        """Take over another norm's parameters and statistics, under the same names."""
        super().__init__(original.num_features, original.eps, original.momentum)
        for name, tensor in [*original.named_parameters(), *original.named_buffers()]:
            setattr(self, name, tensor)
        self.training = original.training
        self._world = world

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        return super().forward(x, x.new_ones(len(x), dtype=torch.bool) if rows is None else rows)

    @torch.compiler.disable
    def pool(self, mean: Tensor, variance: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = torch.stack([mean, variance, count.expand_as(mean)])
        means, variances, counts = gather_rows(own[None], self._world).unbind(1)
        counts = counts.detach()
        shares = counts / counts.sum(0).clamp(min=1)
        overall = (shares * means).sum(0)
        return (
            overall,
            (shares * (variances + (means - overall).square())).sum(0),
            counts[:, 0].sum(),
        )


def share_batch_norms(model: nn.Module, world: World) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            model.set_submodule(name, SharedBatchNorm(module, world))
