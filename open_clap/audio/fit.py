"""Fit recordings of any length to what a model takes: a crop, a filled clip, or fusion's views."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.flac import FULL_SCALE
from open_clap.audio.logmel import LogMel
from open_clap.audio.recording import Recording
from open_clap.config import FrontEndConfig

# ---- Feature fusion's four views of a long clip: all of it shrunk, and a crop from each third.
# The views are rows of the whole clip's spectrogram, which is never computed. The host cuts out the
# samples that those rows read, always the same number, and the device makes the rows from them.

CROPS = 3


def crop_starts(frames: int, clip_frames: int, places: Sequence[float]) -> list[int]:
    """The crops' first frames: one in each third of the possible ones, at its place in [0, 1)."""
    share, remainder = divmod(frames - clip_frames + 1, CROPS)
    sizes = [share + (third < remainder) for third in range(CROPS)]
    return [
        end - size + int(place * size) if size else 0
        for end, size, place in zip(accumulate(sizes), sizes, places, strict=True)
    ]


def cut_views(recording: Recording, config: FrontEndConfig, places: Sequence[float]) -> Tensor:
    """Return (view samples,): the three crops, then two frames for each row of the overview."""
    frames, size = config.frames(recording.length), config.clip_frames
    (rows,), _ = _overview_rows(torch.tensor([frames]), size)
    runs = [(start, size) for start in crop_starts(frames, size, places)]
    runs += [(row, 2) for row in rows.tolist()]

    # Frames are centred, so the first and the last reach past the ends, into a reflection.
    starts = [first * config.hop_samples - config.fft_samples // 2 for first, _ in runs]
    stops = [start + _samples(n, config) for start, (_, n) in zip(starts, runs, strict=True)]
    in_time = sorted(range(len(runs)), key=starts.__getitem__)
    spans = recording.spans((max(starts[run], 0), stops[run]) for run in in_time)
    cut = {}
    for run, span in zip(in_time, spans, strict=True):
        overhang = max(-starts[run], 0), max(stops[run] - recording.length, 0)
        cut[run] = F.pad(span[None], overhang, "reflect")[0] if any(overhang) else span
    return torch.cat([cut[run] for run in range(len(runs))])


def central_views(waveform: Tensor, config: FrontEndConfig) -> Tensor:
    """Do `cut_views` at `CENTRES` for whole recordings (batch, samples), in a form that exports."""
    size, length = config.clip_frames, torch.full((1,), waveform.shape[1])
    frames = config.frames(length)
    sizes = (frames - size + CROPS - torch.arange(CROPS)) // CROPS
    crops = (sizes.cumsum(0) - sizes + sizes // 2) * (sizes > 0)
    (rows,), _ = _overview_rows(frames, size)
    runs = (
        firsts[:, None] * config.hop_samples + torch.arange(_samples(count, config))
        for firsts, count in ((crops, size), (rows, 2))
    )
    places = (torch.cat([one.flatten() for one in runs]) - config.fft_samples // 2).abs()
    return waveform[:, places.minimum(2 * (length - 1) - places)]


def view_samples(config: FrontEndConfig) -> int:
    """The length of what `cut_views` returns."""
    return CROPS * _samples(config.clip_frames, config) + config.clip_frames * _samples(2, config)


def with_views(
    features: Tensor, frames: Tensor, views: Tensor | None, log_mel: LogMel
) -> tuple[Tensor, Tensor]:
    """Give each clip of a batch four views; those of a short one are all the same.

    Args:
        features: (batch, clip frames, mels); the rows of long clips are ignored.
        frames: (batch,), of each whole clip.
        views: (long clips, view samples), from `cut_views`, in the order of the batch.

    Returns:
        Features (batch, 4, clip frames, mels), and which clips are long (batch,).
    """
    size = features.shape[1]
    longer = frames > size
    repeated = features[:, None].expand(-1, 1 + CROPS, -1, -1)
    if views is None:
        return repeated, longer

    # Selecting by a mask would make the host wait for the device.
    own_row = (longer.cumsum(0) - 1).clamp(min=0)
    crop_samples = CROPS * _samples(size, log_mel.config)
    crops = log_mel.of_padded(views[:, :crop_samples].unflatten(1, (CROPS, -1)))[own_row]
    pairs = log_mel.of_padded(views[:, crop_samples:].unflatten(1, (size, -1)))[own_row]
    _, weights = _overview_rows(frames, size)
    overview = torch.lerp(pairs[:, :, 0], pairs[:, :, 1], weights[..., None])
    long = torch.cat([overview[:, None], crops], dim=1)
    return torch.where(longer[:, None, None, None], long, repeated), longer


def _overview_rows(frames: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Linear shrinking of `frames` (batch,) rows to `size`, without aligned corners or smoothing.

    Returns:
        The row before each new one, and the weight of the row after it: each (batch, size).
    """
    # Whole numbers, so that the host and the device agree.
    places = (2 * torch.arange(size, device=frames.device) + 1) * frames[:, None] - size
    return places // (2 * size), places % (2 * size) / (2 * size)


def _samples(frames: int, config: FrontEndConfig) -> int:
    return (frames - 1) * config.hop_samples + config.fft_samples


# ---- Fit recordings of any length to the length that a model takes, and stack them.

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
