"""Feature fusion's four views of a long clip: all of it shrunk, and a crop from each third.

The views are rows of the whole clip's spectrogram, which is never computed. The host cuts out the
samples that those rows read, always the same number, and the device makes the rows from them.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.logmel import LogMel
from open_clap.audio.recording import Recording
from open_clap.config import FrontEndConfig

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
