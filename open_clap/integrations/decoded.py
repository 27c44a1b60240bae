"""Audio as Hugging Face's `datasets` hands it out."""

from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from open_clap.audio.arrays import open_audio
from open_clap.config import FrontEndConfig


def waveform_of(audio: Any, front_end: FrontEndConfig) -> Tensor:
    """Turn an `Audio` cell or a path into (samples,) at a model's rate, as a bare array is."""
    own_rate = front_end.sample_rate
    if isinstance(audio, dict) and audio.get("array") is None:
        audio = audio.get("bytes") or audio["path"]
    elif not isinstance(audio, str | PathLike | bytes | np.ndarray | Tensor):
        audio, own_rate = audio["array"], audio["sampling_rate"]
        # An array keeps its type, by which integers are scaled.
        audio = np.asarray(audio, np.float32) if isinstance(audio, list) else audio
    return torch.cat([*open_audio(audio, own_rate, front_end).chunks()])
