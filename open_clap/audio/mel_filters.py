"""Triangular filters on Slaney's or HTK's mel scale.

torchaudio has these too, but it fails to import beside a torch that it was not built for.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from open_clap.config import FrontEndConfig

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
