"""A model's settings: its front end, its towers, their presets, and its prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from open_clap.errors import InputError, require_choices, require_positive, require_range
from open_clap.huggingface import encoder_front_end, fetching, is_location, split_revision
from open_clap.plugins import is_plugin, pinned_plugin

# ---- Turn a label into captions.

DEFAULT_PROMPT = "This is a sound of {}."


def fill_prompts(prompts: Sequence[str], label: str) -> list[str]:
    return [prompt.replace("{}", label.replace("_", " ")) for prompt in prompts or [DEFAULT_PROMPT]]


def require_slots(prompts: Sequence[str]) -> None:
    for prompt in prompts:
        if "{}" not in prompt:
            raise InputError(f"--prompt {prompt!r} has no {{}} to put the label in")


# ---- The settings that define a model. Each field is also a flag of the trainer.

if TYPE_CHECKING:
    from torch import Tensor

Filling = Literal["pad", "repeat", "repeatpad"]
Pooling = Literal["auto", "pooler", "cls", "last", "mean", "padded_mean"]
FusionType = Literal["daf_1d", "aff_1d", "iaff_1d", "daf_2d", "aff_2d", "iaff_2d", "channel_map"]
Activation = Literal["relu", "elu", "prelu", "softmax", "sigmoid"]
ProbeLoss = Literal["bce", "ce", "mse"]

PATCH_TRANSFORMER = "patch-transformer"
TEXT_TRANSFORMER = "text-transformer"
CLIP_TEXT = "transformer"
BYTES = "bytes"

# The others apply afterwards, so one set of stored log-mels serves any clip length and filling.
LOG_MEL_SETTINGS = (
    "sample_rate",
    "fft_samples",
    "hop_samples",
    "mels",
    "fmin",
    "fmax",
    "mel_scale",
)

Count = TypeVar("Count", int, "Tensor")


class _Default(str):
    """A default that can be told from the same value when that is given."""


class _DefaultNumber(int):
    """The same for a number."""


_NOT_GIVEN: Any = _Default("slaney")
_TOKENS = _DefaultNumber(77)
# Holds more than 77 tokens of English do, and 170 Chinese characters.
CAPTION_BYTES = 512


@dataclass(frozen=True, kw_only=True)
class FrontEndConfig:
    """Audio front end"""

    sample_rate: int = 48000
    """Audio is mixed down to mono and resampled to this rate, in Hz."""
    clip_seconds: float = 10.0
    """Longer clips are cropped to this length."""
    data_filling: Filling = "pad"
    """What follows a shorter clip: zeros, the clip again and again, or whole copies then zeros."""
    data_truncating: Literal["rand_trunc", "fusion"] = "rand_trunc"
    """A longer clip becomes one crop or, with --enable-fusion, an overview and three crops. Crops
    are random in training and central in evaluation."""
    fft_samples: int = 1024
    """Length of the FFT and of its Hann window."""
    hop_samples: int = 480
    """Distance between spectrogram frames."""
    mels: int = 64
    """Number of mel bands."""
    fmin: float = 50.0
    """Lower edge of the mel bands, in Hz."""
    fmax: float = 14000.0
    """Upper edge of the mel bands, in Hz; at most half the sample rate."""
    mel_scale: Literal["slaney", "htk"] = _NOT_GIVEN
    """Slaney's scale with filters of equal area, or HTK's with filters of equal height, which is
    the default with --enable-fusion."""

    def __post_init__(self) -> None:
        if self.mel_scale is _NOT_GIVEN:
            fused = self.data_truncating == "fusion"
            object.__setattr__(self, "mel_scale", "htk" if fused else "slaney")
        require_choices(self)
        require_positive(self, "sample_rate", "clip_seconds", "fft_samples", "hop_samples", "mels")
        require_range(self, "fmin", below=self.fmax)
        if self.fmax > self.sample_rate / 2:
            raise InputError(
                f"--fmax {self.fmax:g} is above half of --sample-rate {self.sample_rate}: "
                f"use --fmax {self.sample_rate // 2} or less"
            )
        if self.clip_samples < self.fft_samples:
            raise InputError(
                f"--clip-seconds {self.clip_seconds:g} is {self.clip_samples} samples, "
                f"fewer than --fft-samples {self.fft_samples}"
            )

    @property
    def clip_samples(self) -> int:
        return round(self.clip_seconds * self.sample_rate)

    @property
    def clip_frames(self) -> int:
        return self.frames(self.clip_samples)

    @property
    def log_mel_settings(self) -> dict[str, object]:
        """Those that stored log-mels depend on."""
        return {name: getattr(self, name) for name in LOG_MEL_SETTINGS}

    def frames(self, samples: Count) -> Count:
        return samples // self.hop_samples + 1


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Model"""

    amodel: str = "HTSAT-tiny"
    """Audio tower: HTSAT-tiny, HTSAT-base, HTSAT-large, PANN-6, PANN-10, PANN-14, a variant such as
    PANN-14-fmax-18k, small-cnn, spectrogram-transformer, patch-transformer, the Hugging Face name
    or folder of a Whisper, wav2vec2 or AST model, or your own, as file.py:Class."""
    enable_fusion: bool = False
    """Let HTS-AT or PANN hear all of a long clip, by fusing three crops into an overview of it."""
    fusion_type: FusionType | None = None
    """How and where the crops are fused; by default aff_2d."""
    audio_width: int = 256
    """Channels of small-cnn, spectrogram-transformer or patch-transformer."""
    audio_depth: int = 6
    """Layers of spectrogram-transformer or patch-transformer."""
    audio_heads: int = 4
    """Attention heads of spectrogram-transformer or patch-transformer."""
    patch_frames: int = 8
    """Spectrogram frames in each token of patch-transformer."""
    drop_path: float = 0.1
    """Chance that HTS-AT's last block drops a branch in training; it rises from 0 at the first."""
    tmodel: str = "roberta"
    """Text tower: roberta, bert, bart, any Hugging Face text model's name or folder, or from
    scratch text-transformer, transformer, which is CLIP's and has its size and tokenizer, or your
    own, as file.py:Class."""
    text_width: int = 256
    """Channels of a text tower from scratch."""
    text_depth: int = 4
    """Layers of a text tower from scratch."""
    text_heads: int = 4
    """Attention heads of a text tower from scratch."""
    force_quick_gelu: bool = False
    """Give CLIP's text tower the activation that OpenAI's weights were trained with."""
    tokenizer: str = BYTES
    """Tokens of a text tower from scratch: bytes, or a Hugging Face tokenizer's name or folder."""
    text_max_length: int = _TOKENS
    """Longer captions are cut to this many tokens, start and end tokens included. Where the
    tokens are bytes, the default is 512."""
    text_pooling: Pooling = "auto"
    """A caption's vector is the encoder's own pooler output, its first or last token, or the mean
    of its tokens, which for padded_mean are padded to --text-max-length. auto is pooler for roberta
    and bert, last for models that read left to right, else mean."""
    embed_dim: int = 512
    """Size of the shared embedding."""
    projection: Literal["mlp", "linear"] = "mlp"
    """What leads from each tower to the embedding: two layers, or a layer norm and one matrix."""
    clap_mlploss: bool = False
    """Give each side an MLP and a scale of its own, and compare it with the other side's MLP: four
    terms in the loss, and the mean of two matrices in evaluation."""
    frame_head: bool = False
    """Give the model a head that says when a sound is heard, ten times a second. The loss term
    frames turns this on, and trains it."""
    front_end: FrontEndConfig = field(default_factory=FrontEndConfig)

    def __post_init__(self) -> None:
        if self.text_max_length is _TOKENS:
            from_scratch = self.tmodel in (TEXT_TRANSFORMER, CLIP_TEXT) or is_plugin(self.tmodel)
            length = CAPTION_BYTES if from_scratch and self.tokenizer == BYTES else int(_TOKENS)
            object.__setattr__(self, "text_max_length", length)
        require_choices(self)
        require_positive(self, "embed_dim", "patch_frames")
        require_range(self, "drop_path", below=1)
        require_range(self, "text_max_length", low=3)
        for side in ("audio", "text"):
            require_positive(self, f"{side}_width", f"{side}_depth", f"{side}_heads")
            width, heads = getattr(self, f"{side}_width"), getattr(self, f"{side}_heads")
            if width % heads:
                raise InputError(
                    f"--{side}-width {width} is not a multiple of --{side}-heads {heads}"
                )
        if self.force_quick_gelu and self.tmodel != CLIP_TEXT:
            raise InputError(f"--force-quick-gelu is for --tmodel {CLIP_TEXT}")
        if self.fusion_type and not self.enable_fusion:
            raise InputError("--fusion-type has no effect without --enable-fusion")
        if self.enable_fusion != (self.front_end.data_truncating == "fusion"):
            raise InputError("--enable-fusion and --data-truncating fusion go together")

    @property
    def fusion(self) -> str:
        """The type of fusion in effect, or an empty string."""
        return (self.fusion_type or "aff_2d") if self.enable_fusion else ""


