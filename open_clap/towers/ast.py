"""The Audio Spectrogram Transformer (Gong et al., 2021)."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.fbank import KaldiFbank
from open_clap.audio.specaugment import blank_stripes
from open_clap.config import ModelConfig
from open_clap.errors import InputError
from open_clap.towers.base import AudioInput, TowerOutput, length_mask, unpadded, without_padding
from open_clap.towers.huggingface_audio import HuggingFaceAudio


class AST(HuggingFaceAudio):
    def __init__(self, config: ModelConfig, model: Any, extractor: Any) -> None:
        super().__init__(KaldiFbank(config.front_end), model, extractor)
        self.framing, self.frames = config.front_end, model.config.max_length
        seconds = self.frames * self.framing.hop_samples / self.framing.sample_rate
        if self.framing.clip_seconds > seconds:
            raise InputError(f"{config.amodel} takes --clip-seconds of at most {seconds:g}")
        self.columns = (self.frames - model.config.patch_size) // model.config.time_stride + 1
        self.step_seconds = seconds * model.config.time_stride / self.frames

    def features(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        """Compute the features (batch, frames, mels).

        As in AST's training, these are what is padded.
        """
        fbank = self.front_end(waveform)
        whole_frames = (lengths - self.framing.fft_samples) // self.framing.hop_samples + 1
        fbank = fbank * length_mask(whole_frames.clamp(min=1), fbank.shape[1])[..., None]
        fbank = F.pad(fbank, (0, 0, 0, self.frames - fbank.shape[1]))
        if self.extractor.do_normalize:
            return (fbank - self.extractor.mean) / (2 * self.extractor.std)
        return fbank

    def forward(self, audio: AudioInput) -> TowerOutput:
        output = self.encoder(blank_stripes(audio.features, audio.stripes))
        return without_padding(output.last_hidden_state, output.pooler_output)

    def with_steps(self, audio: AudioInput) -> tuple[TowerOutput, Tensor, Tensor]:
        output = self(audio)
        # Two class tokens come first, and then the patches, band by band.
        return unpadded(output, output.tokens[:, 2:].unflatten(1, (-1, self.columns)).mean(1))
