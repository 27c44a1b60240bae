"""Kaldi's filter bank, the front end that the Audio Spectrogram Transformer was trained on."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.config import FrontEndConfig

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
