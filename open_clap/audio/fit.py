"""Fit a clip of any length to the length that a model takes."""

import numpy as np

from open_clap.audio.decode import Waveform
from open_clap.config import Filling


def fit_clip(waveform: Waveform, samples: int, filling: Filling, where: float = 0.5) -> Waveform:
    """Crop a long clip or fill a short one. Trailing zeros are left to whoever makes the batch.

    Args:
        waveform: (length,), not empty.
        where: the crop's place in [0, 1), from the start to the end of the clip.

    Returns:
        (at most `samples`,).
    """
    spare = len(waveform) - samples
    if spare >= 0:
        start = int(where * (spare + 1))
        return waveform[start : start + samples]
    if filling == "repeat":
        return np.resize(waveform, samples)
    if filling == "repeatpad":
        return np.tile(waveform, samples // len(waveform))
    return waveform
