"""TensorBoard and Weights & Biases. Only rank 0 opens them."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from open_clap.errors import InputError
from training.settings.sections import Settings, flatten


class Tracker(Protocol):
    def log(self, step: int, scalars: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, last_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what an interrupted attempt logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=last_step + 1)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, run_id: str, settings: Settings) -> None:
        if not find_spec("wandb"):
            raise InputError("--report-to wandb needs the wandb package: pip install wandb")
        import wandb

        try:
            self._run = wandb.init(
                project=wandb.setup().settings.project or "open_clap",
                name=settings.run.name or folder.name,
                id=run_id,
                resume="allow",
                dir=folder,
                config=flatten(settings),
            )
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start (WANDB_MODE=offline needs no account): {error}"
            ) from error
        # W&B's own step cannot go back, as ours does on a resume.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self) -> None:
        self._run.finish()


def open_trackers(folder: Path, run_id: str, settings: Settings, last_step: int) -> list[Tracker]:
    trackers: list[Tracker] = []
    if "wandb" in settings.run.trackers:
        trackers.append(WeightsAndBiases(folder, run_id, settings))
    if "tensorboard" in settings.run.trackers:
        trackers.append(TensorBoard(folder, last_step))
    return trackers
