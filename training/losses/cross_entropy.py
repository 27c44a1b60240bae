"""Cross-entropies over dot products, in tiles where the logits would not fit."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

LOGITS_PER_TILE = 1 << 24


def one_way(queries: Tensor, candidates: Tensor, scale: Tensor, rows: range) -> Tensor:
    """Compute one direction of InfoNCE, in float32: each query must pick its own row.

    Args:
        queries, candidates: (batch, dim), of unit length; row i of each is a pair.
        scale: the factor from cosines to logits, as (1,) or as (rows, 1).
        rows: the consecutive queries that are scored. Equal shares of them average to the loss.

    Returns:
        (rows,), the cross-entropies.
    """
    targets = torch.arange(rows.start, rows.stop, device=queries.device)
    return cross_entropies(scale * queries[rows.start : rows.stop], candidates, targets)


def cross_entropies(queries: Tensor, candidates: Tensor, targets: Tensor) -> Tensor:
    """Compute each query's loss (queries,) at picking its target by dot product, in float32.

    Many logits are computed a tile at a time, and again in the backward pass, so that memory
    grows with the numbers of queries and candidates and not with their product.

    Args:
        queries: (queries, dim).
        candidates: (candidates, dim).
        targets: (queries,), indices of candidates.
    """
    if len(queries) * len(candidates) > LOGITS_PER_TILE:
        return _InTiles.apply(queries, candidates, targets)
    with torch.autocast(queries.device.type, enabled=False):
        return F.cross_entropy(queries @ candidates.T, targets, reduction="none")


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, candidates: Tensor, targets: Tensor) -> Tensor:
        right, normalisers = queries.new_empty(2, len(queries), 1)
        for rows, logits in _tiles(queries, candidates):
            right[rows], top = logits.gather(1, targets[rows, None]), logits.amax(1, keepdim=True)
            normalisers[rows] = top + logits.sub_(top).exp_().sum(1, keepdim=True).log()
        context.save_for_backward(queries, candidates, targets, normalisers)
        return (normalisers - right)[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, candidates, targets, normalisers = context.saved_tensors
        of_queries, of_candidates = torch.zeros_like(queries), torch.zeros_like(candidates)
        for rows, logits in _tiles(queries, candidates):
            weights = gradient[rows, None]
            of_logits = logits.sub_(normalisers[rows]).exp_().mul_(weights)
            of_logits.scatter_add_(1, targets[rows, None], -weights)
            of_queries[rows].addmm_(of_logits, candidates)
            of_candidates.addmm_(of_logits.T, queries[rows])
        return of_queries, of_candidates, None


def _tiles(queries: Tensor, candidates: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield some rows and their logits at a time.

    All share one buffer, or a CPU's heap would fragment and grow.
    """
    size = max(1, LOGITS_PER_TILE // len(candidates))
    buffer = queries.new_empty(size, len(candidates))
    for start in range(0, len(queries), size):
        some = queries[start : start + size]
        yield slice(start, start + size), torch.mm(some, candidates.T, out=buffer[: len(some)])
