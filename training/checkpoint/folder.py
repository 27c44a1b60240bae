"""The run folder: its layout, its lock, its logs and the files that describe the run."""

import fcntl
import json
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

import open_clap
from open_clap.errors import InputError
from open_clap.io.atomic import naming_write_errors, write_text
from open_clap.io.claims import locked
from open_clap.io.formats import strict_json
from open_clap.towers.base import towers_of
from open_clap.weights.checkpoint import checkpoints_in
from open_clap.weights.folder import EMA_FOLDER
from training.checkpoint.identity import Identity
from training.evaluation.reports.tables import aligned
from training.settings.config_file import CONFIG_FILE, config_text
from training.settings.installation import versions

# ---- The logs with one JSON object for each step.


def read_records(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a log; a kill may have cut the last one short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


class JsonlLog:
    def __init__(self, path: Path, last_step: int) -> None:
        """Continue a log, dropping the steps after `last_step`, which will be taken again."""
        self.path = path
        earlier = read_records(path) if last_step >= 0 else []
        kept = [record for record in earlier if record["step"] <= last_step]
        write_text(path, "".join(map(_line, kept)))

    def append(self, record: Mapping[str, float]) -> None:
        with naming_write_errors(f"cannot write {self.path}"), self.path.open("a") as file:
            file.write(_line(record))


def _line(record: Mapping[str, float | None]) -> str:
    return strict_json(record) + "\n"


# ---- The run folder: its layout, its lock, and the files that describe the run.

WRITTEN_BY_A_RUN = (
    *(CONFIG_FILE, "struct.txt", "train.jsonl", "results.jsonl", "report.html", "examples.json"),
    *("checkpoints", "model", EMA_FOLDER, "tensorboard", "frozen-outputs"),
    *("base-*.safetensors", "code/open_clap", "code/training", "profile/rank*", "linear_probe*"),
)
LEVELS = 2


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files. Only rank 0 writes through this."""

    path: Path

    @property
    def model(self) -> Path:
        """The final model's folder.

        It is written last, so it is also the sign of a finished run.
        """
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def frozen(self) -> Path:
        """The outputs that `--cache-frozen` stores, until the run has finished."""
        return self.path / "frozen-outputs"

    @property
    def results(self) -> Path:
        return self.path / "results.jsonl"

    @property
    def train_log(self) -> Path:
        return self.path / "train.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def examples(self) -> Path:
        """The clips and pictures that the report shows."""
        return self.path / "examples.json"

    @property
    def config(self) -> Path:
        return self.path / CONFIG_FILE

    @property
    def identity(self) -> Path:
        return self.path / "run.json"

    def has_unfinished_run(self) -> bool:
        return self.identity.is_file() and not self.model.exists()

    def earlier_run(self) -> Identity | None:
        """The run to continue. One that stopped before it saved anything binds nobody."""
        if not self.identity.is_file():
            if found := [one for name in WRITTEN_BY_A_RUN for one in self.path.glob(name)]:
                raise InputError(
                    f"{self.path} is not a run folder, and training would overwrite its "
                    f"{found[0].relative_to(self.path)}: choose another --output"
                )
            return None
        # This also refuses another program's file of that name.
        identity = Identity.read(self.identity)
        return identity if self.latest_weights() else None

    def latest_weights(self) -> Path | None:
        """The final model, or else the newest checkpoint."""
        saved = [self.model] if self.model.exists() else checkpoints_in(self.checkpoints)
        return saved[-1] if saved else None

    def locked(self) -> AbstractContextManager[None]:
        """Create the folder and keep other jobs out of it."""
        # A loader's workers may outlive a kill.
        return locked(self.path / ".lock", f"another job is training in {self.path}", fcntl.lockf)

    def describe(self, identity: Identity, settings: Mapping[str, Any], model: nn.Module) -> None:
        """Write `run.json`, `config.yaml` from the flat `settings`, and `struct.txt`."""
        identity.write(self.identity)
        write_text(self.config, config_text(settings, versions()))
        write_text(self.path / "struct.txt", summarise(model))
        if settings["copy_codebase"]:
            skipped = shutil.ignore_patterns("__pycache__")
            for source in (Path(open_clap.__path__[0]), Path(__file__).parents[1]):
                shutil.copytree(
                    source, self.path / "code" / source.name, ignore=skipped, dirs_exist_ok=True
                )


def summarise(model: nn.Module) -> str:
    """Make the text of `struct.txt`: each module's parameters, and then the modules in full."""
    blocks = {block for tower in towers_of(model) for block in tower.blocks()}
    rows = [["module", "parameters", "trained"]]
    for name, module in model.named_modules():
        counts = [(one.numel(), one.requires_grad) for one in module.parameters()]
        if counts and (name.count(".") < LEVELS or module in blocks):
            total, trained = sum(n for n, _ in counts), sum(n for n, on in counts if on)
            rows.append([name or "all", f"{total:>13,}", f"{trained:>13,}"])
    return "\n".join([*aligned(rows), "", f"{model}\n"])
