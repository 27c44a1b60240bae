"""Muon: momentum, made orthogonal (Jordan et al., 2024). Under FSDP too, it sees whole matrices.

An update is scaled to the size of AdamW's, so that one rate serves both (Liu et al., 2025).
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from training.distributed.parallel import is_sharded, own_shard, shard_like, unsharded

# Five rounds of this odd polynomial bring singular values to between about 0.7 and 1.2.
ROUNDS, LINEAR, CUBIC, QUINTIC = 5, 3.4445, -4.7750, 2.0315
ADAMW_UPDATE_SIZE = 0.2


class Muon(Optimizer):
    """The Muon optimizer, for hidden matrices.

    Like torch's fused optimizers, it heeds its attributes `grad_scale` and `found_inf`.
    """

    grad_scale: Tensor | None
    found_inf: Tensor

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike: dict[torch.Size, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None:
                    alike.setdefault(weight.shape, []).append(weight)
            for weights in alike.values():
                self._update(weights, group["lr"], group["weight_decay"], group["momentum"])

    def _update(self, weights: list[Any], rate: float, decay: float, momentum: float) -> None:
        """Update matrices of one shape as a batch, which takes no more launches than one would."""
        taken, own = 1 - self.found_inf, [own_shard(weight) for weight in weights]
        gradients = [own_shard(weight.grad) for weight in weights]
        averages = [own_shard(self.state[weight]["momentum_buffer"]) for weight in weights]
        gradient = torch.stack(gradients).masked_fill_(self.found_inf.bool(), 0)
        if self.grad_scale is not None:
            gradient /= self.grad_scale.where(taken.bool(), 1)
        average = torch.stack(averages).lerp_(gradient, (1 - momentum) * taken)
        torch._foreach_copy_(averages, average.unbind())
        # Nesterov's look ahead, written over the gradient.
        gradient.lerp_(average, momentum)
        if is_sharded(weights[0]):
            torch._foreach_copy_(gradients, gradient.unbind())
            whole = orthogonalise(torch.stack([unsharded(weight.grad) for weight in weights]))
            update = torch.stack([*map(shard_like, whole, weights)])
        else:
            update = orthogonalise(gradient)
        size = ADAMW_UPDATE_SIZE * max(weights[0].shape) ** 0.5
        torch._foreach_sub_(
            own, (rate * taken * (decay * torch.stack(own) + size * update)).unbind()
        )


def orthogonalise(matrices: Tensor) -> Tensor:
    """Keep the singular vectors of (batch, rows, columns), and bring the values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x if x.is_cpu else x.bfloat16()
    for _ in range(ROUNDS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        x = torch.baddbmm(x, polynomial, x, beta=LINEAR)
    return x.float()
