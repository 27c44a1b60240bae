"""The settings of the optimizers and their schedules."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from open_clap.errors import InputError, require_positive, require_range
from training.settings.methods import require_unused

GROUPS = ("audio", "text", "projections", "scales")
# What --split-opt has a pair of flags for, and what a group in YAML can set besides.
SPLIT = ("lr", "wd", "beta1", "beta2", "eps", "momentum")
OF_A_GROUP = (
    *SPLIT,
    *("optimizer", "muon_momentum", "layer_decay"),
    *("warmup", "max_warmup_share", "schedule", "decay_steps", "decay_factor"),
)
SPLIT_FLAGS = tuple(f"{name}_{group}" for name in SPLIT for group in ("pretrained", "new"))


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """Optimizer"""

    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    """adam is adamw without weight decay. muon takes the hidden matrices, and adamw the rest."""
    lr: float = 5e-4
    """Peak learning rate, reached when warm-up ends."""
    warmup: int = 10000
    """Length of the linear ramp, in steps. Unless it is given, at most a tenth of the run."""
    max_warmup_share: float | None = 0.1
    """The ramp is cut to this share of the run. Giving --warmup without it lifts the limit."""
    schedule: Literal["cosine", "linear", "constant", "step", "multi-step", "wsd"] = "cosine"
    """The rate after warm-up. cosine and linear end at 0; wsd stays level, then falls to 0."""
    decay_steps: tuple[int, ...] = ()
    """For step, the steps between two drops; for multi-step, those at which the rate drops; for
    wsd, the length of the fall, by default a fifth of the run."""
    decay_factor: float = 0.1
    """What a drop multiplies the rate by."""
    layer_decay: float = 1.0
    """Each layer of a tower has this share of the rate of the one above it."""
    wd: float = 0.2
    """Weight decay. Biases, norms and the logit scales have none."""
    beta1: float = 0.9
    """Adam's decay of the mean gradient."""
    beta2: float = 0.999
    """Adam's decay of the mean squared gradient."""
    eps: float = 1e-8
    """Adam's guard against division by zero."""
    momentum: float = 0.0
    """Momentum of sgd."""
    muon_momentum: float = 0.95
    """Momentum of muon."""
    gradient_noise: float = 0.0
    """Add Gaussian noise to the clipped gradient, with a variance of this over step ** 0.55."""
    on_non_finite: Literal["skip", "stop"] = "skip"
    """What a non-finite loss or gradient does. To stop at once, the host waits for each step."""
    grad_clip_norm: float | None = None
    """Scale the gradient down to this norm, taken over all parameters of all optimizers."""
    split_opt: bool = False
    """Use two optimizers: `pretrained` for the text tower and `new` for the rest."""
    lr_pretrained: float | None = None
    """--lr of the text tower, if it is to differ."""
    beta1_pretrained: float | None = None
    """--beta1 of the text tower, if it is to differ."""
    beta2_pretrained: float | None = None
    """--beta2 of the text tower, if it is to differ."""
    eps_pretrained: float | None = None
    """--eps of the text tower, if it is to differ."""
    wd_pretrained: float = 0.2
    """Replaces --wd for the text tower."""
    momentum_pretrained: float = 0.9
    """Replaces --momentum for the text tower."""
    lr_new: float | None = None
    """--lr of the rest, if it is to differ."""
    beta1_new: float | None = None
    """--beta1 of the rest, if it is to differ."""
    beta2_new: float | None = None
    """--beta2 of the rest, if it is to differ."""
    eps_new: float | None = None
    """--eps of the rest, if it is to differ."""
    wd_new: float = 0.2
    """Replaces --wd for the rest."""
    momentum_new: float = 0.9
    """Replaces --momentum for the rest."""
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Only in YAML: for audio, text, projections or scales, the settings in which it differs."""

    def __post_init__(self) -> None:
        require_range(self, "warmup", "max_warmup_share", "gradient_noise")
        require_range(self, "muon_momentum", below=1)
        require_positive(self, "grad_clip_norm", "decay_factor", "layer_decay")
        for suffix in ("", "_pretrained", "_new"):
            require_range(self, f"lr{suffix}", f"wd{suffix}")
            require_range(self, f"beta1{suffix}", f"beta2{suffix}", f"momentum{suffix}", below=1)
            require_positive(self, f"eps{suffix}")
        if self.layer_decay > 1:
            raise InputError(f"--layer-decay must be at most 1, got {self.layer_decay}")
        if not self.split_opt:
            require_unused(self, "has no effect without --split-opt", *SPLIT_FLAGS)
        elif self.groups:
            raise InputError("give --split-opt or the config's groups, not both")
        self._check_schedule()
        for name in self.groups:
            try:
                self.of_group(name)
            except InputError as error:
                raise InputError(f"in the group {name}, {error}") from error

    def of_group(self, group: str) -> Self:
        """The settings that hold for one group's parameters."""
        own: dict[str, Any] = {name: getattr(self, f"{name}_{group}", None) for name in SPLIT}
        own = {name: value for name, value in own.items() if value is not None}
        if "warmup" in self.groups.get(group, {}):
            own["max_warmup_share"] = None
        if "schedule" in self.groups.get(group, {}):
            own |= {"decay_steps": (), "decay_factor": OptimConfig.decay_factor}
        return replace(self, **own | self.groups.get(group, {}), groups={})

    def warmup_steps(self, total_steps: int) -> int:
        share = self.max_warmup_share
        return self.warmup if share is None else min(self.warmup, int(share * total_steps))

    def _check_schedule(self) -> None:
        steps, allowed = self.decay_steps, {"step": [1], "wsd": [0, 1]}.get(self.schedule, [0])
        fits = bool(steps) if self.schedule == "multi-step" else len(steps) in allowed
        if not fits or min(steps, default=1) < 1:
            raise InputError(
                f"--decay-steps {[*steps]} does not go with --schedule {self.schedule}: step needs "
                "one positive value, multi-step one or more, and wsd can take one"
            )
        if self.schedule not in ("step", "multi-step"):
            require_unused(self, "is for --schedule step or multi-step", "decay_factor")
