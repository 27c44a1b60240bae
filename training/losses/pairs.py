"""What a loss is given: the global batch, and which of its rows are this rank's to score."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from open_clap import losses


class Embeddings(NamedTuple):
    audio: Tensor
    """(global batch, dim)."""
    text: Tensor
    """(global batch, dim)."""
    scale: Tensor
    """(own rows, 1), the factor from cosines to logits."""


class Matches(NamedTuple):
    """Between some rows and the whole global batch, each (rows, global batch)."""

    targets: Tensor
    """A pair's weight: 1 for a clip and its caption, or under mixup its two weights."""
    negatives: Tensor
    """Which pairs are to be pushed apart. Those that are neither are left out."""


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """The mean over all ranks' rows is the loss, whose gradient is then that of one big batch."""

    embeddings: Embeddings
    rows: range
    """This rank's, within the global batch."""
    bias: Tensor | None = None
    """(own rows, 1), for SigLIP."""
    transformed: Embeddings | None = None
    """For the four-term loss: both sides after their MLPs, and the second scale."""
    teacher: Embeddings | None = None
    partners: Tensor | None = None
    """(global batch,), under mixup: the row whose clip is mixed into each."""
    weights: Tensor | None = None
    """(global batch,), under mixup: each row's own share."""
    identities: Tensor | None = None
    """(global batch, 2), for multi-positive: equal for equal clips, and for equal captions."""

    def matches(self, rows: slice, of_text: bool = False) -> Matches:
        """For the clips in `rows` against all captions or, `of_text`, the other way round."""
        everyone = torch.arange(len(self.embeddings.audio), device=self.embeddings.audio.device)
        clips, captions = everyone[rows, None], everyone[None]
        if of_text:
            clips, captions = captions, clips
        heard = [clips] if self.partners is None else [clips, self.partners[clips]]
        is_right = [one == captions for one in heard]
        targets = is_right[0].float()
        if self.weights is not None:
            targets = torch.lerp(is_right[1].float(), targets, self.weights[clips])
        if self.identities is not None:
            is_right = [(self.identities[one] == self.identities[captions]).any(2) for one in heard]
        return Matches(targets, ~torch.stack(is_right).any(0))

    def in_tiles(self, score: Callable[[slice, slice], Tensor]) -> Tensor:
        """Join `score(rows, own)` over this rank's rows, in memory that is linear in the batch.

        `rows` are some of them within the global batch, and `own` the same within this rank's.
        """
        size, first = max(1, losses.LOGITS_PER_TILE // len(self.embeddings.audio)), self.rows.start
        owns = [slice(at, min(at + size, len(self.rows))) for at in range(0, len(self.rows), size)]
        tiles = [(slice(first + own.start, first + own.stop), own) for own in owns]
        if len(tiles) == 1:
            return score(*tiles[0])
        return torch.cat([checkpoint(score, *tile, use_reentrant=False) for tile in tiles])


def hardness(logits: Tensor, negatives: Tensor, beta: float) -> Tensor:
    """Weights (rows, candidates) that favour high-scoring negatives (Radenovic et al., 2023).

    They average 1 over each row's negatives, are 0 elsewhere, and have no gradient.
    """
    shares = (beta * logits.detach()).masked_fill(~negatives, -torch.inf).softmax(1)
    return torch.where(negatives, shares * negatives.sum(1, keepdim=True), 0)
