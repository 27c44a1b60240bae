"""What pretraining and a probe each do in their own way, from their data to their model."""

from collections.abc import Generator
from typing import Any, Protocol

from training.data.batch import Batch
from training.data.data import Data
from training.distributed.world import World
from training.run.folder import RunFolder
from training.state import TrainState
from training.task import Task


class Experiment(Protocol):
    """Making one opens and checks its data."""

    command: str
    data: Data
    learners: World
    """The ranks that share each batch."""

    def fingerprints(self) -> dict[str, list[str]]: ...

    def create_task(self) -> Task:
        """Build the model, and check that it can take the data. Must not communicate."""

    def prepare(self) -> None:
        """Work that all ranks do together before the first step."""

    def batches(self, steps: range) -> Generator[Batch, None, None]: ...

    def finish(self, state: TrainState, folder: RunFolder) -> None:
        """Write `model/`, last of all. Called on every rank."""

    def result(self, folder: RunFolder) -> dict[str, Any]:
        """What the command prints for a finished run."""
