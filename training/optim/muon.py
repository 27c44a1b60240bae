"""Muon: momentum, made orthogonal (Jordan et al., 2024). Under FSDP too, it sees whole matrices.

An update is scaled to the size of AdamW's, so that one rate serves both (Liu et al., 2025).
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from training.distributed.sharded import own_shard, shard_like, unsharded

# Five rounds of this odd polynomial bring singular values to between about 0.7 and 1.2.
ROUNDS, LINEAR, CUBIC, QUINTIC = 5, 3.4445, -4.7750, 2.0315
ADAMW_UPDATE_SIZE = 0.2


class Muon(Optimizer):
    """Like torch's fused optimizers, it heeds its attributes `grad_scale` and `found_inf`."""

    grad_scale: Tensor | None
    found_inf: Tensor

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group["lr"], group["weight_decay"], group["momentum"])

    def _update(self, weight: Tensor, rate: float, decay: float, momentum: float) -> None:
        taken, average = 1 - self.found_inf, self.state[weight]["momentum_buffer"]
        gradient = own_shard(weight.grad).masked_fill_(self.found_inf.bool(), 0)
        if self.grad_scale is not None:
            gradient /= self.grad_scale.where(taken.bool(), 1)
        own_shard(average).lerp_(gradient, (1 - momentum) * taken)
        # Nesterov's look ahead, written over the gradient.
        gradient.lerp_(own_shard(average), momentum)
        update = shard_like(orthogonalise(unsharded(weight.grad)), weight)
        own = own_shard(weight)
        own -= rate * taken * (decay * own + ADAMW_UPDATE_SIZE * max(weight.shape) ** 0.5 * update)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Keep a matrix's singular vectors, and bring its singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    x = x if x.is_cpu else x.bfloat16()
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return x.float()
