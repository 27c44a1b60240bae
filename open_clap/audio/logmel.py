"""Log-mel spectrograms, and the filters that make them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from open_clap.config import FrontEndConfig

# ---- Triangular filters on Slaney's or HTK's mel scale.
# torchaudio has these too, but it fails to import beside a torch that it was not built for.

# Slaney's scale is linear up to the knee. Above it, 27 mels multiply the frequency by 6.4.
KNEE_HZ, KNEE_MELS, LOG_PER_MEL = 1000, 15, np.log(6.4) / 27
HTK_CORNER_HZ = 700


def mel_filters(config: FrontEndConfig) -> Tensor:
    """Make filters (FFT bins, mels) on the CPU: Slaney's of equal area, HTK's of equal height."""
    edges = _edges(config)
    lower, peak, upper = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, config.sample_rate // 2, config.fft_samples // 2 + 1)[:, None]
    heights = np.minimum((hertz - lower) / (peak - lower), (upper - hertz) / (upper - peak))
    scales = 2 / (upper - lower) if config.mel_scale == "slaney" else 1
    return torch.from_numpy(heights.clip(min=0) * scales).float()


def _edges(config: FrontEndConfig) -> NDArray[np.float64]:
    """(mels + 2,) frequencies, evenly spaced on the scale."""
    ends, count = np.array([config.fmin, config.fmax]), config.mels + 2
    if config.mel_scale == "htk":
        low, high = np.log1p(ends / HTK_CORNER_HZ)
        return HTK_CORNER_HZ * np.expm1(np.linspace(low, high, count))
    knees = ends / KNEE_HZ
    low, high = KNEE_MELS * knees.clip(max=1) + np.log(knees.clip(min=1)) / LOG_PER_MEL
    mels = np.linspace(low, high, count)
    above = np.exp(LOG_PER_MEL * (mels - KNEE_MELS))
    return KNEE_HZ * np.where(mels < KNEE_MELS, mels / KNEE_MELS, above)


# ---- The log-mel front end, for training and inference alike.

SILENCE_DB = -100.0
MIN_POWER = 10 ** (SILENCE_DB / 10)


class LogMel(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, config: FrontEndConfig) -> None:
        super().__init__()
        self.config = config
        # No filter reads the bins above fmax. Tensor cores want a multiple of 8.
        bins = int(config.fmax * config.fft_samples / config.sample_rate) + 2
        bins += -bins % 8
        self.register_buffer("filters", mel_filters(config)[:bins].clone(), persistent=False)
        self.register_buffer("window", torch.hann_window(config.fft_samples), persistent=False)

    def forward(self, waveform: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Compute spectrograms, in float32 even under autocast: powers span 15 decades.

        Args:
            waveform: (batch, samples).
            chosen: (batch, count), the numbers of the only frames to compute and return.

        Returns:
            (batch, samples // hop_samples + 1, mels), in dB, at least -100.
        """
        fft = self.config.fft_samples
        centred = nn.functional.pad(waveform.float(), (fft // 2, fft - fft // 2), "reflect")
        if chosen is None:
            return self.of_padded(centred)
        clips = torch.arange(len(chosen), device=chosen.device)[:, None]
        return self._of_frames(self._frames(centred)[clips, chosen])

    def of_padded(self, waveform: Tensor) -> Tensor:
        """Turn (..., samples) into (..., frames, mels), with frames that are not centred."""
        return self._of_frames(self._frames(waveform))

    def _frames(self, waveform: Tensor) -> Tensor:
        return waveform.unfold(-1, self.config.fft_samples, self.config.hop_samples)

    def _of_frames(self, frames: Tensor) -> Tensor:
        with torch.autocast(frames.device.type, enabled=False):
            spectrum = torch.view_as_real(torch.fft.rfft(frames * self.window))
            squares = spectrum[..., : len(self.filters), :].square()
            power = squares[..., 0] + squares[..., 1]
            return 10 * (power @ self.filters).clamp(min=MIN_POWER).log10()
