"""What is trained: the part of a run that the loop knows nothing about."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from training.data.batch import Batch
from training.evaluation.outcome import Outcome
from training.evaluation.validation_set import ValidationSet
from training.optim.optimizers import Optimizers


class Task(Protocol):
    outcomes: dict[str, Outcome]
    """Of the latest evaluation, by set."""

    @property
    def model(self) -> nn.Module:
        """The module that is optimized. Each of its outputs has a row for each sample."""

    def before_step(self, step: int) -> bool:
        """Return whether parameters have just been frozen."""

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        """The arguments of the model's forward pass."""

    def losses(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """(batch,), for this rank's samples; the mean over all ranks' is the loss."""

    def optimizers(self, total_steps: int) -> Optimizers: ...

    def after_update(self) -> None:
        """Bring the weights back within their limits."""

    def scalars(self) -> dict[str, float]:
        """Values to log beside the loss. Called on every rank."""

    def flops(self, batch: Batch) -> float | None:
        """The arithmetic of a step on this rank's batch, if it is known."""

    def evaluate(self, model: Any, sets: Sequence[ValidationSet]) -> dict[str, float]:
        """The metrics of the whole model, by `<set>/<metric>`, the same on every rank."""

    def metric_keys(self, sets: Sequence[ValidationSet]) -> list[str]:
        """Those of its keys that a checkpoint can be chosen by."""

    def parts(self) -> dict[str, nn.Module]:
        """The modules that a checkpoint holds, by their names there."""

    def describe(self, folder: Path) -> None:
        """Write the files that it takes, besides the weights, to load a checkpoint as a model."""