@dataclass(frozen=True, kw_only=True)
class TrainingNotes:
    """What a model's user needs to know of how it was trained."""

    prompts: tuple[str, ...] = ()
    """Those that its run was given, which are the default wherever labels become texts."""
    base_model: str | None = None
    """The weights that the run started from: a name on the Hub, or a path's last part."""
    lora_rank: int | None = None


@dataclass(frozen=True)
class Stage:
    """One thing that was done to a model's weights, such as a run or a blend."""

    kind: str
    facts: dict[str, str]
    scores: dict[str, float] = field(default_factory=dict)
    """Of the weights that it ended with, by `<set>/<metric>`."""
    start_scores: dict[str, float] = field(default_factory=dict)
    """Of those that it began with, on the same sets."""
    step: int | None = None
    """For a run, the step that its weights are from."""


@dataclass(frozen=True, kw_only=True)
class History:
    """How a model's weights came about. `open_clap.weights.history` keeps it true."""

    stages: tuple[Stage, ...] = ()
    name: str | None = None
    """What the model was loaded from."""
    hub_models: tuple[str, ...] = ()
    """The nearest of its ancestors that are on the Hub."""
    hub_datasets: tuple[str, ...] = ()
    checksum: int | None = None
    """Of the weights that the last stage ended with; None while that is still going on."""
    config: ModelConfig | None = None
    """Their settings."""

    def then(self, stage: Stage) -> Self:
        return replace(self, stages=(*self.stages, stage), checksum=None, config=None)


