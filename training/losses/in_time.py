"""The loss terms that teach a model when sounds happen, and in which order."""

from torch import Tensor
from torch.nn import functional as F

from training.data.phrases import UNKNOWN
from training.losses.pairs import Pairs
from training.settings.methods import LossConfig


class FramePhrase:
    """A sigmoid loss over each pair of a clip's frames and phrases. A clip with no times adds 0."""

    reads = ("frames",)

    def __call__(self, pairs: Pairs, config: LossConfig) -> Tensor:
        logits, targets = pairs.frame_logits, pairs.frame_targets
        assert logits is not None and targets is not None
        known = targets != UNKNOWN
        losses = F.binary_cross_entropy_with_logits(
            logits, targets.relu().float(), reduction="none"
        )
        return (losses * known).sum((1, 2)) / known.sum((1, 2)).clamp(min=1)


class Order:
    """A clip must match its caption better than that with its events swapped (Yuan et al., 2024).

    A clip whose caption tells no order adds 0.
    """

    reads = ("swapped",)

    def __call__(self, pairs: Pairs, config: LossConfig) -> Tensor:
        audio, text, scale = pairs.embeddings
        assert pairs.swapped is not None and pairs.has_swapped is not None
        lead = scale[:, 0] * (audio * (text - pairs.swapped)).sum(1)
        return F.softplus(-lead) * pairs.has_swapped
