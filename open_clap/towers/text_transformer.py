"""A from-scratch text tower, over bytes or any tokenizer's ids."""

from torch import Tensor, nn

from open_clap.config import ModelConfig
from open_clap.towers.base import Tower, TowerOutput, pool
from open_clap.towers.transformer import Transformer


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
