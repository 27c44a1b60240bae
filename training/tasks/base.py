"""The base class of tasks. A task is all that the `Trainer` does not know about a run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from open_clap.config import History
from open_clap.errors import InputError
from open_clap.model import CLAP
from open_clap.weights.checkpoint import checkpoints_in
from open_clap.weights.folder import EMA_FOLDER
from open_clap.weights.history import at_step, history_of, read_history, with_run
from open_clap.weights.loading import history_from
from open_clap.weights.locate import open_pretrained
from training.checkpoint import identity
from training.checkpoint.folder import RunFolder, read_records
from training.checkpoint.restore import LOSSES_PART
from training.checkpoint.retention import Results
from training.data.batch import Batch
from training.data.data import Data
from training.data.source import warn_of_omissions
from training.distributed.world import World
from training.evaluation.embed import Embedder
from training.evaluation.outcome import Outcome
from training.evaluation.reports.tables import changes_table
from training.evaluation.validation_set import ValidationSet, open_validation
from training.optim.optimizers import Optimizers
from training.settings.from_weights import checkpoint_named
from training.settings.methods import kind_of
from training.settings.sections import PRETRAINED, Settings, StepSchedule, default_settings, flatten


class Task(ABC):
    """Builds a model, turns batches into named outputs and loss terms, evaluates and exports.

    Making one opens and checks its data. The methods below are in the order of their use.
    """

    command: str
    """The module of `training` that runs it."""
    exports_outcomes = False
    """Whether `export` needs the `outcomes` of the last evaluation."""
    saves_whole_model = True
    """Whether a checkpoint replaces all of the starting weights."""
    why_no_graphs: str | None = None
    """Why CUDA graphs cannot replay its towers, if they cannot."""
    has_users_terms = False
    """Whether a program holds any of the `loss_modules`, and so expects their trained weights."""
    starts_trained = False
    """Whether it starts from a trained model, whose scores are worth comparing with."""
    model: nn.Module
    """The module that is trained, once `build_model` has been called."""

    def __init__(self, settings: Settings, world: World, data: Data) -> None:
        self.settings, self.world, self.data = settings, world, data
        self.data_parallel_group = world
        """The ranks that share each batch."""
        self.validation: list[ValidationSet] = []
        if settings.loop.eval:
            self.validation = open_validation(
                *(data.catalog, settings.evaluation, settings.loop, world, self.detects(settings)),
                student_side=settings.loss.student_side,
                held_out=data.held_out,
            )
        self.loss_modules = nn.ModuleDict()
        """The loss terms that have parameters or buffers, by name."""
        self.term_weights: dict[str, float] = {}
        """By name; a term that is not listed has a weight of 1."""
        self.base_names: list[str] = []
        """Those of the `weights` that never change, and that checkpoints are to leave out."""
        self.averages: Mapping[str, Tensor] = {}
        """The moving average of the trained weights, if the run keeps one."""
        self.outcomes: dict[str, Outcome] = {}
        """Of the latest evaluation, by set."""
        self.start_results: Results = None
        """The main scores of the weights that the run started from, if they are known."""

    @staticmethod
    def detects(settings: Settings) -> bool:
        """Whether sets with events are scored by detection too."""
        return False

    def fingerprints(self) -> dict[str, list[str]]:
        """Identify the data, by the setting that names it, so that a resume can notice a change."""
        sets = [f"{data.name}={data.source.fingerprint}" for data in self.validation]
        of_effects = self.data.effects.fingerprints()
        return {"train_data": self.data.fingerprints(), "val_data": sets, **of_effects}

    def content_fingerprints(self, resuming: bool) -> dict[str, list[str]]:
        """Identify the audio, the weights and the user's code. Called on rank 0 alone.

        Args:
            resuming: whether a checkpoint is about to be loaded.
        """
        settings, model = self.settings, self.settings.model
        weights = {name: getattr(settings.run, name) for name in PRETRAINED}
        if resuming and self.saves_whole_model:
            weights = {}
        teachers = [*map(identity.of_weights, settings.loss.teacher)]
        return {
            "train_audio": identity.of_audio(self.data.sources),
            **self.data.shard_fingerprints(),
            "val_audio": identity.of_audio(data.source for data in self.validation),
            "tower_code": [*map(identity.of_code, (model.amodel, model.tmodel))],
            "loss_code": [identity.of_code(kind_of(one)) for one in settings.loss.terms()],
            **{name: [identity.of_weights(one)] for name, one in weights.items() if one},
            **({"teacher": teachers} if teachers else {}),
        }

    @abstractmethod
    def build_model(self) -> None:
        """Set `model`, and check that it can take the data. Must not talk to other ranks."""

    def begin_history(self, model: CLAP) -> None:
        """Add this run to the history of the model that it is about to train."""
        settings, run, defaults = self.settings, self.settings.run, default_settings()
        # What the run started from may have changed since, or gone.
        saved = checkpoints_in(RunFolder(Path(run.output or "")).checkpoints)
        for checkpoint in saved:
            with suppress(InputError):
                if history := read_history(checkpoint):
                    self._history = model.history = history
                    return
        if saved:
            # An earlier release began this run, and recorded no more than the settings say.
            history = History(hub_models=model.history.hub_models)
        elif run.fork_from:
            history = history_from(open_pretrained(checkpoint_named(run.fork_from)))
        else:
            history = history_of(model)
        given = flatten(settings)
        steps = StepSchedule(settings.loop, self.data.order.steps_per_epoch).total_steps
        given["warmup"] = settings.optim.warmup_steps(steps)
        if run.fork_from:
            given |= dict.fromkeys(PRETRAINED)
        sections = settings.loss, settings.tuning, settings.optim, settings.shortcuts
        names = [
            n for one in (*sections, settings.augment, settings.spec_augment) for n in vars(one)
        ]
        names += ["dataset_proportion", "class_balanced", "text_augment_selection", "min_views"]
        if self.command != "main":
            given["loss"] = f"{settings.probe.lp_loss} (under a classifier)"
        unusual = [n for n in names if given[n] != defaults[n] and n != "max_warmup_share"]
        self._history = model.history = with_run(history, given, unusual, self.data.clips)

    def require_fit(self, model: CLAP, teachers: Sequence[CLAP] = ()) -> None:
        """Find out now, not after hours of training, if the model cannot take the data."""
        self.data.require_fit(model, teachers)
        for data in self.validation:
            if data.source.has_audio:
                data.require_usable_clip(model)

    @abstractmethod
    def metric_keys(self) -> list[str]:
        """List the keys of `evaluate` that a checkpoint can be chosen by."""

    @abstractmethod
    def describe(self, folder: Path) -> None:
        """Write the files that it takes, besides the weights, to load a checkpoint as a model."""

    @abstractmethod
    def parts(self) -> dict[str, nn.Module]:
        """Return the modules that a checkpoint holds, by their names there."""

    def weights(self) -> dict[str, Tensor]:
        """Return the tensors of the parts and of the loss terms, by their names in a checkpoint."""
        parts = self.parts().items()
        own = {f"{part}.{n}": one for part, some in parts for n, one in some.state_dict().items()}
        return own | {name: one.detach() for name, one in self.term_tensors().items()}

    def term_tensors(self) -> dict[str, Tensor]:
        """Return the loss terms' own tensors. A term may also hold the model, or a part of it."""
        shared, prefix = {*self.model.modules(), *self.model.parameters()}, f"{LOSSES_PART}."
        modules = self.loss_modules.named_modules(prefix=LOSSES_PART, remove_duplicate=False)
        others = tuple(f"{name}." for name, module in modules if module in shared)
        found = self.loss_modules.state_dict(prefix=prefix, keep_vars=True).items()
        return {name: one for name, one in found if not (name.startswith(others) or one in shared)}

    def term_parameters(self) -> dict[str, nn.Parameter]:
        named, of_model = (
            self.loss_modules.named_parameters(LOSSES_PART),
            {*self.model.parameters()},
        )
        return {name: one for name, one in named if one not in of_model}

    def after_fork(self, checkpoint: Path) -> None:
        """Apply the settings that differ from those of the run whose checkpoint was just loaded."""
        return

    @abstractmethod
    def prepare(self) -> None:
        """Do any work that all ranks do together before the first step."""

    @abstractmethod
    def optimizers(self, total_steps: int) -> Optimizers: ...

    def warn_of_omissions(self) -> None:
        self.data.warn_of_omissions()
        for data in self.validation:
            warn_of_omissions(data.source)
            data.warn_of_strays()

    def cache_frozen(self, model: Any, folder: Path) -> None:
        """Store the frozen towers' outputs for `batches`. Called on every rank."""
        return

    @property
    def embedder(self) -> Embedder:
        settings = self.settings
        return Embedder(self.world, settings.evaluation.eval_batch_size, settings.data)

    @abstractmethod
    def batches(self, steps: range) -> Generator[Batch, None, None]:
        """Yield this rank's batch for each of these steps, which count from 0."""

    def before_step(self, step: int) -> bool:
        """Change the model as a schedule says. Return whether that has frozen parameters."""
        return False

    @abstractmethod
    def forward(self, model: Callable[..., Any], batch: Batch, tokens: bool) -> dict[str, Tensor]:
        """Run the parallelized model, and name its outputs. Each has a row for each sample.

        Args:
            tokens: False in a pass for the global terms alone, whose outputs are kept.
        """

    def global_terms(self, outputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        """Compute the terms that compare samples, each (batch,), from a rank's whole batch."""
        return {}

    def per_clip_terms(self, outputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        """Compute the terms that score each sample alone, each (batch,), from a micro-batch."""
        return {}

    def weighted_sum(self, terms: Mapping[str, Tensor]) -> Tensor:
        """Add up terms to each sample's loss (batch,). Its mean over all ranks is the loss."""
        weighted = ((self.term_weights.get(name, 1), values) for name, values in terms.items())
        first, *rest = (values if weight == 1 else weight * values for weight, values in weighted)
        return sum(rest, first)

    @abstractmethod
    def after_update(self) -> None:
        """Bring the weights back within their limits."""

    @abstractmethod
    def scalars(self) -> dict[str, float]:
        """Return values to log beside the loss. Called on every rank."""

    def flops(self, batch: Batch) -> float | None:
        """Count the arithmetic of a step on this rank's batch, if it is known."""
        return None

    @abstractmethod
    def evaluate(self, model: Any, sets: Sequence[ValidationSet]) -> dict[str, float]:
        """Score the whole model, by `<set>/<metric>`, with the same result on every rank."""

    def end_history(self, model: CLAP, folder: Path, step: int, moved: str = "") -> None:
        """Complete the history of a model that is about to be written to `folder`, in the run's."""
        records = {one["step"]: one for one in read_records(RunFolder(folder.parent).results)}
        scores = records.get(step), self.start_results
        model.history = at_step(self._history, step, *scores, folder.name == EMA_FOLDER, moved)

    @abstractmethod
    def export(self, model: Any, folder: Path, step: int) -> None:
        """Write the whole model to a new folder within the run's. Called on rank 0."""

    @abstractmethod
    def result(self, folder: RunFolder) -> dict[str, Any]:
        """Check a finished run's model, and read what the command prints for it."""

    def summary(self, folder: RunFolder) -> str:
        """Say in a few lines what a finished run has changed, if its start is known."""
        if not (history := read_history(folder.model)):
            return ""
        return changes_table(history.stages[-1], [data.name for data in self.validation])
