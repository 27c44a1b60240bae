"""Encoders of the raw waveform: wav2vec 2.0 (Baevski et al., 2020), HuBERT, WavLM and data2vec."""

from typing import Any, ClassVar

from torch import Tensor, nn

from open_clap.audio.specaugment import blank_stripes
from open_clap.config import ModelConfig
from open_clap.towers.base import AudioInput, TowerOutput, length_mask, masked_mean
from open_clap.towers.huggingface_audio import HuggingFaceAudio

MIN_VARIANCE = 1e-7


class Wav2Vec2(HuggingFaceAudio):
    # Its own masking draws from NumPy's global generator; our time stripes take its place.
    overrides: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("layerdrop", "mask_time_prob", "mask_feature_prob"), 0.0
    )

    def __init__(self, config: ModelConfig, model: Any, extractor: Any) -> None:
        super().__init__(nn.Identity(), model, extractor)
        self.framing = config.front_end
        self.token_samples = self.token_hop = 1
        for kernel, stride in zip(model.config.conv_kernel, model.config.conv_stride, strict=True):
            self.token_samples += (kernel - 1) * self.token_hop
            self.token_hop *= stride
        self.step_seconds = self.token_hop / config.front_end.sample_rate

    def features(self, waveform: Tensor, lengths: Tensor) -> Tensor:
        """Give each row of (batch, samples) mean 0 and variance 1, if the encoder expects it."""
        if not self.extractor.do_normalize:
            return waveform
        mask, samples = length_mask(lengths, waveform.shape[1]), lengths[:, None]
        centred = (waveform - waveform.sum(1, keepdim=True) / samples) * mask
        return centred * (centred.square().sum(1, keepdim=True) / samples + MIN_VARIANCE).rsqrt()

    def forward(self, audio: AudioInput) -> TowerOutput:
        waveform = audio.features
        if audio.stripes is not None:
            waveform = waveform * self._outside_time_stripes(audio.stripes)
        # A clip that is shorter than the first token still gets that token.
        lengths = audio.lengths.clamp(min=self.token_samples)
        heard = length_mask(lengths, waveform.shape[1])
        # The models with group norm were trained without a mask, and do worse with one.
        attention_mask = heard.long() if self.extractor.return_attention_mask else None
        tokens = self.encoder(waveform, attention_mask=attention_mask).last_hidden_state
        mask = length_mask((lengths - self.token_samples) // self.token_hop + 1, tokens.shape[1])
        return TowerOutput(tokens, mask, masked_mean(tokens, mask))

    def _outside_time_stripes(self, stripes: Tensor) -> Tensor:
        """(batch, samples), 0 where a stripe covers all the bands and 1 elsewhere."""
        framing = self.framing
        ones = stripes.new_ones(len(stripes), framing.clip_frames, framing.mels)
        kept = blank_stripes(ones, stripes).amax(2).repeat_interleave(framing.hop_samples, dim=1)
        return kept[:, : framing.clip_samples]
