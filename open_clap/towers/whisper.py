"""Whisper's encoder (Radford et al., 2023)."""

from typing import Any, ClassVar

from torch import Tensor, nn

from open_clap.audio.logmel import LogMel
from open_clap.audio.specaugment import blank_stripes
from open_clap.config import ModelConfig
from open_clap.errors import InputError
from open_clap.towers.base import AudioInput, TowerOutput, length_mask, masked_mean
from open_clap.towers.huggingface_audio import HuggingFaceAudio

FRAMES_PER_TOKEN = 2
RANGE_DB = 80


class Whisper(HuggingFaceAudio):
    graphable = True
    overrides: ClassVar[dict[str, Any]] = {"encoder_layerdrop": 0.0}

    def __init__(self, config: ModelConfig, model: Any, extractor: Any) -> None:
        super().__init__(LogMel(config.front_end), model.get_encoder(), extractor)
        self.token_samples = FRAMES_PER_TOKEN * config.front_end.hop_samples
        self.step_seconds = self.token_samples / config.front_end.sample_rate
        self.tokens = config.front_end.clip_samples // self.token_samples
        if self.tokens > (most := model.config.max_source_positions):
            seconds = most * self.token_samples / config.front_end.sample_rate
            raise InputError(f"{config.amodel} takes --clip-seconds of at most {seconds:g}")
        # With just the positions that a clip needs, 10 s do not cost as much as 30.
        positions = self.encoder.embed_positions.weight[: self.tokens].detach().clone()
        self.encoder.embed_positions = nn.Embedding.from_pretrained(positions)
        self.encoder.config.max_source_positions = self.tokens

    def features(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        decibels = self.front_end(waveform)[:, : FRAMES_PER_TOKEN * self.tokens]
        return decibels.maximum(decibels.amax((1, 2), keepdim=True) - RANGE_DB) / 40 + 1

    def forward(self, audio: AudioInput) -> TowerOutput:
        features = blank_stripes(audio.features, audio.stripes)
        tokens = self.encoder(features.transpose(1, 2)).last_hidden_state
        mask = length_mask((audio.lengths - 1) // self.token_samples + 1, self.tokens)
        return TowerOutput(tokens, mask, masked_mean(tokens, mask))
