"""The transformer encoder that the from-scratch towers use."""

import torch
from torch import Tensor, nn

from open_clap.kernels.attention import attend


class Transformer(nn.Module):
    """Sinusoidal positions, which fit any length, then pre-norm blocks with no dropout."""

    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Encode x (batch, tokens, dim), attending only where the mask (batch, tokens) is True."""
        x = x + sinusoids(x.shape[1], x.shape[2], x.device)
        bias = torch.where(mask, 0.0, -torch.inf)[:, None, None]
        for block in self.blocks:
            x = block(x, bias)
        return self.norm(x)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, activation: type[nn.Module] = nn.GELU) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = mlp(width, activation)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (batch, heads, tokens, head_dim)
        x = x + self.attention_out(attend(query, key, value, bias).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def mlp(width: int, activation: type[nn.Module] = nn.GELU) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 4 * width), activation(), nn.Linear(4 * width, width))


def sinusoids(tokens: int, dim: int, device: torch.device) -> Tensor:
    """Position codes (tokens, dim), with periods from 2π to about 10,000 times that."""
    rates = 10_000 ** -(torch.arange(0, dim, 2, device=device) / dim)
    angles = torch.arange(tokens, device=device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :dim]
