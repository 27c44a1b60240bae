"""InfoNCE, and its variants: each clip must pick its caption, and each caption its clip."""

from functools import partial

import torch
from torch import Tensor

from open_clap.losses import one_way
from training.losses.pairs import Embeddings, Pairs, hardness
from training.settings.methods import LossConfig


def softmax_loss(pairs: Pairs, config: LossConfig) -> Tensor:
    """The mean of both directions' terms or, with the MLPs, of four."""
    plain, own = pairs.embeddings, slice(pairs.rows.start, pairs.rows.stop)
    # Each term is a matrix, whether the captions are its queries, and the side that weights it.
    terms = [(plain, False, plain.text), (plain, True, plain.audio)]
    if mlp := pairs.transformed:
        first, second = plain._replace(text=mlp.text), mlp._replace(text=plain.text)
        terms = [(first, way, plain.audio) for way in (False, True)]
        terms += [(second, way, plain.text) for way in (False, True)]
    values = []
    for matrix, of_text, side in terms:
        value = _term(matrix, of_text, pairs, config)
        values.append(value * _kappa_weights(side, config.kappa)[own] if config.kappa else value)
    return torch.stack(values).mean(0)


def _term(matrix: Embeddings, of_text: bool, pairs: Pairs, config: LossConfig) -> Tensor:
    varied = pairs.partners, pairs.identities, pairs.teacher
    if config.hard_negatives or any(one is not None for one in varied):
        return pairs.in_tiles(partial(_tile, matrix, of_text, pairs, config))
    return one_way(*_sides(matrix, of_text), matrix.scale, pairs.rows)


def _tile(
    matrix: Embeddings, of_text: bool, pairs: Pairs, config: LossConfig, rows: slice, own: slice
) -> Tensor:
    logits = _logits(matrix, of_text, rows, own)
    targets, negatives = pairs.matches(rows, of_text)
    counts = hardness(logits, negatives, config.hard_negatives) + (targets > 0)
    # Under mixup, a caption can have no weight in any clip, and no negative either.
    normaliser = (logits + counts.clamp(min=1e-30).log()).logsumexp(1, keepdim=True)
    loss = (targets * (normaliser - logits)).sum(1)
    if not pairs.teacher:
        return loss
    soft = (_logits(pairs.teacher, of_text, rows, own) / config.teacher_temperature).softmax(1)
    return torch.lerp(loss, -(soft * logits.log_softmax(1)).sum(1), config.teacher_weight)


def _logits(matrix: Embeddings, of_text: bool, rows: slice, own: slice) -> Tensor:
    queries, candidates = _sides(matrix, of_text)
    return matrix.scale[own] * queries[rows] @ candidates.T


def _sides(matrix: Embeddings, of_text: bool) -> tuple[Tensor, Tensor]:
    return (matrix.text, matrix.audio) if of_text else (matrix.audio, matrix.text)


def _kappa_weights(rows: Tensor, kappa: float) -> Tensor:
    """(global batch,), with a mean of 1: higher for a row that is like many others."""
    return len(rows) * (rows @ rows.mean(0) / kappa).detach().softmax(0)
