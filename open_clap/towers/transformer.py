"""The transformer encoder that the from-scratch towers use."""

import torch
from torch import Tensor, nn

from open_clap.kernels.layers import attend
from open_clap.towers.packing import pack, unpack

# Clips have some hundreds of tokens, so slower turns would go unused.
ROTARY_BASE = 1000


class Transformer(nn.Module):
    """Sinusoidal positions, which fit any length, then pre-norm blocks with no dropout."""

    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor, layout: Tensor | None = None) -> Tensor:
        """Encode x (batch, tokens, dim), attending only where the mask (batch, tokens) is True.

        With a layout from `packing.lay_out`, the padding is not computed.
        """
        x = x + sinusoids(x.shape[1], x.shape[2], x.device)
        x, visible = (x, mask[:, None, None]) if layout is None else pack(x, layout)
        bias = torch.where(visible, 0.0, -torch.inf)
        for block in self.blocks:
            x = block(x, bias)
        return self.norm(x) if layout is None else unpack(self.norm(x), layout, *mask.shape)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, activation: type[nn.Module] = nn.GELU) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = mlp(width, activation)

    def forward(self, x: Tensor, bias: Tensor, turns: Tensor | None = None) -> Tensor:
        """Encode x (batch, tokens, dim). With `turns` from `rotation`, positions are rotary."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (batch, heads, tokens, head_dim)
        if turns is not None:
            query, key = _rotated(query, turns), _rotated(key, turns)
        x = x + self.attention_out(attend(query, key, value, bias).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def mlp(width: int, activation: type[nn.Module] = nn.GELU) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 4 * width), activation(), nn.Linear(4 * width, width))


def sinusoids(tokens: int, dim: int, device: torch.device) -> Tensor:
    """Position codes (tokens, dim), with periods from 2π to about 10,000 times that."""
    rates = 10_000 ** -(torch.arange(0, dim, 2, device=device) / dim)
    angles = torch.arange(tokens, device=device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :dim]


def rotation(positions: Tensor, head_dim: int) -> Tensor:
    """Compute rotary codes (2, batch, 1, tokens, head_dim) of positions (batch, tokens).

    Channel i turns together with channel i + head_dim / 2 (Su et al., 2021).
    """
    rates = ROTARY_BASE ** -(torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, None, :, None] * rates
    cosines, sines = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cosines, cosines], 3), torch.cat([-sines, sines], 3)])


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    return torch.addcmul(x * turns[0], x.roll(x.shape[3] // 2, 3), turns[1]).to(x.dtype)
