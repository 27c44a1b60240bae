"""Batch norm in training: its running statistics, and statistics over all ranks' clips."""

import torch
from torch import Tensor, nn

from open_clap.towers.fusion import MaskedBatchNorm
from training.distributed.world import World, gather_rows


def share_statistics(model: nn.Module, world: World) -> None:
    """Give all ranks rank 0's running statistics, so that they evaluate and save one model."""
    norms = (one for one in model.modules() if isinstance(one, nn.modules.batchnorm._BatchNorm))
    world.copy_from_main([buffer for norm in norms for buffer in norm.buffers()])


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
