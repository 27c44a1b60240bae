"""Paired differences between two models' outcomes on one set."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from open_clap.errors import InputError
from training.evaluation.bootstrap import Statistic, interval, resampled
from training.evaluation.outcome import Outcome

ROUNDING = 1e-12


class ClassChange(NamedTuple):
    name: str
    clips: int
    a: float
    """The first model's recall or, where clips have several labels, its average precision."""
    b: float


def differences(
    name: str, a: Outcome, b: Outcome, groups: Tensor, resamples: int
) -> dict[str, dict[str, float]]:
    """Apply `paired_test` to each metric that is a mean over clips or classes.

    Args:
        groups: (the source's clips,), a number that is equal for clips which are not independent.
    """
    if not (a.retrieved and b.retrieved):
        raise InputError(f"{name} cannot be scored: a model's embeddings are not finite")
    if a.retrieved.clips != b.retrieved.clips:
        raise InputError(f"the models could not read the same clips of {name}")
    both = a.retrieved.retrieval.statistics(), b.retrieved.retrieval.statistics()
    found = paired_test(*both, groups[a.retrieved.clips], resamples)
    if a.classified and b.classified:
        both = a.classified.classification.statistics(), b.classified.classification.statistics()
        more = paired_test(*both, groups[a.classified.clips], resamples)
        found |= {f"zero_shot_{metric}": figures for metric, figures in more.items()}
    return found


def paired_test(
    a: Mapping[str, Statistic], b: Mapping[str, Statistic], groups: Tensor, resamples: int
) -> dict[str, dict[str, float]]:
    """Draw the same groups of clips again for both models, and test whether their metrics differ.

    The p-value is the share of the resamples whose difference lies as far from the observed one
    as that does from 0.

    Args:
        groups: (clips,), the number of each one's group.

    Returns:
        For each metric: `a`, `b`, their `difference`, its 95% `low` and `high`, and `p_value`.
    """
    numbers, places = groups.unique(return_inverse=True)

    def change(metric: str) -> Statistic:
        return lambda counts: b[metric](counts[places]) - a[metric](counts[places])

    found, once = {}, torch.ones(len(groups), 1, dtype=torch.float64)
    for metric, drawn in resampled(
        {one: change(one) for one in a}, len(numbers), resamples
    ).items():
        first, second = a[metric](once).item(), b[metric](once).item()
        difference = second - first
        as_far = ((drawn - difference).abs() >= abs(difference) - ROUNDING).sum().item()
        found[metric] = {
            "a": first,
            "b": second,
            "difference": difference,
            **interval(drawn),
            "p_value": (1 + as_far) / (1 + resamples),
        }
    return found


def class_changes(a: Outcome, b: Outcome) -> list[ClassChange]:
    """List the classes that have clips, from the greatest gain to the greatest loss."""
    if not (a.classified and b.classified):
        return []
    first, second = a.classified.classification, b.classified.classification
    clips, several = first.truth.sum(0), (first.truth.sum(1) > 1).any()
    scores = (
        one.average_precisions if several else (one.first_places * one.truth).sum(0) / clips
        for one in (first, second)
    )
    rows = map(
        ClassChange, a.classified.classes.names, clips.tolist(), *(x.tolist() for x in scores)
    )
    return sorted((one for one in rows if one.clips), key=lambda one: one.a - one.b)
