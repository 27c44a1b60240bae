"""Hugging Face audio encoders as towers: Whisper, wav2vec2 and its family, AST and PE-AV."""

import warnings
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from open_clap.audio.logmel import LogMel
from open_clap.audio.specaugment import blank_stripes
from open_clap.config import FrontEndConfig, ModelConfig
from open_clap.errors import InputError, flag
from open_clap.huggingface import Location, encoder_front_end, fetching, load_encoder, longest_stack
from open_clap.towers.base import (
    AudioInput,
    AudioTower,
    TowerOutput,
    length_mask,
    masked_mean,
    unpadded,
    without_padding,
)

# ---- What the audio towers that wrap a Hugging Face encoder share.


class HuggingFaceAudio(AudioTower):
    """A subclass takes `(config, model, extractor)`, and computes the extractor's features itself,
    in batches on the device."""

    # These encoders cannot mask padding, or were not trained to.
    fixed_length = True
    overrides: ClassVar[dict[str, Any]] = {}
    """Changes to the published architecture, such that every parameter gets a gradient."""

    def __init__(self, front_end: nn.Module, encoder: Any, extractor: Any) -> None:
        super().__init__(front_end)
        self.encoder = encoder.train()
        self.extractor = extractor
        self.dim = encoder.config.hidden_size

    @classmethod
    def create(cls, config: ModelConfig, saved: Location | None) -> Self:
        """Start from the published weights or, with the files of `save`, from random ones."""
        from transformers import AutoFeatureExtractor

        # transformers causes these itself, with AST's published filters and with WavLM's mask.
        warnings.filterwarnings("ignore", "At least one mel filter|Support for mismatched key_pad")
        with fetching("audio encoder", saved or config.amodel) as place:
            extractor = AutoFeatureExtractor.from_pretrained(**place, trust_remote_code=False)
        for setting, value in encoder_front_end(extractor.to_dict()).items():
            if (given := getattr(config.front_end, setting)) != value:
                raise InputError(
                    f"{config.amodel} was trained with {flag(setting)} {value}, not {given}"
                )
        model = load_encoder(
            "audio encoder", saved or config.amodel, weights=not saved, **cls.overrides
        )
        return cls(config, model, extractor)  # type: ignore[arg-type]

    def save(self, folder: Path) -> None:
        self.encoder.config.save_pretrained(folder)
        self.extractor.save_pretrained(folder)

    def blocks(self) -> list[nn.Module]:
        # Not the convolutions before it, which may outnumber the transformer's layers.
        return longest_stack(getattr(self.encoder, "encoder", self.encoder))


# ---- Whisper's encoder (Radford et al., 2023).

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


# ---- Encoders of the raw waveform: wav2vec 2.0 (Baevski et al., 2020), HuBERT, WavLM and data2vec.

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


# ---- Kaldi's filter bank, the front end that the Audio Spectrogram Transformer was trained on.

PRE_EMPHASIS = 0.97
MIN_POWER = torch.finfo(torch.float32).eps


class KaldiFbank(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, config: FrontEndConfig) -> None:
        super().__init__()
        self.config = config
        self.fft_size = 1 << (config.fft_samples - 1).bit_length()
        window = torch.hann_window(config.fft_samples, periodic=False)
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("filters", _filters(config, self.fft_size), persistent=False)

    def forward(self, waveform: Tensor) -> Tensor:
        """Turn (batch, samples) into (batch, frames, mels), in natural logs.

        Frames are not centred.
        """
        with torch.autocast(waveform.device.type, enabled=False):
            frames = waveform.float().unfold(1, self.config.fft_samples, self.config.hop_samples)
            frames = frames - frames.mean(2, keepdim=True)
            frames = frames - PRE_EMPHASIS * torch.cat([frames[..., :1], frames[..., :-1]], dim=2)
            padded = F.pad(frames * self.window, (0, self.fft_size - len(self.window)))
            power = torch.view_as_real(torch.fft.rfft(padded)).square().sum(3)
            return (power @ self.filters).clamp(min=MIN_POWER).log()


def _filters(config: FrontEndConfig, fft_size: int) -> Tensor:
    """Make the filters (bins, mels): triangles that are straight on the mel scale, not in hertz."""
    bins = torch.fft.rfftfreq(fft_size, 1 / config.sample_rate)
    warped = (torch.cat([torch.tensor([config.fmin, config.fmax]), bins]).double() / 700).log1p()
    places = (warped[2:] - warped[0]) / (warped[1] - warped[0]) * (config.mels + 1)
    return (1 - (places[:, None] - torch.arange(1, config.mels + 1)).abs()).clamp(min=0).float()


# ---- The Audio Spectrogram Transformer (Gong et al., 2021).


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


# ---- The audio tower of PE-AV: a transformer on the features of a frozen codec.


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
