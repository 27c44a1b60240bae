"""SigLIP: each clip and caption is a pair or not, whatever the others are (Zhai et al., 2023)."""

from torch import Tensor
from torch.nn import functional as F

from training.losses.pairs import Pairs, hardness
from training.settings.methods import LossConfig


def sigmoid_loss(pairs: Pairs, config: LossConfig) -> Tensor:
    """Add up, for each clip, its binary cross-entropies with all captions."""
    (audio, text, scale), bias = pairs.embeddings, pairs.bias
    assert bias is not None

    def score(rows: slice, own: slice) -> Tensor:
        logits = scale[own] * audio[rows] @ text.T + bias[own]
        targets, negatives = pairs.matches(rows)
        counts = hardness(logits, negatives, config.hard_negatives) + (targets > 0)
        return F.binary_cross_entropy_with_logits(logits, targets, counts, reduction="none").sum(1)

    return pairs.in_tiles(score)
