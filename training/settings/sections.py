"""The settings of a run, in sections."""

import json
import os
import re
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Literal

from open_clap.audio.specaugment import SpecAugmentConfig
from open_clap.config import ModelConfig
from open_clap.errors import InputError, flag, require_positive, require_range
from open_clap.io.urls import without_secrets
from open_clap.plugins import reference_to
from training.settings.data import DataConfig
from training.settings.evaluation import EvaluationConfig, ProbeConfig
from training.settings.methods import (
    AugmentConfig,
    LossConfig,
    ShortcutConfig,
    Side,
    TuningConfig,
    kind_of,
    require_unused,
)
from training.settings.optim import OptimConfig

# ---- The settings of what a run shows, and where.


@dataclass(frozen=True, kw_only=True)
class TrackingConfig:
    """Report and trackers"""

    report_to: str = ""
    """Trackers besides the JSONL files: tensorboard, wandb, both with a comma, or all."""
    examples: bool = True
    """Show some validation clips and captions in report.html and TensorBoard. --no-examples keeps
    audio and captions out of all that the run writes or sends."""
    wandb_examples: bool = False
    """Send those clips and captions to Weights & Biases too."""
    wandb_project: str | None = None
    """By default WANDB_PROJECT, or else open_clap."""
    wandb_group: str | None = None
    """A name under which W&B shows several runs together."""
    wandb_notes: str = ""
    """Describes the run in W&B, and names it there if it has no --name."""
    wandb_id: str | None = None
    """The W&B run to continue. By default each run folder has one of its own."""

    def __post_init__(self) -> None:
        if unknown := self.trackers - {"tensorboard", "wandb"}:
            raise InputError(f"--report-to takes tensorboard, wandb or all, got {unknown.pop()!r}")

    @property
    def trackers(self) -> set[str]:
        names = self.report_to.replace("all", "tensorboard,wandb").replace(",", " ")
        return set(names.split()) - {"none"}


# ---- Every setting of a run. A field is a flag and a YAML key; its docstring is the help.

PrecisionName = Literal["auto", "fp32", "bf16", "amp", "fp16"]
PRETRAINED = ("pretrained", "pretrained_audio", "pretrained_text")


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """Batches, length and intervals"""

    batch_size: int | None = 64
    """Pairs per optimizer step on each rank."""
    global_batch_size: int | None = None
    """Pairs per optimizer step over all ranks, in place of --batch-size."""
    micro_batch_size: int | None = None
    """Most pairs that a rank holds activations for at once. Each still sees all negatives."""
    epochs: int | None = 32
    """Passes over the training data."""
    max_steps: int | None = None
    """Optimizer steps, in place of --epochs."""
    min_steps: int | None = None
    """Go on for this many steps if the epochs have fewer. Giving a length without it lifts it."""
    seed: int = 4242
    """Decides the starting weights, the order of the data, crops, masks and dropout."""
    log_every: int = 100
    """Steps between lines of train.jsonl. Only then does the host wait for the device."""
    eval: bool = True
    """With --no-eval, the validation data is never opened."""
    val_frequency: int | None = 1
    """Epochs between evaluations; with 0, only the final one runs."""
    val_every: int | None = None
    """Steps between evaluations, in place of --val-frequency."""
    val_at_start: bool = False
    """Also evaluate the starting weights, as step 0."""
    save_frequency: int | None = 1
    """Epochs between checkpoints; with 0, only the final one is written."""
    save_every: int | None = None
    """Steps between checkpoints, in place of --save-frequency."""
    save_most_recent: bool = False
    """Also save after each epoch. Later checkpoints replace these."""
    save_minutes: float | None = 30.0
    """Also save when this long has passed since the last checkpoint. Later ones replace these."""

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "global_batch_size", "micro_batch_size")
        require_positive(self, "epochs", "max_steps", "min_steps", "log_every", "save_minutes")
        require_range(self, "seed", "val_frequency", "val_every", "save_frequency", "save_every")
        for one, other in (("batch_size", "global_batch_size"), ("epochs", "max_steps")):
            if getattr(self, one) is None and getattr(self, other) is None:
                raise InputError(f"give {flag(one)} or {flag(other)}")