ELIDED = ".../"
"""What an export has in place of the folders of a tower's or a tokenizer's path."""


def same_tower(one: str, other: str) -> bool:
    """Compare towers' names, seeing through aliases, revisions and a move of a user's file."""
    if is_plugin(one) and is_plugin(other):
        return one.rpartition(":")[2] == other.rpartition(":")[2]
    if one.startswith(ELIDED) or other.startswith(ELIDED):
        return "/" in one and "/" in other and PurePath(one).name == PurePath(other).name
    return split_revision(one)[0] == split_revision(other)[0]


# ---- Settings that bring others with them, so that a tower's name is enough to choose it.

VARIANTS: dict[str, dict[str, Any]] = {
    "HTSAT-tiny-win-1536": {"amodel": "HTSAT-tiny", "fft_samples": 1536},
    "PANN-14-win-1536": {"amodel": "PANN-14", "fft_samples": 1536},
    "PANN-14-fmax-18k": {"amodel": "PANN-14", "fmax": 18000.0},
    "PANN-14-fmax-8k-20s": {
        "amodel": "PANN-14",
        "fmax": 8000.0,
        "hop_samples": 360,
        "clip_seconds": 20.0,
    },
    "PANN-14-tiny-transformer": {"amodel": "PANN-14", "text_depth": 4},
}
CLIP_DEFAULTS = {
    "text_width": 512,
    "text_depth": 12,
    "text_heads": 8,
    "tokenizer": "openai/clip-vit-base-patch32",
}
FRONT_END_SETTINGS = tuple(setting.name for setting in fields(FrontEndConfig))


def model_config(**settings: Any) -> ModelConfig:
    """Make a config as the trainer's flags would: from flat settings, and those they imply."""
    known = flat_settings(ModelConfig())
    if unknown := sorted(settings.keys() - known.keys()):
        raise InputError(f"unknown setting {unknown[0]!r}; a model has {', '.join(known)}")
    settings = with_defaults(with_implied(settings))
    front_end = {name: settings.pop(name) for name in FRONT_END_SETTINGS if name in settings}
    return ModelConfig(front_end=FrontEndConfig(**front_end), **settings)


def flat_settings(config: ModelConfig) -> dict[str, Any]:
    settings = asdict(config)
    front_end = settings.pop("front_end")
    return settings | front_end


def with_implied(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Add what one layer of settings implies, which thereby wins over the layers below it."""
    amodel, settings = layer.get("amodel", ""), dict(layer)
    settings |= {name: pinned_plugin(layer[name]) for name in ("amodel", "tmodel") if name in layer}
    if "enable_fusion" in layer:
        fused = layer["enable_fusion"]
        settings.setdefault("data_truncating", "fusion" if fused else "rand_trunc")
        if not fused:
            settings.setdefault("fusion_type", None)
    if amodel in VARIANTS:
        return VARIANTS[amodel] | settings | {"amodel": VARIANTS[amodel]["amodel"]}
    # A saved model or run spells everything out, and so needs no network.
    if is_location(amodel) and not layer.keys() >= set(FRONT_END_SETTINGS):
        from transformers import FeatureExtractionMixin

        with fetching("audio encoder", amodel) as place:
            extractor, _ = FeatureExtractionMixin.get_feature_extractor_dict(**place)
        return encoder_front_end(extractor) | settings
    return settings


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Add the defaults that depend on other settings, once all layers are merged."""
    return (CLIP_DEFAULTS if settings.get("tmodel") == CLIP_TEXT else {}) | dict(settings)
