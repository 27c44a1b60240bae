"""The settings of the loss, of augmentation, and of what is tuned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from open_clap.errors import InputError, flag, require_positive, require_range

TERMS = {
    "infonce": "contrastive:infonce",
    "siglip": "contrastive:sigmoid_loss",
    "multi-positive": "contrastive:multi_positive",
    "supcon": "contrastive:supcon",
    "mlp": "contrastive:mlp_infonce",
    "teacher": "contrastive:distillation",
    "teacher-audio": "teacher:match_audio",
    "teacher-text": "teacher:match_text",
    "frames": "per_clip:frame_loss",
    "order": "per_clip:order_loss",
    "nested": "contrastive:nested",
    "caption": "per_clip:Captioning",
    "self-distillation": "per_clip:SelfDistillation",
    "anchor": "anchor:Anchor",
    "general-negatives": "anchor:GeneralNegatives",
}
"""Our loss terms, each with its place in `training.losses`. Only a run imports that, and torch."""
# The terms that read each setting. A user's own term may read any.
READERS = {
    "kappa": ("infonce", "nested", "mlp", "teacher"),
    "multi_positive": ("infonce", "nested", "mlp", "siglip"),
    "hard_negatives": ("infonce", "nested", "mlp", "siglip"),
    "teacher": ("teacher", "teacher-audio", "teacher-text"),
    "teacher_temperature": ("teacher",),
}

Side = Literal["audio", "text"]


def kind_of(entry: Mapping[str, Any]) -> Any:
    """Return what an entry of `losses` names: one of ours, a user's reference, or an object."""
    return entry["class"] if "class" in entry else entry["name"]


def require_unused(config: object, reason: str, *names: str) -> None:
    """Refuse any of these settings that is not at its default."""
    for name in names:
        if getattr(config, name) != getattr(type(config), name):
            raise InputError(f"{flag(name)} {reason}")


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """Loss"""

    loss: str = "infonce"
    """infonce, siglip, multi-positive, supcon, nested, frames, teacher-audio, teacher-text, or a
    function or class of your own, as file.py:name or package.module:name."""
    losses: list[dict[str, Any]] = field(default_factory=list)
    """Only in YAML, in place of --loss: terms to add up. Each has a `name` or a `class`, and may
    have a `weight` and arguments."""
    siglip_bias: float | None = None
    """Where SigLIP's learned bias starts; by default the model's, or minus ln(global batch)."""
    kappa: float = 0.0
    """Weight each pair by exp(its mean cosine with the batch / kappa); with 0 all weigh alike."""
    multi_positive: bool = False
    """Pairs with the same caption or the same clip are not each other's negatives."""
    hard_negatives: float = 0.0
    """Weight each negative by exp(this times its logit); 0.15 to 0.5 is usual."""
    teacher: tuple[str, ...] = ()
    """Frozen models to learn from, each anything that --pretrained takes. Their mean similarities
    are soft targets; the terms teacher-audio and teacher-text match the first one's embeddings."""
    teacher_weight: float = 0.5
    """The share of the loss that the soft targets have."""
    teacher_temperature: float = 1.0
    """Divides the teacher's logits; above 1, its targets are softer."""
    anchor: float = 0.0
    """Add with this weight a term that holds the audio projection to the starting one, so that
    other sounds keep their embeddings. Batch norms then keep their statistics too."""
    general_negatives: float = 0.0
    """Add with this weight a term in which each clip must prefer its caption to phrases of everyday
    sounds, so that new labels work beside old ones."""

    def __post_init__(self) -> None:
        require_range(self, "kappa", "hard_negatives", "anchor", "general_negatives")
        require_positive(self, "teacher_weight", "teacher_temperature")
        self._check_entries()
        if self.teacher_weight > 1:
            raise InputError(f"--teacher-weight must be at most 1, got {self.teacher_weight}")
        if not self.teacher:
            require_unused(self, "needs --teacher", "teacher_weight", "teacher_temperature")
        elif self.teacher_weight == 1:
            reason = "has no effect with --teacher-weight 1"
            require_unused(self, reason, "multi_positive", "hard_negatives")
        if self.loss == "siglip":
            require_unused(self, "is for a softmax, which SigLIP does not have", "kappa", "teacher")
        if "siglip" not in self.names:
            require_unused(self, "needs --loss siglip", "siglip_bias")
        if (taught := self.names & {*READERS["teacher"]}) and not self.teacher:
            raise InputError(f"the loss term {min(taught)} needs --teacher")
        if len(self.teacher) > 1 and taught and not ("teacher" in taught or self.has_own_terms):
            raise InputError(
                f"each teacher has a space of its own, so {min(taught)} can match just one: give "
                "one --teacher, or add the loss term teacher for their similarities"
            )
        if not self.has_own_terms:
            for setting, readers in READERS.items():
                if not self.names & {*readers}:
                    require_unused(self, f"is for the loss terms {', '.join(readers)}", setting)
            if self.losses or self.loss != "infonce":
                require_unused(self, "gives way to the term's weight in losses", "teacher_weight")

    def terms(self, has_mlps: bool = False) -> list[dict[str, Any]]:
        """List the terms that `losses` and the flags stand for, on a model with or without MLPs."""
        share = self.teacher_weight if self.teacher else 0
        weights = {"mlp" if has_mlps else "infonce": 1 - share, "teacher": share}
        given: list[dict[str, Any]] = []
        if self.losses or self.loss != "infonce":
            given, weights = self.losses or [{"name": self.loss}], {}
        weights |= {"anchor": self.anchor, "general-negatives": self.general_negatives}
        return given + [{"name": name, "weight": one} for name, one in weights.items() if one]

    @property
    def names(self) -> set[str]:
        """The names of those terms that are ours."""
        return {name for name in TERMS if name in map(kind_of, self.terms())}

    @property
    def matched_sides(self) -> list[Side]:
        """The sides whose embeddings are to be the teacher's."""
        return [side for side in get_args(Side) if f"teacher-{side}" in self.names]

    @property
    def student_side(self) -> Side | None:
        """The only side that learns, if the loss just matches the teacher's embeddings of it.

        Such a run needs no data of the other side, which it takes from the teacher.
        """
        kinds = [*map(kind_of, self.terms())]
        return next((side for side in self.matched_sides if kinds == [f"teacher-{side}"]), None)

    @property
    def has_own_terms(self) -> bool:
        return any(kind_of(entry) not in TERMS for entry in self.terms())

    def _check_entries(self) -> None:
        if self.losses and self.loss != LossConfig.loss:
            raise InputError("give --loss or losses, not both")
        for entry in self.terms():
            kind, weight = kind_of(entry), entry.get("weight", 1)
            if isinstance(kind, str) and kind not in TERMS and ":" not in kind:
                what = "each of the losses" if self.losses else "--loss"
                raise InputError(f"{what} must be {', '.join(TERMS)} or file.py:name, got {kind!r}")
            if not isinstance(weight, int | float) or not math.isfinite(weight):
                raise InputError(f"a loss term's weight must be a number, got {weight!r}")


