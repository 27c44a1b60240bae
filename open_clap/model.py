"""The CLAP model: two towers projected into one space."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.audio.logmel import LogMel
from open_clap.config import ModelConfig
from open_clap.errors import InputError
from open_clap.tokenizer import Tokenizer, create_tokenizer
from open_clap.towers.base import Tower, length_mask
from open_clap.towers.registry import create_audio_tower, create_text_tower

INITIAL_LOG_SCALE = math.log(1 / 0.07)
MAX_LOG_SCALE = math.log(100)


class CLAP(nn.Module):
    def __init__(
        self, config: ModelConfig, audio_tower: Tower, text_tower: Tower, tokenizer: Tokenizer
    ) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer
        self.front_end = LogMel(config.front_end)
        self.audio_tower = audio_tower
        self.text_tower = text_tower
        self.audio_projection = _projection(audio_tower.dim, config.embed_dim)
        self.text_projection = _projection(text_tower.dim, config.embed_dim)
        # Logarithms. Their shape is (1,) because FSDP cannot shard a scalar.
        self.logit_scale_a = nn.Parameter(torch.full((1,), INITIAL_LOG_SCALE))
        self.logit_scale_t = nn.Parameter(torch.full((1,), INITIAL_LOG_SCALE))

    def forward(
        self,
        waveform: Tensor,
        lengths: Tensor,
        ids: Tensor,
        mask: Tensor,
        stripes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return what the loss needs: both embeddings (batch, dim), and the logit scale (1,)."""
        audio = self.encode_audio(waveform, lengths, stripes)
        return audio, self.encode_text(ids, mask), self.logit_scale_a.exp()

    def encode_audio(
        self, waveform: Tensor, lengths: Tensor | None = None, stripes: Tensor | None = None
    ) -> Tensor:
        """Embed mono clips recorded at the model's sample rate.

        Args:
            waveform: (batch, samples), float32 in [-1, 1], with zeros after each clip's end.
            lengths: (batch,), each clip's samples; by default all of them.
            stripes: (batch, stripes, 4), for SpecAugment to blank out.

        Returns:
            (batch, dim), float32, each row of unit length.
        """
        front_end = self.config.front_end
        batch, samples = waveform.shape
        if lengths is None:
            lengths = torch.full((batch,), samples, device=waveform.device)
        if not self.audio_tower.fixed_length:
            # The last window then meets zeros, not a reflection, in the batch's longest clip too.
            padding = front_end.fft_samples
        elif (padding := front_end.clip_samples - samples) < 0:
            raise InputError(
                f"{self.config.amodel} takes {front_end.clip_samples} samples, got {samples}: "
                "crop the clip with open_clap.audio.fit.fit_clip"
            )
        features = self.front_end(F.pad(waveform, (0, padding)) if padding else waveform)
        mask = length_mask(lengths // front_end.hop_samples + 1, features.shape[1])
        pooled = self.audio_tower(features, mask, stripes).pooled
        return F.normalize(self.audio_projection(pooled).float(), dim=1)

    def encode_text(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Embed captions, given as the two (batch, tokens) tensors that `self.tokenizer` returns.

        Returns:
            (batch, dim), float32, each row of unit length.
        """
        pooled = self.text_tower(ids, mask).pooled
        return F.normalize(self.text_projection(pooled).float(), dim=1)

    @torch.no_grad()
    def clamp_logit_scales(self) -> None:
        self.logit_scale_a.clamp_(0, MAX_LOG_SCALE)
        self.logit_scale_t.clamp_(0, MAX_LOG_SCALE)


def create_model(config: ModelConfig, text_files: Path | None = None) -> CLAP:
    """Build a model to train. All weights are random but those of a Hugging Face text tower.

    Args:
        text_files: a folder with the tokenizer and the text tower's architecture. With it,
            nothing is downloaded and the text tower is random too.
    """
    audio_tower = create_audio_tower(config)
    tokenizer = create_tokenizer(config, text_files)
    text_tower = create_text_tower(config, tokenizer.vocabulary_size, text_files)
    return CLAP(config, audio_tower, text_tower, tokenizer)


def _projection(width: int, dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, dim), nn.ReLU(), nn.Linear(dim, dim))
