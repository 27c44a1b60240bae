"""What scoring a set gives: its metrics, and the answers for each clip behind them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from training.data.classes import Classes
from training.evaluation.classification import Classification
from training.evaluation.event_metrics import Timeline
from training.evaluation.retrieval import Retrieval
from training.evaluation.validation_set import ValidationSet

log = logging.getLogger(__name__)


class Retrieved(NamedTuple):
    clips: list[int]
    """Indices in the source."""
    captions: list[str]
    retrieval: Retrieval
    sample: Tensor
    """(some clips, some clips): their similarities with the first caption of each."""


class Classified(NamedTuple):
    clips: list[int]
    """Indices in the source, of the clips that have one of the classes."""
    classes: Classes
    classification: Classification
    probabilities: Tensor
    """(clips, classes)."""


class Detected(NamedTuple):
    timelines: dict[int, Timeline]
    """By each clip's index in the source. Their scores are smoothed."""
    classes: Sequence[str]
    by_class: dict[str, dict[str, float]]
    threshold: float


@dataclass
class Outcome:
    metrics: dict[str, float] = field(default_factory=dict)
    retrieved: Retrieved | None = None
    classified: Classified | None = None
    detected: Detected | None = None

    def add_classes(
        self,
        data: ValidationSet,
        clips: Sequence[int],
        classes: Classes,
        scores: Tensor,
        probabilities: Tensor,
    ) -> Classification | None:
        """Keep the (clips, classes) scores of the clips that have a class, and count the others."""
        truth = classes.multi_hot([data.annotations[clip].labels for clip in clips]).bool()
        rows = truth.any(1).nonzero()[:, 0].tolist()
        if len(rows) < len(clips):
            self.metrics["num_unlabelled"] = len(clips) - len(rows)
        if not rows:
            return None
        self.metrics["num_classes"] = len(classes)
        classification = Classification(scores[rows], truth[rows])
        kept = [clips[row] for row in rows]
        self.classified = Classified(kept, classes, classification, probabilities[rows])
        return classification


def flat_metrics(outcomes: Mapping[str, Outcome]) -> dict[str, float]:
    """Join the sets' metrics, under keys `<set>/<metric>`."""
    return {f"{name}/{key}": v for name, one in outcomes.items() for key, v in one.metrics.items()}


def ema_key(key: str) -> str:
    """The key under which the moving average's `<set>/<metric>` is reported."""
    return "-ema/".join(key.rsplit("/", 1))


def can_be_ranked(name: str, *scores: Tensor) -> bool:
    """Whether all scores are finite.

    A NaN compares as false with everything, and would rank first.
    """
    if not (usable := all(len(some) and some.isfinite().all() for some in scores)):
        log.warning("%s: no metrics, for want of finite embeddings", name)
    return usable