def student_side_in(given: Mapping[str, Any]) -> Side | None:
    """Find `LossConfig.student_side` in flat settings."""
    own = {name: value for name, value in given.items() if name in LossConfig.__annotations__}
    return LossConfig(**own).student_side if own.get("teacher") else None


@dataclass(frozen=True, kw_only=True)
class AugmentConfig:
    """Augmenting the audio"""

    mixup: bool = False
    """Mix each training clip, and its targets, with another's, by a weight from Beta(0.5, 0.5).
    Half of a student's views, which have no targets but the teacher's, are mixed."""
    gain_db: float = 0.0
    """Make each training clip louder or quieter by up to this many dB."""
    noise_snr_db: tuple[float, ...] = ()
    """Add noise that is this many dB below the clip: one value, or the least and the most."""
    noise_chance: float = 0.5
    """The share of the clips that get noise."""
    noise_folder: str | None = None
    """Take that noise from the recordings in this folder; without one it is white."""
    speed_factor: tuple[float, ...] = ()
    """Play each training clip this many times as fast: one value, or the least and the most."""
    reverb_folder: str | None = None
    """Give clips the reverberation of one of the impulse responses in this folder."""
    reverb_chance: float = 0.5
    """The share of the clips that get it."""
    lowpass_hz: tuple[float, ...] = ()
    """Filter out what is above this frequency: one value, or the least and the most."""
    highpass_hz: tuple[float, ...] = ()
    """Filter out what is below this frequency, given in the same way."""
    filter_chance: float = 0.5
    """The share of the clips that get each of these filters."""

    def __post_init__(self) -> None:
        require_range(self, "gain_db")
        for name in ("noise_snr_db", "speed_factor", "lowpass_hz", "highpass_hz"):
            if len(getattr(self, name)) > 2:
                raise InputError(f"{flag(name)} takes one value or two")
        for name in ("noise_chance", "reverb_chance", "filter_chance"):
            if not 0 < getattr(self, name) <= 1:
                raise InputError(f"{flag(name)} must be in (0, 1], got {getattr(self, name)}")
        if not all(0.25 <= factor <= 4 for factor in self.speed_factor):
            raise InputError(f"--speed-factor must be from 0.25 to 4, got {self.speed_factor}")
        if not all(hertz > 0 for hertz in (*self.lowpass_hz, *self.highpass_hz)):
            raise InputError("--lowpass-hz and --highpass-hz must be positive")
        if not self.noise_snr_db:
            require_unused(self, "needs --noise-snr-db", "noise_chance", "noise_folder")
        if not self.reverb_folder:
            require_unused(self, "needs --reverb-folder", "reverb_chance")
        if not (self.lowpass_hz or self.highpass_hz):
            require_unused(self, "needs --lowpass-hz or --highpass-hz", "filter_chance")

    @property
    def torchaudio_settings(self) -> list[str]:
        """Those that are given, of the settings whose effects torchaudio computes."""
        names = ("speed_factor", "reverb_folder", "noise_folder", "lowpass_hz", "highpass_hz")
        return [name for name in names if getattr(self, name)]

    @property
    def changes_level(self) -> bool:
        return bool(self.gain_db or self.noise_snr_db or self.torchaudio_settings)


