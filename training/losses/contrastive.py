"""The loss terms that compare the pairs of a batch: InfoNCE, its variants and SigLIP."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.errors import InputError
from training.losses.cross_entropy import one_way
from training.losses.pairs import Embeddings, Pairs, hardness
from training.settings.methods import LossConfig

# ---- InfoNCE and its variants: each clip must pick its caption, and each caption its clip.

Direction = Callable[[Embeddings, bool, Pairs, LossConfig], Tensor]
"""Scores this rank's rows in one matrix, with the clips or else the captions as its queries."""


def infonce(pairs: Pairs, config: LossConfig) -> Tensor:
    """Average the cross-entropies of both directions."""
    return _over_directions(_cross_entropy, pairs, config, mlp=None)


def nested(pairs: Pairs, config: LossConfig, dims: Sequence[int] = ()) -> Tensor:
    """Average InfoNCE over the embeddings' first `dims` numbers (Kusupati et al., 2022).

    By default these are all of them, a half, a quarter and an eighth.
    """
    audio, text, scale = pairs.embeddings
    whole = audio.shape[1]
    dims = dims or [max(1, whole >> halvings) for halvings in range(4)]
    if not isinstance(dims, Sequence) or not all(type(n) is int and 0 < n <= whole for n in dims):
        raise InputError(f"the dims of the loss term nested must be a list of 1 to {whole}")
    cut = (Embeddings(F.normalize(audio[:, :n]), F.normalize(text[:, :n]), scale) for n in dims)
    return torch.stack([infonce(replace(pairs, embeddings=one), config) for one in cut]).mean(0)


def mlp_infonce(pairs: Pairs, config: LossConfig) -> Tensor:
    """Average four cross-entropies: each side against the other's MLP, in both directions."""
    return _over_directions(_cross_entropy, pairs, config, pairs.transformed)


def distillation(pairs: Pairs, config: LossConfig) -> Tensor:
    """Average the cross-entropies with the teacher's probabilities, in each direction."""
    return _over_directions(_against_teacher, pairs, config, pairs.transformed)


def multi_positive(pairs: Pairs, config: LossConfig) -> Tensor:
    """Spread each row's target evenly over the pairs that have its clip or its caption."""
    same = pairs.annotations.identities
    return _with_positives(pairs, lambda rows: (same[rows, None] == same).any(2))


def supcon(pairs: Pairs, config: LossConfig) -> Tensor:
    """Spread each row's target evenly over its own pair and those that share a label with it.

    This is supervised contrast (Khosla et al., 2020), between clips and captions.
    """
    labels = pairs.labels
    everyone = torch.arange(len(labels), device=labels.device)
    return _with_positives(
        pairs, lambda rows: (labels[rows] @ labels.T > 0) | (everyone[rows, None] == everyone)
    )


def _with_positives(pairs: Pairs, positives: Callable[[slice], Tensor]) -> Tensor:
    """Spread each row's target over its positives, in both directions.

    `positives` gives some rows of a symmetric (global batch, global batch) mask.
    """

    def score(rows: slice, own: slice) -> Tensor:
        both = torch.stack([_logits(pairs.embeddings, way, rows, own) for way in (False, True)])
        mask = positives(rows)
        return -(both.log_softmax(2).mean(0) * mask).sum(1) / mask.sum(1)

    return pairs.in_tiles(score)


def _over_directions(
    direction: Direction, pairs: Pairs, config: LossConfig, mlp: Embeddings | None
) -> Tensor:
    plain, own = pairs.embeddings, pairs.own
    # Each is a matrix, whether the captions are its queries, and the side that weights it.
    ways = [(plain, False, plain.text), (plain, True, plain.audio)]
    if mlp:
        first, second = plain._replace(text=mlp.text), mlp._replace(text=plain.text)
        ways = [(first, way, plain.audio) for way in (False, True)]
        ways += [(second, way, plain.text) for way in (False, True)]
    values = []
    for matrix, of_text, side in ways:
        value = direction(matrix, of_text, pairs, config)
        values.append(value * _kappa_weights(side, config.kappa)[own] if config.kappa else value)
    return torch.stack(values).mean(0)


def _cross_entropy(matrix: Embeddings, of_text: bool, pairs: Pairs, config: LossConfig) -> Tensor:
    if config.hard_negatives or pairs.partners is not None or pairs.identities is not None:
        return pairs.in_tiles(partial(_weighted_cross_entropy, matrix, of_text, pairs, config))
    return one_way(*_sides(matrix, of_text), matrix.scale, pairs.rows)


def _weighted_cross_entropy(
    matrix: Embeddings, of_text: bool, pairs: Pairs, config: LossConfig, rows: slice, own: slice
) -> Tensor:
    logits = _logits(matrix, of_text, rows, own)
    targets, negatives = pairs.matches(rows, of_text)
    counts = hardness(logits, negatives, config.hard_negatives) + (targets > 0)
    # Under mixup, a caption can have no weight in any clip, and no negative either.
    normaliser = (logits + counts.clamp(min=1e-30).log()).logsumexp(1, keepdim=True)
    return (targets * (normaliser - logits)).sum(1)


def _against_teacher(matrix: Embeddings, of_text: bool, pairs: Pairs, config: LossConfig) -> Tensor:
    def score(rows: slice, own: slice) -> Tensor:
        assert pairs.teacher
        soft = (_logits(pairs.teacher, of_text, rows, own) / config.teacher_temperature).softmax(1)
        return -(soft * _logits(matrix, of_text, rows, own).log_softmax(1)).sum(1)

    return pairs.in_tiles(score)


def _logits(matrix: Embeddings, of_text: bool, rows: slice, own: slice) -> Tensor:
    queries, candidates = _sides(matrix, of_text)
    return matrix.scale[own] * queries[rows] @ candidates.T


def _sides(matrix: Embeddings, of_text: bool) -> tuple[Tensor, Tensor]:
    return (matrix.text, matrix.audio) if of_text else (matrix.audio, matrix.text)


def _kappa_weights(rows: Tensor, kappa: float) -> Tensor:
    """Weigh the global batch, with a mean of 1: higher for a row that is like many others."""
    return len(rows) * (rows @ rows.mean(0) / kappa).detach().softmax(0)


# ---- SigLIP: each clip and caption is a pair or not, whatever the others are (Zhai et al., 2023).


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
