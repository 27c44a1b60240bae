"""What every tower is, and what it returns."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class TowerOutput(NamedTuple):
    tokens: Tensor
    """(batch, tokens, dim)."""
    mask: Tensor
    """(batch, tokens), False at padding."""
    pooled: Tensor
    """(batch, dim)."""


class Tower(nn.Module):
    """An encoder.

    An audio tower takes log-mels (batch, frames, mels) in dB, the mask (batch, frames) of their
    real frames, and SpecAugment's stripes or None. A text tower takes token ids (batch, tokens)
    and their mask. Both return a `TowerOutput`.
    """

    dim: int
    """Channels of the output."""
    fixed_length: bool = False
    """Whether every input must have the full length. If not, padding must change nothing."""

    def blocks(self) -> list[nn.Module]:
        """The repeated layers, which are the units of compiling."""
        raise NotImplementedError


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """Turn lengths (batch,) into a mask (batch, size) that is False at padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def masked_mean(tokens: Tensor, mask: Tensor) -> Tensor:
    """Average (batch, tokens, dim) over the tokens where the mask (batch, tokens) is True."""
    return tokens.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
