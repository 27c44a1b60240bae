"""The audio tower of PE-AV: a transformer on the features of a frozen codec."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from open_clap.config import ModelConfig
from open_clap.towers.base import AudioInput, TowerOutput, length_mask
from open_clap.towers.huggingface_audio import HuggingFaceAudio


class PEAudio(HuggingFaceAudio):
    fixed_length = False

    def __init__(self, config: ModelConfig, model: Any, extractor: Any) -> None:
        model.embedder = _EachClipAlone(model.embedder, extractor.hop_length)
        super().__init__(nn.Identity(), model, extractor)
        self.step_seconds = extractor.hop_length / extractor.sampling_rate

    def blocks(self) -> list[nn.Module]:
        return list(self.encoder.layers)

    def forward(self, audio: AudioInput) -> TowerOutput:
        waveform = audio.features
        heard = length_mask(audio.lengths, waveform.shape[1])
        output = self.encoder(input_values=waveform, padding_mask=heard)
        return TowerOutput(output.last_hidden_state, output.output_mask, output.pooler_output)


class _EachClipAlone(nn.Module):
    """Runs the codec without a batch's padding, which its convolutions would hear."""

    def __init__(self, embedder: Any, hop: int) -> None:
        super().__init__()
        self.dac_encoder = embedder.dac_encoder.requires_grad_(False)
        self.bottleneck = embedder.bottleneck.requires_grad_(False)
        self.data_proj, self.hop = embedder.data_proj, hop

    def forward(self, waveform: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Turn (batch, samples) into tokens (batch, tokens, dim) and their mask."""
        codes = []
        for row, length in zip(waveform, padding_mask.sum(1).tolist(), strict=True):
            # The last token's samples are filled up by reflection.
            places = np.pad(np.arange(length), (0, -length % self.hop), "reflect")
            with torch.no_grad():
                codes.append(self.bottleneck(self.dac_encoder(row[places][None, None]))[0].T)
        tokens = self.data_proj(pad_sequence(codes, batch_first=True))
        return tokens, padding_mask[:, :: self.hop][:, : tokens.shape[1]]