@dataclass(frozen=True, kw_only=True)
class HardwareConfig:
    """Hardware"""

    device: str = "auto"
    """cpu, cuda (one GPU for each rank) or cuda:N. auto is cuda where there is a GPU."""
    precision: PrecisionName = "auto"
    """amp (or fp16) is float16 with a GradScaler, very slow on a CPU. auto is bf16 where the
    hardware has it, else amp on a GPU with tensor cores, else fp32. Weights, spectrograms and the
    loss are always float32."""
    compile: bool | None = None
    """Compile the towers' blocks. By default on CUDA, in a run that is long enough to gain."""
    kernels: bool | None = None
    """Run HTS-AT on our own kernels: Triton's on a GPU, and on a CPU C++ that is built at the
    start. Training takes them wherever they can run and pay; other commands, if asked."""
    cuda_graphs: bool | None = None
    """Record the towers' passes at the start, and replay each with one launch. By default
    wherever that works."""
    threads: int | None = None
    """CPU threads of each rank. By default, a node's ranks share its cores evenly."""
    dist_backend: Literal["auto", "nccl", "gloo"] = "auto"
    """auto is nccl where each rank has its own GPU, else gloo."""
    parallel: Literal["ddp", "fsdp", "horovod"] = "ddp"
    """ddp and horovod keep the whole model on each rank; fsdp shares it out, with the optimizers'
    state. --horovod is short for --parallel horovod."""
    use_bn_sync: bool = False
    """Take batch norm's statistics over all ranks' clips."""
    grad_checkpointing: bool = False
    """Save memory by running each of the towers' blocks again in the backward pass."""
    deterministic: bool = False
    """Use only GPU kernels that repeat exactly, which are slower. Those of a CPU always do."""
    hang_timeout: float | None = 1800.0
    """End the job if no rank has moved for this many seconds."""
    join_timeout: float = 600.0
    """Seconds to wait for the other ranks at the start."""

    def __post_init__(self) -> None:
        require_positive(self, "threads", "hang_timeout", "join_timeout")
        if self.cuda_graphs and (
            self.parallel == "fsdp" or self.use_bn_sync or self.grad_checkpointing
        ):
            raise InputError(
                "--cuda-graphs does not go with --parallel fsdp, --use-bn-sync or "
                "--grad-checkpointing"
            )
        if self.parallel == "horovod" and self.dist_backend != "auto":
            raise InputError("--dist-backend has no effect on Horovod, whose build decides")


