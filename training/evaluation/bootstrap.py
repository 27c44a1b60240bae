"""95% intervals, from drawing the clips again with replacement."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from training.data.seeding import Use, random_for

COUNTS_AT_ONCE, FEWEST_AT_ONCE = 1 << 19, 16

Statistic = Callable[[Tensor], Tensor]
"""From how often each clip was drawn, (clips, resamples), to a metric (resamples,)."""


def intervals(statistics: Mapping[str, Statistic], clips: int, resamples: int) -> dict[str, float]:
    """Bootstrap each metric's interval, as `<name>_low` and `<name>_high`."""
    return {
        f"{name}_{end}": value
        for name, values in resampled(statistics, clips, resamples).items()
        for end, value in interval(values).items()
    }


def interval(values: Tensor) -> dict[str, float]:
    """Find the `low` and `high` ends of the middle 95% of a metric's (resamples,) values."""
    return {"low": values.nanquantile(0.025).item(), "high": values.nanquantile(0.975).item()}


def resampled(statistics: Mapping[str, Statistic], clips: int, resamples: int) -> dict[str, Tensor]:
    """Compute each metric's (resamples,) values. The draws depend only on the number of clips."""
    random, at_once = random_for(0, Use.BOOTSTRAP), max(FEWEST_AT_ONCE, COUNTS_AT_ONCE // clips)
    values: dict[str, list[Tensor]] = {}
    for start in range(0, resamples, at_once):
        draws = (random.randint(clips, size=clips) for _ in range(min(at_once, resamples - start)))
        counts = np.stack([np.bincount(drawn, minlength=clips) for drawn in draws], 1)
        weights = torch.from_numpy(counts).double()
        for name, statistic in statistics.items():
            values.setdefault(name, []).append(statistic(weights))
    return {name: torch.cat(some) for name, some in values.items()}


def mean_over_queries(values: Tensor, clip_of: Tensor | None = None) -> Statistic:
    """The mean of (queries,) values. A clip that is drawn brings all its queries along."""
    clips = torch.arange(len(values)) if clip_of is None else clip_of
    sums, sizes = clips.bincount(values), clips.bincount().double()
    return lambda counts: (sums @ counts) / (sizes @ counts)


def mean_average_precision(scores: Tensor, truth: Tensor) -> Statistic:
    """Compute mAP from scores and truth, each (clips, classes).

    It is the mean over the classes of which a clip was drawn.
    """
    classes = []
    for own, right in zip(scores.T, truth.T, strict=True):
        if right.any():
            # Only right clips' scores are thresholds; each clip joins at the first it reaches.
            thresholds = (-own[right]).unique()
            joins = torch.bucketize(-own, thresholds, out_int32=True)
            classes.append((len(thresholds), joins, right.nonzero()[:, 0]))

    def of_class(thresholds: int, joins: Tensor, right: Tensor, counts: Tensor) -> Tensor:
        empty = counts.new_zeros(thresholds + 1, counts.shape[1])
        hits = empty.index_add(0, joins[right], counts[right])
        precision = hits.cumsum(0) / empty.index_add(0, joins, counts).cumsum(0).clamp(min=1)
        return (hits * precision).sum(0) / hits.sum(0)

    return lambda counts: torch.stack([of_class(*one, counts) for one in classes]).nanmean(0)
