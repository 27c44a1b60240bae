"""Fit recordings of any length to the length that a model takes, and stack them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor

from open_clap.audio.flac import FULL_SCALE
from open_clap.audio.recording import Recording
from open_clap.audio.views import CROPS, cut_views
from open_clap.config import FrontEndConfig

CENTRES = (0.5,) * CROPS

Empty = Callable[..., Tensor]
"""Makes a tensor as `torch.empty(shape, dtype=dtype)` does, but in memory of its own choice."""


class Clip(NamedTuple):
    audio: Tensor
    """(at most the model's clip samples,), or log-mels. Padding is left to `stack_clips`."""
    length: int
    """Of the waveform or, where there are views, of the whole recording."""
    views: Tensor | None = None
    """Under feature fusion, these stand for a long recording, and the waveform is empty."""

    def in_floats(self) -> Self:
        """The training loader keeps samples in 16 bits for as long as it can."""
        return self._map(lambda x: x / FULL_SCALE if x.dtype == torch.int16 else x)

    def in_16_bits(self) -> Self:
        """Round and clip the samples. Log-mels stay as they are."""

        def rounded(x: Tensor) -> Tensor:
            return (x * FULL_SCALE).round_().clamp_(-FULL_SCALE, FULL_SCALE - 1).short()

        return self._map(lambda x: rounded(x) if x.ndim == 1 and x.is_floating_point() else x)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        views = None if self.views is None else function(self.views)
        return self._replace(audio=function(self.audio), views=views)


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
    if config.data_filling == "repeat" and len(waveform) < config.clip_samples:
        waveform = torch.cat([waveform.repeat(copies), waveform[:rest]])
    elif config.data_filling == "repeatpad" and copies > 1:
        waveform = waveform.repeat(copies)
    return Clip(waveform, len(waveform))


def stack_clips(
    clips: Sequence[Clip], empty: Empty = torch.empty
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the waveform, lengths and views that `CLAP.encode_audio` takes.

    Only if all the clips are in 16 bits is the result too.
    """
    views = [clip.views for clip in clips if clip.views is not None]
    return (
        stack_samples([clip.audio[None] for clip in clips], empty),
        torch.tensor([clip.length for clip in clips], dtype=torch.long),
        stack_samples([one[None] for one in views], empty) if views else None,
    )


def stack_samples(
    blocks: Sequence[Tensor], empty: Empty, dtype: torch.dtype | None = None
) -> Tensor:
    """Join blocks (rows, samples) into one, padded with zeros, and write each sample just once.

    Args:
        dtype: by default int16 if all the samples are, else float32.
    """
    narrow = {block.dtype for block in blocks if block.numel()} == {torch.int16}
    dtype = dtype or (torch.int16 if narrow else torch.float32)
    longest = max((block.shape[1] for block in blocks), default=0)
    joined = empty((sum(map(len, blocks)), longest), dtype=dtype)
    for block, end in zip(blocks, accumulate(map(len, blocks)), strict=True):
        rows = joined[end - len(block) : end]
        if block.shape[1] < longest:
            rows[:, block.shape[1] :] = 0
        if block.dtype == torch.int16 != dtype:
            torch.mul(block, 1 / FULL_SCALE, out=rows[:, : block.shape[1]])
        elif block.numel():
            rows[:, : block.shape[1]] = block
    return joined
