"""Buffers in training: undoing a pass's changes to them, and batch norm over all ranks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from open_clap.towers.fusion import MaskedBatchNorm
from training.distributed.world import World, gather_rows

# ---- Undo what a forward pass does to buffers, such as batch norm's statistics or a queue.

Snapshot = list[Any]
"""A copy of each buffer, or None for one that is not set."""


class Buffers:
    """Copies and restores modules' buffers, which no optimizer looks after.

    They are found by name each time, so a module may also assign a new tensor to one.
    """

    def __init__(self, modules: Iterable[nn.Module], only_saved: bool = True) -> None:
        """With `only_saved`, leave out those with `persistent=False`: a tower's constants."""
        self._places = [
            (module._buffers, name)
            for module in modules
            for name in module._buffers
            if not (only_saved and name in module._non_persistent_buffers_set)
        ]

    def snapshot(self) -> Snapshot:
        buffers = (owner[name] for owner, name in self._places)
        return [None if one is None else one.detach().clone() for one in buffers]

    @torch.no_grad()
    def restore(self, snapshot: Snapshot, only_if: Tensor | None = None) -> None:
        """Put the values back. `only_if` is read on the device, unless a shape has changed."""
        for (owner, name), before in zip(self._places, snapshot, strict=True):
            now = owner[name]
            # An expanded tensor cannot be written.
            if now is None or not _is_alike(now, before) or 0 in now.stride():
                if now is not before and (only_if is None or only_if):
                    owner[name] = before
            elif only_if is None:
                now.copy_(before)
            else:
                torch.where(only_if, before, now, out=now)


def as_one_update(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Join the buffers that several passes left, each of which began with the same ones."""
    return [_joined(values) for values in zip(*snapshots, strict=True)]


def _joined(values: Sequence[Any]) -> Tensor | None:
    if not all(_is_alike(one, values[0]) for one in values):
        return values[-1]
    if not (stack := torch.stack([*values])).is_floating_point():
        return stack[-1] if stack.is_complex() else stack.amax(0)
    # The mean of equal numbers may be rounded to another.
    return torch.where((stack == stack[0]).all(0), stack[0], stack.mean(0))


def _is_alike(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return False
    return (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)


# ---- Batch norm in training: its running statistics, and statistics over all ranks' clips.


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
