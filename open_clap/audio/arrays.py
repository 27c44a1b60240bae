"""Take audio as a user's program holds it: files, arrays or tensors, one or many."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from open_clap.audio.decode import CANCELLED, require_in_range, resample, warn_if_unheard
from open_clap.audio.excerpt import AudioFile
from open_clap.audio.packets import warn_once
from open_clap.audio.recording import Recording
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError

Audio = AudioFile | np.ndarray | Tensor
"""One recording."""

MAX_CHANNELS = 32
FULL_SCALE = {torch.int16: 2**15, torch.int32: 2**31}


def split_audio(audio: Audio | Iterable[Audio]) -> tuple[list[Audio], bool]:
    """Return the recordings in `audio`, and whether it is itself a single one."""
    if isinstance(audio, str | PathLike | bytes):
        return [audio], True
    if not isinstance(audio, np.ndarray | Tensor):
        return list(audio), False
    if audio.ndim > 2 or (isinstance(audio, np.ndarray) and audio.dtype.kind in "OU"):
        return list(audio), False
    if audio.ndim == 2 and audio.shape[0] > 1 and audio.shape[1] > MAX_CHANNELS:
        raise InputError(
            f"an array of shape {tuple(audio.shape)} could be several clips or the channels of "
            "one: pass list(array) for clips, or [array] for channels"
        )
    return [audio], True


def open_audio(audio: Audio, sample_rate: float | None, front_end: FrontEndConfig) -> Recording:
    """Mix down and resample. `sample_rate` is that of an array; a file knows its own."""
    model_rate = front_end.sample_rate
    if isinstance(audio, str | PathLike | bytes):
        return Recording.open(audio, model_rate, fmax=front_end.fmax)
    if not isinstance(audio, np.ndarray | Tensor):
        raise InputError(
            f"audio must be a path, bytes, an array or a tensor, got {type(audio).__name__}"
        )
    if sample_rate is None or not sample_rate > 0:
        raise InputError(f"an array needs its rate in Hz as sample_rate=, got {sample_rate}")
    waveform = as_mono(audio)
    warn_if_unheard(waveform.detach().numpy(), sample_rate, front_end.fmax, "an array")
    if sample_rate != model_rate:
        waveform = _Resample.apply(waveform, sample_rate, model_rate)
    if not len(waveform):
        raise AudioError("an array has no samples")
    return Recording.in_memory(waveform)


def as_mono(audio: np.ndarray | Tensor) -> Tensor:
    """Mix an array down to (samples,) in float32, on the host."""
    # The copy also mends what torch cannot share: read-only or reversed arrays.
    samples = audio.cpu() if isinstance(audio, Tensor) else torch.from_numpy(audio.copy())
    if samples.dtype in FULL_SCALE:
        samples = samples / FULL_SCALE[samples.dtype]
    elif not samples.is_floating_point():
        raise InputError(f"samples must be floats, int16 or int32, got {audio.dtype}")
    samples = samples.float()
    if samples.ndim == 2 and min(samples.shape) <= MAX_CHANNELS < max(samples.shape):
        axis = 0 if samples.shape[0] <= MAX_CHANNELS else 1
        first, samples = samples.movedim(axis, 0)[:1].flatten(), samples.mean(axis)
        if len(first) and samples.abs().max() < CANCELLED * first.abs().max():
            warn_once("an array's channels cancel each other out, so the first is used alone")
            samples = first.contiguous()
    if samples.ndim != 1:
        raise InputError(
            f"cannot tell samples from channels in an array of shape {tuple(audio.shape)}: "
            f"a clip has one axis, or a second with up to {MAX_CHANNELS} channels"
        )
    require_in_range(samples.detach(), "an array")
    return samples


class _Resample(torch.autograd.Function):
    """The resampler that files get, with a gradient."""

    @staticmethod
    def forward(ctx: Any, waveform: Tensor, rate: float, new_rate: float) -> Tensor:
        ctx.rates, ctx.length = (rate, new_rate), len(waveform)
        return torch.from_numpy(resample(waveform.detach().contiguous().numpy(), rate, new_rate))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        # The filter is symmetric and the same both ways, so its transpose is the way back.
        rate, new_rate = ctx.rates
        padded = np.pad(gradients[0].numpy(), (0, int(new_rate / rate) + 1))
        back = resample(padded, new_rate, rate)[: ctx.length]
        return torch.from_numpy(back) * (new_rate / rate), None, None


def waveform_of(audio: Any, front_end: FrontEndConfig) -> Tensor:
    """Turn a path or a cell of `datasets` into (samples,) at a model's rate, as arrays are."""
    own_rate = front_end.sample_rate
    if isinstance(audio, dict) and audio.get("array") is None:
        audio = audio.get("bytes") or audio["path"]
    elif not isinstance(audio, str | PathLike | bytes | np.ndarray | Tensor):
        audio, own_rate = audio["array"], audio["sampling_rate"]
        # An array keeps its type, by which integers are scaled.
        audio = np.asarray(audio, np.float32) if isinstance(audio, list) else audio
    return torch.cat([*open_audio(audio, own_rate, front_end).chunks()])
