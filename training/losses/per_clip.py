"""The loss terms that score each clip alone: from its tokens, its frames or its order."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.errors import InputError
from open_clap.model import CLAP
from open_clap.towers.transformer import Transformer, sinusoids
from training.data.augment.events import UNKNOWN
from training.losses.pairs import Pairs
from training.settings.methods import LossConfig

# ---- The loss terms that get more out of each pair from its audio tokens.
# Each has a small transformer of its own, which is trained with the model and not exported with it.

HEAD_DIM = 32


class _WithTransformer(nn.Module):
    per_clip = True

    def __init__(self, width: int = 128, depth: int = 1) -> None:
        super().__init__()
        if not all(type(one) is int and one > 0 for one in (width, depth)) or width % HEAD_DIM:
            raise InputError(
                f"a loss term's width must be a multiple of {HEAD_DIM}, and its depth at least 1; "
                f"got {width!r} and {depth!r}"
            )
        self.width, self.depth, self.heads = width, depth, width // HEAD_DIM


class SelfDistillation(_WithTransformer):
    """From the kept tokens, predict what the model's moving average gives at the dropped ones.

    The average hears the whole clip. A clip that has no dropped token adds 0.
    """

    reads = ("ema_tokens",)

    def build(self, model: CLAP) -> None:
        dim = model.audio_tower.dim
        self.narrow, self.widen = nn.Linear(dim, self.width), nn.Linear(self.width, dim)
        self.placeholder = nn.Parameter(torch.zeros(self.width))
        self.predictor = Transformer(self.width, self.depth, self.heads)

    def forward(self, pairs: Pairs, config: LossConfig) -> Tensor:
        targets, heard = pairs.ema_tokens, pairs.ema_mask
        assert targets is not None and heard is not None
        assert pairs.audio_tokens is not None and pairs.audio_mask is not None
        # On a GPU, the model's own tokens may have more padding.
        tokens, kept = (
            pairs.audio_tokens[:, : heard.shape[1]],
            pairs.audio_mask[:, : heard.shape[1]],
        )
        given = torch.where(kept[..., None], self.narrow(tokens), self.placeholder)
        predicted = self.widen(self.predictor(given, heard))
        errors = (predicted - F.layer_norm(targets, targets.shape[2:])).square().mean(2)
        return _mean_where(errors, heard & ~kept)


class Captioning(_WithTransformer):
    """Predict each token of the caption from those before it and from the audio tokens."""

    def build(self, model: CLAP) -> None:
        width, vocabulary = self.width, model.tokenizer.vocabulary_size
        self.narrow = nn.Linear(model.audio_tower.dim, width)
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                width, self.heads, 4 * width, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(self.depth)
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, pairs: Pairs, config: LossConfig) -> Tensor:
        ids, mask, tokens = pairs.caption_ids, pairs.caption_mask, pairs.audio_tokens
        assert ids is not None and mask is not None
        assert tokens is not None and pairs.audio_mask is not None
        size, device = ids.shape[1], ids.device
        audio = self.narrow(tokens) + sinusoids(tokens.shape[1], self.width, device)
        # Shifted by one, so that a tokenizer with no start token has its first predicted too.
        x = F.pad(self.embedding(ids[:, :-1]), (0, 0, 1, 0)) + sinusoids(size, self.width, device)
        future = torch.ones(size, size, dtype=torch.bool, device=device).triu(1)
        for layer in self.layers:
            x = layer(
                x, audio, future, tgt_is_causal=True, memory_key_padding_mask=~pairs.audio_mask
            )
        losses = F.cross_entropy(self.out(x).flatten(0, 1), ids.flatten(), reduction="none")
        return _mean_where(losses.view_as(ids), mask)


def _mean_where(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)


# ---- The loss terms that teach a model when sounds happen, and in which order.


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


class OrderLoss:
    """A clip must match its caption better than that with its events swapped (Yuan et al., 2024).

    A clip whose caption tells no order adds 0.
    """

    reads = ("swapped",)

    def __call__(self, pairs: Pairs, config: LossConfig) -> Tensor:
        audio, text, scale = pairs.embeddings
        assert pairs.swapped is not None and pairs.has_swapped is not None
        lead = scale[:, 0] * (audio * (text - pairs.swapped)).sum(1)
        return F.softplus(-lead) * pairs.has_swapped


frame_loss, order_loss = FramePhrase(), OrderLoss()