@dataclass(frozen=True, kw_only=True)
class TuningConfig:
    """What is tuned"""

    init: Literal["xavier", "kaiming", "orthogonal"] | None = None
    """For linear layers and convolutions that are not pretrained; by default each tower's own."""
    freeze_text: bool = False
    """Leave the text tower as it is. Its projection is still trained."""
    freeze_text_side: bool = False
    """Leave the text tower and its projection as they are, so every text keeps its embedding."""
    freeze_text_after: int = -1
    """Freeze it once this many epochs are done; with -1, never."""
    freeze_audio: bool = False
    """Leave the audio tower as it is, with the statistics of its batch norms."""
    freeze_projections: bool = False
    """Leave both projections and the logit scales as they are."""
    freeze_text_layers: int = 0
    """Freeze this many of the text tower's first layers, and all that comes before them."""
    freeze_audio_layers: int = 0
    """The same for the audio tower."""
    lora_rank: int | None = None
    """Train low-rank updates to the layers of the towers that are not frozen. Needs peft."""
    lora_alpha: float | None = None
    """The updates are scaled by this over the rank; by default by 1."""
    lora_towers: tuple[Literal["audio", "text"], ...] = ("audio", "text")
    """A tower that is left out here is trained whole."""
    ema_decay: float | None = None
    """Keep a moving average of the weights, which is evaluated too and saved as model-ema/."""
    weight_noise: float = 0.0
    """Take each gradient at weights with Gaussian noise of this deviation added."""

    def __post_init__(self) -> None:
        require_range(self, "freeze_text_layers", "freeze_audio_layers", "weight_noise")
        require_range(self, "freeze_text_after", low=-1)
        require_range(self, "ema_decay", below=1)
        require_positive(self, "lora_rank", "lora_alpha", "ema_decay")
        for name in ("freeze_text", "freeze_text_side"):
            if getattr(self, name):
                reason = f"adds nothing to {flag(name)}"
                require_unused(self, reason, "freeze_text_layers", "freeze_text_after")
        if self.freeze_audio:
            require_unused(self, "adds nothing to --freeze-audio", "freeze_audio_layers")
        if not self.lora_rank:
            require_unused(self, "needs --lora-rank", "lora_alpha", "lora_towers")

    def freezes(self, side: str) -> bool:
        """Whether the whole of a side's tower is frozen from the start."""
        return self.freeze_audio if side == "audio" else self.freeze_text or self.freeze_text_side


@dataclass(frozen=True, kw_only=True)
class ShortcutConfig:
    """Doing less work"""

    drop_tokens: float = 0.0
    """Train patch-transformer on a random part of each clip, with this share left out."""
    drop_tokens_until: float = 0.9
    """The share of the steps in which tokens are dropped. The last ones train on all tokens."""
    frozen_dropout: bool = True
    """With --no-frozen-dropout, a frozen tower runs as it does in evaluation."""
    cache_frozen: bool = False
    """Run frozen towers and a teacher once, without dropout, and train on their stored outputs."""
    cache_views: int | None = None
    """Store this many versions of each clip, each with its own crop, effects and SpecAugment. The
    epochs take them in turn."""

    def __post_init__(self) -> None:
        require_range(self, "drop_tokens", below=1)
        require_positive(self, "drop_tokens_until", "cache_views")
        if self.drop_tokens_until > 1:
            raise InputError(f"--drop-tokens-until must be at most 1, got {self.drop_tokens_until}")
        if not self.cache_frozen:
            require_unused(self, "needs --cache-frozen", "cache_views")
