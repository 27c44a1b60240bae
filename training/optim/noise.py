"""Noise on weights and on gradients. All ranks draw the same, however the tensors are sharded."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from training.data.seeding import Use, torch_seed_for
from training.distributed.parallel import own_shard, shard_like

# Of the variance, as in Neelakantan et al., 2015.
ANNEALING_POWER = 0.55


@contextmanager
def noisy_weights(model: nn.Module, deviation: float, seed: int, step: int) -> Iterator[None]:
    """Add noise to the trained matrices and filters inside this block, and then take it away."""
    weights = [one for one in model.parameters() if one.requires_grad and one.ndim > 1]
    with torch.no_grad():
        clean = [own_shard(weight).clone() for weight in weights]
    _add_noise(weights, deviation, torch_seed_for(seed, Use.WEIGHT_NOISE, step))
    try:
        yield
    finally:
        with torch.no_grad():
            torch._foreach_copy_([*map(own_shard, weights)], clean)


def add_gradient_noise(model: nn.Module, variance: Tensor | float, seed: int, step: int) -> None:
    """Add annealed Gaussian noise to the gradients. `variance` is that of the first step."""
    deviation = (variance / (1 + step) ** ANNEALING_POWER) ** 0.5
    gradients = [one.grad for one in model.parameters() if one.grad is not None]
    _add_noise(gradients, deviation, torch_seed_for(seed, Use.GRADIENT_NOISE, step))


@torch.no_grad()
def _add_noise(tensors: Iterable[Tensor], deviation: Tensor | float, seed: int) -> None:
    random = None
    for tensor in tensors:
        random = random or torch.Generator(tensor.device).manual_seed(seed)
        noise = torch.randn(tensor.shape, generator=random, device=tensor.device)
        own_shard(tensor).add_(deviation * shard_like(noise, tensor))
