"""The settings that define a model. Each field is also a flag of the trainer."""

from dataclasses import dataclass, field
from typing import Literal

from open_clap.errors import InputError, require_choices, require_positive, require_range

Filling = Literal["pad", "repeat", "repeatpad"]
Pooling = Literal["auto", "pooler", "cls", "mean"]

TEXT_TRANSFORMER = "text-transformer"
BYTES = "bytes"


@dataclass(frozen=True, kw_only=True)
class FrontEndConfig:
    """Audio front end"""

    sample_rate: int = 48000
    """Audio is mixed down to mono and resampled to this rate, in Hz."""
    clip_seconds: float = 10.0
    """Longer clips are cropped to this length."""
    data_filling: Filling = "pad"
    """What follows a shorter clip: zeros, the clip again and again, or whole copies then zeros."""
    data_truncating: Literal["rand_trunc"] = "rand_trunc"
    """How a longer clip is cropped: at a random place in training, the centre in evaluation."""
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
    mel_scale: Literal["slaney", "htk"] = "slaney"
    """Slaney's scale with filters of equal area, or HTK's with filters of equal height."""

    def __post_init__(self) -> None:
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
        return self.clip_samples // self.hop_samples + 1


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Model"""

    amodel: str = "HTSAT-tiny"
    """Audio tower: HTSAT-tiny, HTSAT-base, HTSAT-large or spectrogram-transformer."""
    audio_width: int = 256
    """Channels of spectrogram-transformer."""
    audio_depth: int = 6
    """Layers of spectrogram-transformer."""
    audio_heads: int = 4
    """Attention heads of spectrogram-transformer."""
    drop_path: float = 0.1
    """Chance that HTS-AT's last block drops a branch in training; it rises from 0 at the first."""
    tmodel: str = "roberta"
    """Text tower: roberta, bert, bart, any Hugging Face encoder's name or folder, or
    text-transformer, which starts from scratch."""
    text_width: int = 256
    """Channels of text-transformer."""
    text_depth: int = 4
    """Layers of text-transformer."""
    text_heads: int = 4
    """Attention heads of text-transformer."""
    tokenizer: str = BYTES
    """Tokens of text-transformer: bytes, or a Hugging Face tokenizer's name or folder."""
    text_max_length: int = 77
    """Longer captions are cut to this many tokens (or bytes), start and end tokens included."""
    text_pooling: Pooling = "auto"
    """A caption's vector is the encoder's own pooler output, its first token, or the mean of its
    tokens. auto is pooler for roberta and bert, else mean."""
    embed_dim: int = 512
    """Size of the shared embedding."""
    front_end: FrontEndConfig = field(default_factory=FrontEndConfig)

    def __post_init__(self) -> None:
        require_choices(self)
        require_positive(self, "embed_dim")
        require_range(self, "drop_path", below=1)
        require_range(self, "text_max_length", low=3)
        for side in ("audio", "text"):
            require_positive(self, f"{side}_width", f"{side}_depth", f"{side}_heads")
            width, heads = getattr(self, f"{side}_width"), getattr(self, f"{side}_heads")
            if width % heads:
                raise InputError(
                    f"--{side}-width {width} is not a multiple of --{side}-heads {heads}"
                )
        if self.tmodel != TEXT_TRANSFORMER and self.tokenizer != BYTES:
            raise InputError(
                f"--tokenizer is for --tmodel {TEXT_TRANSFORMER}; {self.tmodel} brings its own"
            )
        if self.tmodel == TEXT_TRANSFORMER and self.text_pooling == "pooler":
            raise InputError(f"{TEXT_TRANSFORMER} has no pooler: use --text-pooling mean or cls")
