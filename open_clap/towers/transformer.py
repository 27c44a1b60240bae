"""Transformer layers, and the text towers that are made of them from scratch."""

import torch
from torch import Tensor, nn

from open_clap.config import ModelConfig
from open_clap.kernels.layers import attend
from open_clap.towers.base import Tower, TowerOutput, pool, require_causal_pooling
from open_clap.towers.packing import pack, unpack

# ---- The transformer encoder that the from-scratch towers use.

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


# ---- A from-scratch text tower, over bytes or any tokenizer's ids.


class TextTransformer(Tower):
    graphable = packs = True

    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.dim = config.text_width
        self.pooling = config.text_pooling
        self.embedding = nn.Embedding(vocabulary_size, self.dim)
        self.transformer = Transformer(self.dim, config.text_depth, config.text_heads)

    def blocks(self) -> list[nn.Module]:
        return list(self.transformer.blocks)

    def forward(self, ids: Tensor, mask: Tensor, layout: Tensor | None = None) -> TowerOutput:
        tokens = self.transformer(self.embedding(ids), mask, layout)
        return TowerOutput(tokens, mask, pool(tokens, mask, self.pooling))


# ---- CLIP's text tower: a causal transformer with learned positions (Radford et al., 2021).


class QuickGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * (1.702 * x).sigmoid()


class ClipText(Tower):
    graphable = True

    def __init__(self, config: ModelConfig, vocabulary_size: int) -> None:
        super().__init__()
        self.dim = config.text_width
        self.pooling = "last" if config.text_pooling == "auto" else config.text_pooling
        require_causal_pooling(config)
        self.embedding = nn.Embedding(vocabulary_size, self.dim)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = nn.Parameter(0.01 * torch.randn(config.text_max_length, self.dim))
        activation = QuickGELU if config.force_quick_gelu else nn.GELU
        self.layers = nn.ModuleList(
            Block(self.dim, config.text_heads, activation) for _ in range(config.text_depth)
        )
        self.norm = nn.LayerNorm(self.dim)
        # The layers that write to the residual stream start smaller the more of them there are.
        residual = (2 * config.text_depth) ** -0.5
        scales = {"qkv": 1, "attention_out": residual, "mlp.0": 0.5**0.5, "mlp.2": residual}
        for layer in self.layers:
            for name, scale in scales.items():
                nn.init.normal_(layer.get_parameter(f"{name}.weight"), std=scale * self.dim**-0.5)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def forward(self, ids: Tensor, mask: Tensor) -> TowerOutput:
        size = ids.shape[1]
        x = self.embedding(ids) + self.positions[:size]
        # Padding comes last, so hiding the future hides it too.
        bias = x.new_full((1, 1, size, size), -torch.inf).triu(1)
        for layer in self.layers:
            x = layer(x, bias)
        tokens = self.norm(x)
        return TowerOutput(tokens, mask, pool(tokens, mask, self.pooling))
