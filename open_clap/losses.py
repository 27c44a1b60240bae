"""Contrastive losses."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

LOGITS_PER_TILE = 1 << 24


def info_nce(audio: Tensor, text: Tensor, scale: Tensor, rows: range | None = None) -> Tensor:
    """Symmetric InfoNCE, in float32: each clip must pick its caption, and each caption its clip.

    Args:
        audio, text: (batch, dim), of unit length; row i of each is a pair.
        scale: the factor from cosines to logits, as (1,) or as (rows, 1).
        rows: the consecutive pairs whose terms are computed, by default all. The others serve
            only as negatives, so equal shares of the rows average to the whole loss.

    Returns:
        (rows,): each pair's mean of both directions' cross-entropies. Their mean is the loss.
    """
    rows = range(len(audio)) if rows is None else rows
    own = slice(rows.start, rows.stop)
    targets = torch.arange(rows.start, rows.stop, device=audio.device)
    audio_to_text = cross_entropies(scale * audio[own], text, targets)
    text_to_audio = cross_entropies(scale * text[own], audio, targets)
    return (audio_to_text + text_to_audio) / 2


def cross_entropies(queries: Tensor, candidates: Tensor, targets: Tensor) -> Tensor:
    """Each query's loss (queries,) at picking its target by dot product, in float32.

    Many logits are computed a tile at a time, and again in the backward pass, so that memory
    grows with the numbers of queries and candidates and not with their product.

    Args:
        queries: (queries, dim).
        candidates: (candidates, dim).
        targets: (queries,), indices of candidates.
    """
    rows = max(1, LOGITS_PER_TILE // len(candidates))
    if len(queries) <= rows:
        return _tile(queries, candidates, targets)
    tiles = zip(queries.split(rows), targets.split(rows), strict=True)
    compute = partial(checkpoint, _tile, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([compute(some, candidates, right) for some, right in tiles])


def _tile(queries: Tensor, candidates: Tensor, targets: Tensor) -> Tensor:
    with torch.autocast(queries.device.type, enabled=False):
        return F.cross_entropy(queries @ candidates.T, targets, reduction="none")
