"""Where the right answers rank among all candidates, scored a block of queries at a time.

Candidates that tie are taken to come in a random order, and each figure is its expected value.
So a collapsed model scores at chance, and the order of a table's rows never matters.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

SCORES_PER_BLOCK = 1 << 21
# A GPU needs larger blocks to be busy.
TIMES_MORE_ON_GPU = 16
CUTOFF = 10


@dataclass(frozen=True)
class Ranking:
    """Counts for each right answer of each query, as (queries, answers) in float64."""

    above: Tensor
    """Candidates that score higher."""
    tied: Tensor
    """Candidates that score the same, itself included."""

    def best_rank(self) -> Tensor:
        """(queries,), the rank of the first right answer, from 1."""
        above, tied, right = self._best_tie()
        return (above + (tied + 1) / (right + 1))[:, 0]

    def recall(self, k: int) -> Tensor:
        """(queries,), the chance that a right answer is among the first `k`."""
        above, tied, right = self._best_tie()
        # Fill the places that are left with draws from the tie; every one must be wrong to miss.
        drawn = torch.arange(k)
        wrong = (tied - right - drawn).clamp(min=0) / (tied - drawn).clamp(min=1)
        return 1 - wrong.where(above + drawn < k, 1).prod(1)

    def average_precision(self, k: int) -> Tensor:
        """(queries,), precision summed over the right answers in the first `k`, out of the best."""
        others, own = self.above[:, None], self.above[:, :, None]
        right_above, right_tied = (others < own).sum(2), (others == own).sum(2)
        right_share = (right_tied - 1) / (self.tied - 1).clamp(min=1)
        total = torch.zeros_like(self.above)
        for ahead, weight in self._places(k):
            total += weight * (right_above + ahead * right_share + 1)
        return total.sum(1) / min(self.above.shape[1], k)

    def laion_average_precision(self, k: int) -> Tensor:
        """(queries,), as LAION-CLAP has it, which can exceed 1.

        Of the answers in the first `k`, it takes the j-th in the order of the data, and not of the
        ranks, to have j right answers at or above it.
        """
        places = (k - self.above).clamp(min=0).minimum(self.tied)
        # The chance that another answer is in the first k, given that this one is.
        apart = (places / self.tied)[:, None]
        in_one_tie = ((places - 1) / (self.tied - 1).clamp(min=1))[:, None]
        also = torch.where(self.above[:, None] == self.above[:, :, None], in_one_tie, apart)
        reciprocal_rank = torch.stack([weight for _, weight in self._places(k)]).sum(0)
        return (reciprocal_rank * (1 + also.tril(-1).sum(2))).mean(1)

    def _places(self, k: int) -> Iterator[tuple[int, Tensor]]:
        """Each number of its tie that can come before an answer, and that chance over the rank."""
        for ahead in range(k):
            rank = self.above + ahead + 1
            yield ahead, (1 / (self.tied * rank)).where((ahead < self.tied) & (rank <= k), 0)

    def _best_tie(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each (queries, 1): candidates above the best answer, those in its tie, and right ones."""
        above, best = self.above.min(1, keepdim=True)
        return above, self.tied.gather(1, best), (self.above == above).sum(1, keepdim=True)


def rank(
    queries: Tensor, candidates: Tensor, answers: Sequence[Sequence[int]]
) -> dict[str, Tensor]:
    """Rank candidates by their dot product with each query.

    Args:
        queries: (queries, dim), on the device that is to do the work.
        candidates: (candidates, dim), on the same one.
        answers: for each query, the indices of its right candidates; at least one.

    Returns:
        Figures (queries,) on the CPU: `rank`, `R@k`, `mAP@10`, `mAP@10_laion`, and the `best`
        candidate's index with its `best_score`.
    """
    # Equal candidates are scored once: a matrix product may round two copies differently.
    distinct, places, copies = candidates.cpu().unique(
        dim=0, return_inverse=True, return_counts=True
    )
    first_copy = torch.zeros_like(copies).scatter_reduce(
        0, places, torch.arange(len(places)), "amin", include_self=False
    )
    distinct, places, copies = (one.to(queries.device) for one in (distinct, places, copies))
    figures: dict[str, Tensor] = {}
    for rows in _blocks(answers, len(distinct), queries.is_cpu):
        right = places[torch.tensor([list(answers[row]) for row in rows])]
        with torch.autocast(queries.device.type, enabled=False):
            scores = queries[rows] @ distinct.T
            ranking = _count(scores, right, copies)
        best_score, best = scores.max(1)
        block = {
            "rank": ranking.best_rank(),
            **{f"R@{k}": ranking.recall(k) for k in (1, 5, CUTOFF)},
            "mAP@10": ranking.average_precision(CUTOFF),
            "mAP@10_laion": ranking.laion_average_precision(CUTOFF),
            "best": first_copy[best.cpu()],
            "best_score": best_score.cpu(),
        }
        for name, values in block.items():
            figures.setdefault(name, values.new_empty(len(answers)))[rows] = values
    return figures


def recalls(scores: Tensor, answers: Sequence[Sequence[int]], k: int) -> Tensor:
    """(queries,), the chance that an answer is among the first `k`, from (queries, candidates)."""
    found, copies = torch.empty(len(scores), dtype=torch.float64), torch.ones(scores.shape[1])
    for rows in _blocks(answers, scores.shape[1], scores.is_cpu):
        right = torch.tensor([list(answers[row]) for row in rows])
        with torch.autocast(scores.device.type, enabled=False):
            found[rows] = _count(scores[rows], right, copies).recall(k)
    return found


def block_size(candidates: int, on_cpu: bool) -> int:
    """Say how many queries to score at once."""
    return max(1, SCORES_PER_BLOCK * (1 if on_cpu else TIMES_MORE_ON_GPU) // candidates)


def _blocks(answers: Sequence[Sequence[int]], candidates: int, on_cpu: bool) -> Iterator[list[int]]:
    """Group the queries that have equally many answers, so that none needs padding."""
    by_count = sorted(range(len(answers)), key=lambda row: len(answers[row]))
    for count, group in groupby(by_count, key=lambda row: len(answers[row])):
        rows, size = list(group), block_size(max(candidates, 16 * count**2), on_cpu)
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


def _count(scores: Tensor, right: Tensor, copies: Tensor) -> Ranking:
    """From scores (queries, candidates), right (queries, answers) and copies (candidates,)."""
    # Counting by a product of floats is far quicker than a sum of booleans, and exact to 2 ** 24.
    hits, weights = torch.empty_like(scores), copies.to(scores.dtype)
    own = scores.gather(1, right).split(1, dim=1)
    above, tied = (
        torch.stack([compare(scores, one, out=hits) @ weights for one in own], 1).cpu().double()
        for compare in (torch.gt, torch.eq)
    )
    return Ranking(above, tied)
