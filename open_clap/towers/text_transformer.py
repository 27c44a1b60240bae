"""Text towers that are trained from scratch: our own, and CLIP's."""

import torch
from torch import Tensor, nn

from open_clap.config import ModelConfig
from open_clap.towers.base import Tower, TowerOutput, pool, require_causal_pooling
from open_clap.towers.transformer import Block, Transformer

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
