"""Fit recordings of any length to the length that a model takes, and stack them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from open_clap.audio.recording import Recording
from open_clap.audio.views import CROPS, cut_views
from open_clap.config import FrontEndConfig

CENTRES = (0.5,) * CROPS


class Clip(NamedTuple):
    audio: Tensor
    """(at most the model's clip samples,), or log-mels. Padding is left to `stack_clips`."""
    length: int
    """Of the waveform or, where there are views, of the whole recording."""
    views: Tensor | None = None
    """Under feature fusion, these stand for a long recording, and the waveform is empty."""


def fit_clip(
    recording: Recording, config: FrontEndConfig, places: Sequence[float] = CENTRES
) -> Clip:
    """Fill a short recording; crop a long one, or cut its views.

    Args:
        places: where the crops lie, each in [0, 1). A single crop takes the first.
    """
    fusion = config.data_truncating == "fusion"
    if fusion and config.frames(recording.length) > config.clip_frames:
        return Clip(torch.zeros(0), recording.length, cut_views(recording, config, places))
    spare = max(recording.length - config.clip_samples, 0)
    start = 0 if fusion else int(places[0] * (spare + 1))
    (waveform,) = recording.spans([(start, start + config.clip_samples)])
    return filled(waveform, config)


def covering_clips(recording: Recording, config: FrontEndConfig) -> Iterator[Clip]:
    """The fewest clips that cover a recording, evenly spaced. Under fusion, that is one."""
    size = config.clip_samples
    if config.data_truncating == "fusion" or recording.length <= size:
        yield fit_clip(recording, config)
        return
    gaps = (recording.length - 1) // size
    starts = (gap * (recording.length - size) // gaps for gap in range(gaps + 1))
    for waveform in recording.spans((start, start + size) for start in starts):
        yield Clip(waveform, size)


def filled(waveform: Tensor, config: FrontEndConfig) -> Clip:
    """Apply `data_filling` to (length,) samples, which are not more than a clip's."""
    copies, rest = divmod(config.clip_samples, len(waveform))
    if config.data_filling == "repeat":
        waveform = torch.cat([waveform.repeat(copies), waveform[:rest]])
    elif config.data_filling == "repeatpad":
        waveform = waveform.repeat(copies)
    return Clip(waveform, len(waveform))


def stack_clips(clips: Sequence[Clip]) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the waveform, lengths and views that `CLAP.encode_audio` takes."""
    longest = max((len(clip.audio) for clip in clips), default=0)
    waveform = torch.empty(len(clips), longest)
    for row, clip in enumerate(clips):
        waveform[row, : len(clip.audio)] = clip.audio
        waveform[row, len(clip.audio) :] = 0
    views = [clip.views for clip in clips if clip.views is not None]
    return (
        waveform,
        torch.tensor([clip.length for clip in clips], dtype=torch.long),
        torch.stack(views) if views else None,
    )
