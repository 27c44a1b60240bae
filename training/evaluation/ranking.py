"""Where the right answers rank among all candidates, scored a block of queries at a time.

Candidates that tie are taken to come in a random order, and each figure is its expected value.
So a collapsed model scores at chance, and the order of a table's rows never matters.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

COMPARISONS_PER_BLOCK = 1 << 23


@dataclass(frozen=True)
class Ranking:
    """Counts for each right answer of each query. All are (queries, answers), in float64."""

    real: Tensor
    """1, or 0 where a query with fewer answers is padded. Answers are sorted, best first."""
    above: Tensor
    """Candidates that score higher."""
    tied: Tensor
    """Candidates that score the same, itself included."""
    right_above: Tensor
    """Right answers that score higher."""
    right_tied: Tensor
    """Right answers that score the same, itself included."""

    def best_rank(self) -> Tensor:
        """(queries,), the rank of the first right answer, from 1."""
        return (self.above + (self.tied + 1) / (self.right_tied + 1))[:, 0]

    def recall(self, k: int) -> Tensor:
        """(queries,), the chance that a right answer is among the first `k`."""
        above, tied, right = self.above[:, :1], self.tied[:, :1], self.right_tied[:, :1]
        # Fill the places that are left with draws from the tie; every one must be wrong to miss.
        drawn = torch.arange(k)
        wrong = (tied - right - drawn).clamp(min=0) / (tied - drawn).clamp(min=1)
        return 1 - wrong.where(above + drawn < k, 1).prod(1)

    def average_precision(self, k: int) -> Tensor:
        """(queries,), precision summed over the right answers in the first `k`, out of the best."""
        total = torch.zeros_like(self.above)
        right_share = (self.right_tied - 1) / (self.tied - 1).clamp(min=1)
        for ahead in range(k):  # how many of its tie come before the answer
            rank = self.above + ahead + 1
            precision = (self.right_above + ahead * right_share + 1) / rank
            total += (precision / self.tied).where((ahead < self.tied) & (rank <= k), 0)
        return total.where(self.real > 0, 0).sum(1) / self.real.sum(1).clamp(max=k)


def rank(queries: Tensor, candidates: Tensor, answers: Sequence[Sequence[int]]) -> Ranking:
    """Rank candidates by their dot product with each query.

    Args:
        queries: (queries, dim), on the device that is to do the work.
        candidates: (candidates, dim), on the same one.
        answers: for each query, the indices of its right candidates; at least one.
    """
    # Equal candidates are scored once: a matrix product may round two copies differently.
    distinct, places, copies = candidates.unique(dim=0, return_inverse=True, return_counts=True)
    padded = pad_sequence([torch.tensor(row) for row in answers], True, -1).to(queries.device)
    block = max(1, COMPARISONS_PER_BLOCK // (len(distinct) * padded.shape[1]))
    counts = []
    for some_queries, right in zip(queries.split(block), padded.split(block), strict=True):
        with torch.autocast(queries.device.type, enabled=False):
            scores = some_queries @ distinct.T
        own = scores.gather(1, places[right]).masked_fill(right < 0, -torch.inf)
        own = own.sort(descending=True).values[..., None]
        everyone, right_ones = scores[:, None], own.transpose(1, 2)
        columns = [
            own[..., 0].isfinite().long(),
            ((everyone > own) * copies).sum(2),
            ((everyone == own) * copies).sum(2),
            (right_ones > own).sum(2),
            (right_ones == own).sum(2),
        ]
        counts.append(torch.stack(columns).cpu())
    return Ranking(*torch.cat(counts, dim=1).double())
