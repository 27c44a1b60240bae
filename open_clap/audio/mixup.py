"""Mixup: two clips heard at once (Zhang et al., 2018)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.stored import pad_with_silence

DB_PER_LOG_POWER = 10 / math.log(10)


def mix_waveforms(one: Tensor, other: Tensor, weight: float) -> Tensor:
    """Mix `weight` of one (samples,) with the rest of the other, as long as the longer lasts."""
    longest = max(len(one), len(other))
    one, other = (F.pad(waveform, (0, longest - len(waveform))) for waveform in (one, other))
    return torch.lerp(other, one, weight)


def mix_log_mels(one: Tensor, other: Tensor, weight: float) -> Tensor:
    """The log-mels (..., frames, mels) that `mix_waveforms` would give, if the two are unrelated.

    The powers of unrelated sounds add up, each times the square of its weight.
    """
    longest = max(one.shape[-2], other.shape[-2])
    gains = 2 * torch.tensor([weight, 1 - weight]).log()
    first, second = (pad_with_silence(x.float(), longest) / DB_PER_LOG_POWER for x in (one, other))
    return DB_PER_LOG_POWER * torch.logaddexp(first + gains[0], second + gains[1])