@dataclass(frozen=True, kw_only=True)
class KeepingConfig:
    """Checkpoints to keep, and stopping early"""

    keep_checkpoints: int | None = None
    """Keep only this many of the newest checkpoints, besides the best; by default all."""
    save_top_performance: int = 0
    """Also save, and keep, this many steps with the best score in evaluation."""
    top_k_checkpoint_select_dataset: str = "all"
    """The validation set that gives the score; all is all of them together."""
    top_k_checkpoint_select_metric: str = "_R@10"
    """The score: a metric, or how several end, whose mean is then taken."""
    top_k_checkpoint_select_mode: Literal["auto", "max", "min"] = "auto"
    """Whether the highest or the lowest score is best; auto is min for losses and ranks."""
    early_stop_patience: int | None = None
    """Finish the run after this many evaluations in a row that do not better that score. The
    final model is then the best."""
    early_stop_min_delta: float = 0.0
    """A smaller gain than this is none."""

    def __post_init__(self) -> None:
        require_positive(self, "keep_checkpoints", "early_stop_patience")
        require_range(self, "save_top_performance", "early_stop_min_delta")
        if not self.early_stop_patience:
            require_unused(self, "needs --early-stop-patience", "early_stop_min_delta")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Run folder and starting weights"""

    output: str | None = None
    """The run folder; by default <logs>/<name>."""
    logs: str = "./logs/"
    """Parent of the run folder. Under torchrun, put -- after the module's name to use this flag."""
    name: str | None = None
    """The run's name; by default the time and the towers."""
    remote_sync: str | None = None
    """Keep a copy of the run folder at this s3://, gs:// or file:// URL. On an empty disk, the same
    command resumes from it."""
    pretrained: str | None = None
    """The weights and the model settings of a run folder, one of its checkpoints, a model folder, a
    transformers CLAP name or folder, or a LAION-CLAP checkpoint."""
    pretrained_audio: str | None = None
    """Start just the audio tower from such a model, or from an AudioSet checkpoint of HTS-AT or
    PANN."""
    pretrained_text: str | None = None
    """Start just the text tower, with its tokenizer, from such a model."""
    skip_mismatch: bool = False
    """Load the pretrained tensors whose names and shapes fit, and list the others."""
    trust_code: bool = False
    """Let a model whose tower is somebody's own file.py:Class run that code when it is loaded."""
    fork_from: str | None = None
    """Start a new run from another's checkpoint: its weights, optimizers, step and, unless given,
    settings."""
    copy_codebase: bool = False
    """Copy the source of this library and trainer to the run folder's code/."""
    profile: bool = False
    """Trace three steps, after the first ten, into the run folder's profile/."""
    callbacks: list[dict[str, Any]] = field(default_factory=list)
    """Only in YAML: each has a `class`, as file.py:Name, and that class's arguments."""

    def __post_init__(self) -> None:
        if self.remote_sync and not re.match(r"(s3://|gs://|file:///)[^/?]", self.remote_sync):
            raise InputError("--remote-sync takes a folder's s3://, gs:// or file:/// URL")
        if self.skip_mismatch and not any(getattr(self, name) for name in PRETRAINED):
            raise InputError("--skip-mismatch has no effect without pretrained weights")


@dataclass(frozen=True)
class Start:
    """All that decides the weights of a model before its first step."""

    model: ModelConfig
    run: RunConfig
    seed: int
    init: str | None
    student_side: Side | None = None
    """Whose tower is new, even where `run.pretrained` has one like it."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    run: RunConfig = field(default_factory=RunConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    data: DataConfig = field(default_factory=DataConfig)
    loop: LoopConfig = field(default_factory=LoopConfig)
    keeping: KeepingConfig = field(default_factory=KeepingConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    tuning: TuningConfig = field(default_factory=TuningConfig)
    shortcuts: ShortcutConfig = field(default_factory=ShortcutConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    spec_augment: SpecAugmentConfig = field(default_factory=SpecAugmentConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def __post_init__(self) -> None:
        self._check_loss()
        if "frames" in self.loss.names:
            object.__setattr__(self, "model", replace(self.model, frame_head=True))
        if self.optim.on_non_finite == "stop" and self.hardware.precision in ("amp", "fp16"):
            raise InputError(
                "float16 finds its loss scale by overflowing: use --on-non-finite skip"
            )
        if self.tuning.init and self.run.pretrained and not self.run.skip_mismatch:
            raise InputError("--init has no effect, since --pretrained gives all the weights")

    def _check_loss(self) -> None:
        has_mlps = self.model.clap_mlploss
        kinds = [*map(kind_of, self.loss.terms(has_mlps))]
        if has_mlps and "siglip" in kinds:
            raise InputError("--loss siglip has one scale and one bias: add --no-clap-mlploss")
        has_use = self.loss.has_own_terms or self.loss.student_side
        if has_mlps and not (has_use or "mlp" in kinds or "teacher" in kinds):
            raise InputError("--clap-mlploss scores by MLPs that only the loss term mlp trains")
        if "mlp" in kinds and not has_mlps:
            raise InputError("the loss term mlp needs --clap-mlploss")
        if self.augment.mixup and (
            unfit := self.loss.names & {"multi-positive", "supcon", "order", "caption"}
        ):
            raise InputError(f"the loss term {min(unfit)} has no targets for --mixup's mixtures")
        if "teacher-audio" in kinds and (timed := self.loss.names & {"frames", "order"}):
            raise InputError(f"the views of teacher-audio keep no times, which {min(timed)} needs")
        if self.loss.student_side == "text":
            require_unused(self.augment, "has no effect on a text student", *vars(self.augment))
        if "self-distillation" in kinds and not self.shortcuts.drop_tokens:
            raise InputError("the loss term self-distillation predicts what --drop-tokens drops")

    @property
    def start(self) -> Start:
        start = Start(self.model, self.run, self.loop.seed, self.tuning.init)
        if (side := self.loss.student_side) and not self.run.pretrained:
            run = replace(self.run, pretrained=self.loss.teacher[0])
            return replace(start, run=run, student_side=side)
        return start

    @property
    def runs_towers_once(self) -> bool:
        sides = [side] if (side := self.loss.student_side) else ["audio", "text"]
        return self.shortcuts.cache_frozen and all(map(self.tuning.freezes, sides))

    @property
    def embeds_once(self) -> bool:
        """Whether a probe's training clips give the same features in every epoch."""
        varies = self.augment != AugmentConfig() or self.shortcuts.cache_views
        return self.probe.lp_freeze and not varies


