"""Classification's metrics, and the class texts and cosines of zero-shot."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.config import fill_prompts
from training.data.captions import spoken
from training.data.classes import Classes
from training.data.source import Annotations
from training.evaluation.bootstrap import (
    Statistic,
    intervals,
    mean_average_precision,
    mean_over_queries,
)
from training.evaluation.ranking import recalls

# ---- Metrics of scores for classes, from zero-shot or from a probe.

MAX_CONFUSED = 1000


@dataclass(frozen=True)
class Classification:
    """Scores and true classes, both (clips, classes) on the CPU, and their metrics."""

    scores: Tensor
    truth: Tensor
    """Booleans, with at least one true class for each clip."""

    def metrics(self, names: Collection[str], resamples: int = 0) -> dict[str, float]:
        """Compute any of `acc`, `top5`, `map` and `mauc`, leaving out one that no class has."""
        values = {name: self._values(name).nanmean() for name in names}
        wanted = {name: one for name, one in self.statistics().items() if name in names}
        metrics = {name: value.item() for name, value in values.items() if not value.isnan()}
        return metrics | intervals(wanted, len(self.scores), resamples)

    def statistics(self) -> dict[str, Statistic]:
        """Give the metrics that can be computed for resampled clips."""
        return {
            "acc": mean_over_queries(self.hits(1)),
            "map": mean_average_precision(self.scores, self.truth),
        }

    def hits(self, k: int) -> Tensor:
        """(clips,), the chance that a true class is among the first `k`."""
        return recalls(self.scores, self._answers, k)

    @cached_property
    def average_precisions(self) -> Tensor:
        """(classes,), NaN for a class that no clip has."""
        once = torch.ones(len(self.scores), 1, dtype=torch.float64)
        pairs = zip(self.scores.split(1, 1), self.truth.split(1, 1), strict=True)
        values = [
            mean_average_precision(*pair)(once).item() if pair[1].any() else torch.nan
            for pair in pairs
        ]
        return torch.tensor(values, dtype=torch.float64)

    @cached_property
    def areas_under_roc(self) -> Tensor:
        """(classes,), NaN for a class that no clip has, or every clip."""
        from sklearn.metrics import roc_auc_score

        pairs = zip(self.truth.T.numpy(), self.scores.T.numpy(), strict=True)
        values = [roc_auc_score(t, s) if t.any() and not t.all() else torch.nan for t, s in pairs]
        return torch.tensor(values, dtype=torch.float64)

    @cached_property
    def first_places(self) -> Tensor:
        """(clips, classes), the chance that each class comes first; those that tie share it."""
        first = (self.scores == self.scores.amax(1, keepdim=True)).double()
        return first.div_(first.sum(1, keepdim=True))

    def confusion(self) -> Tensor:
        """(classes, classes): of each true class's clips, how many get each class first.

        Past `MAX_CONFUSED` classes, neighbours share a row and a column.
        """
        clips, classes = self.scores.shape
        size = min(classes, MAX_CONFUSED)
        places, empty = torch.arange(classes) * size // classes, torch.zeros(clips, size).double()
        true, first = (
            empty.index_add(1, places, x) for x in (self.truth.double(), self.first_places)
        )
        return true.T @ first

    def _values(self, name: str) -> Tensor:
        if name in ("acc", "top5"):
            return self.hits(1 if name == "acc" else 5)
        return self.average_precisions if name == "map" else self.areas_under_roc

    @cached_property
    def _answers(self) -> list[list[int]]:
        return [row.nonzero()[:, 0].tolist() for row in self.truth]


# ---- Zero-shot classification: a clip takes the class whose texts lie nearest.

ZERO_SHOT_METRICS = ("acc", "top5", "map")


def class_texts(
    classes: Classes,
    clips: Sequence[Annotations],
    prompts: Sequence[str],
    descriptions: Mapping[str, Sequence[str]],
) -> dict[str, list[str]]:
    """The texts that stand for each class: its prompts, then its descriptions.

    If no prompt is given and each class has just one caption in the data, that is its prompt.
    """
    captions: list[set[str]] = [set() for _ in classes.names]
    for clip in clips:
        for number in classes.numbers(clip.labels):
            captions[number].update(clip.captions)
    use_captions = not prompts and all(len(some) == 1 for some in captions)
    return {
        name: [
            *(own if use_captions else fill_prompts(prompts, name)),
            *descriptions.get(spoken(name), ()),
        ]
        for name, own in zip(classes.names, captions, strict=True)
    }


def class_means(texts: Tensor, counts: Sequence[int]) -> Tensor:
    """Average (texts, dim) into (classes, dim). Class after class has `counts` texts each."""
    return F.normalize(torch.stack([some.double().mean(0) for some in texts.split(list(counts))]))


def class_cosines(audio: Tensor, means: Tensor) -> Tensor:
    """Score (clips, classes). Equal embeddings are scored once, so that they tie exactly."""
    (clips, rows), (classes, columns) = (
        x.double().unique(dim=0, return_inverse=True) for x in (audio, means)
    )
    return (clips @ classes.T)[rows[:, None], columns]