@dataclass(frozen=True)
class BulkSettings:
    """The sections that `training.embed` and `training.score` read."""

    start: Start
    data: DataConfig
    evaluation: EvaluationConfig
    hardware: HardwareConfig


def default_run_name() -> str | None:
    """What a job script calls a run that was given no name, so that a requeued job finds it."""
    return os.environ.get("OPEN_CLAP_RUN_NAME")


def flatten(section: Any) -> dict[str, Any]:
    """The values of a section and those within it, by field name, as plain YAML or JSON data."""
    flat = {}
    for name, value in vars(section).items():
        if is_dataclass(value):
            flat.update(flatten(value))
        else:
            # A class or an object among the losses or the callbacks is known by its name.
            flat[name] = json.loads(json.dumps(value, default=reference_to))
    return flat


def default_settings() -> dict[str, Any]:
    return flatten(Settings())


def public_settings(settings: Settings) -> dict[str, Any]:
    """Flatten the settings for a file or a tracker, without the secrets in their URLs."""
    return without_secrets(flatten(settings))


# ---- How long a run is, and at which steps it logs, evaluates and saves.


@dataclass(frozen=True)
class StepSchedule:
    """A `step` here is the number of steps done. Everything is due at the last one."""

    config: LoopConfig
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        config = self.config
        of_epochs = (config.epochs or 0) * self.steps_per_epoch
        return config.max_steps or max(of_epochs, config.min_steps or 0)

    def epoch_of(self, step: int) -> int:
        """The epoch that a step is part of; both count from 1."""
        return (step - 1) // self.steps_per_epoch + 1

    def left_in_epoch(self, step: int) -> int:
        return min(self.steps_per_epoch - step % self.steps_per_epoch, self.total_steps - step)

    def log_due(self, step: int) -> bool:
        return self._due(step, self.config.log_every)

    def validation_due(self, step: int, own: LoopConfig) -> bool:
        """Whether a set with its `own` intervals is to be evaluated at this step."""
        if step == 0:
            return own.val_at_start
        return self._due(step, self._in_steps(own.val_every, own.val_frequency))

    def save_due(self, step: int) -> bool:
        return self._due(step, self._in_steps(self.config.save_every, self.config.save_frequency))

    def is_most_recent(self, step: int) -> bool:
        """Whether the step gets a checkpoint that later ones replace."""
        return self.config.save_most_recent and step % self.steps_per_epoch == 0

    def _in_steps(self, steps: int | None, epochs: int | None) -> int:
        # Where `min_steps` stretches a run, it is not evaluated or saved any more often.
        stretched = self.total_steps // (self.config.epochs or self.total_steps)
        per_epoch = self.steps_per_epoch if self.config.max_steps else stretched
        return steps or (epochs or 0) * per_epoch

    def _due(self, step: int, every: int) -> bool:
        return step == self.total_steps or (every > 0 and step % every == 0)
