"""Log-mels that were computed ahead of time, in `.npy` files."""

import io
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from typing import IO

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.excerpt import Excerpt
from open_clap.audio.fit import CROPS, Clip, Empty, crop_starts
from open_clap.audio.logmel import SILENCE_DB, LogMel
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError, flag
from open_clap.io.formats import require_known_format

FORMAT_VERSION = 1
FRAMES_AT_ONCE = 4096
HALF_EXPONENT = 0x7C00
# Of a larger file, a crop reads just its own frames.
WHOLE_BYTES = 1 << 21


def describe_log_mels(config: FrontEndConfig) -> dict[str, object]:
    """What is stored beside each clip's log-mels, so that it goes wherever a shard does."""
    return {"format_version": FORMAT_VERSION, **config.log_mel_settings}


def require_same_front_end(stored: str, config: FrontEndConfig, source: str) -> None:
    """Refuse log-mels of another front end. `stored` is from `describe_log_mels`, as JSON."""
    theirs, ours = json.loads(stored), config.log_mel_settings
    # A user's own description need not have one.
    if isinstance(version := theirs.get("format_version"), int):
        require_known_format(version, FORMAT_VERSION, f"a log-mel in {source}")
    changes = [
        f"{flag(name)} {theirs.get(name)}, not {ours[name]}"
        for name in ours
        if theirs.get(name) != ours[name]
    ]
    if changes:
        raise InputError(
            f"the log-mels in {source} were made with {'; '.join(changes)}: pack the audio again "
            "with this model's front end"
        )


def log_mel_of_chunks(chunks: Iterable[Tensor], log_mel: LogMel) -> Tensor:
    """Turn a recording's chunks (samples,) into (frames, mels) in float16."""
    return torch.cat([*_blocks(chunks, log_mel)])


def save_log_mel(chunks: Iterable[Tensor], log_mel: LogMel, file: IO[bytes]) -> None:
    """Write `log_mel_of_chunks` to an empty `.npy` file, holding just a block at a time."""

    def write_header(frames: int) -> None:
        # NumPy pads it, so that its size does not depend on the first axis.
        header = {"descr": "<f2", "fortran_order": False, "shape": (frames, log_mel.config.mels)}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)

    write_header(frames := 0)
    for block in _blocks(chunks, log_mel):
        file.write(block.numpy().tobytes())
        frames += len(block)
    write_header(frames)


def _blocks(chunks: Iterable[Tensor], log_mel: LogMel) -> Iterator[Tensor]:
    config = log_mel.config
    fft, hop = config.fft_samples, config.hop_samples
    size, stride = (FRAMES_AT_ONCE - 1) * hop + fft, FRAMES_AT_ONCE * hop
    held: list[Tensor] = []
    done, length, waiting, before = 0, 0, 0, fft // 2
    for chunk in chunks:
        held.append(chunk)
        length, waiting = length + len(chunk), waiting + len(chunk)
        # Enough stays behind to be mirrored at the end.
        if waiting >= size + hop + fft:
            samples, before = F.pad(torch.cat(held)[None], (before, 0), "reflect")[0], 0
            while len(samples) >= size + hop + fft:
                yield log_mel.of_padded(samples[:size]).half()
                samples, done = samples[stride:], done + FRAMES_AT_ONCE
            held, waiting = [samples], len(samples)
    # As in a batch, zeros follow a short clip.
    zeros = fft if length < config.clip_samples else 0
    rest = F.pad(F.pad(torch.cat(held)[None], (0, zeros)), (before, fft - fft // 2), "reflect")[0]
    for first in range(0, left := config.frames(length) - done, FRAMES_AT_ONCE):
        yield log_mel.of_padded(rest[first * hop :][:size]).half()[: left - first]


def read_log_mel(
    excerpt: Excerpt, config: FrontEndConfig | None, place: float | None = None
) -> Tensor:
    """Return (frames, mels). Without a config, the axes stay as they are stored.

    Args:
        place: if given, just the crop that `fit_log_mel` takes there is read.
    """
    frames, read = _open_log_mel(excerpt, config)
    if config and place is not None and (spare := len(frames) - config.clip_frames) > 0:
        frames = frames[int(place * (spare + 1)) :][: config.clip_frames]
    array = read(frames)
    # Halves stay halves as far as the device. NumPy is slow with them, but not with their bits.
    array = array.astype(np.float16 if array.dtype == np.float16 else np.float32)
    if array.dtype == np.float16:
        finite = (array.view(np.uint16) & HALF_EXPONENT).max() < HALF_EXPONENT
    else:
        finite = abs(array).max() <= np.finfo(np.float16).max
    if not finite:
        raise AudioError(f"{excerpt.name}: has non-finite values, or huge ones")
    return torch.from_numpy(array)


def log_mel_seconds(excerpt: Excerpt, config: FrontEndConfig) -> float:
    return len(_open_log_mel(excerpt, config)[0]) * config.hop_samples / config.sample_rate


def _open_log_mel(
    excerpt: Excerpt, config: FrontEndConfig | None
) -> tuple[range, Callable[[range], np.ndarray]]:
    """Return the numbers of an excerpt's frames, and a function that reads some of them."""
    content, size = excerpt.some_bytes(0, WHOLE_BYTES), excerpt.size()
    start = content.find(b"\n", 10) + 1
    try:
        shape, by_column, dtype = _header(content[:start])
        if dtype.hasobject:
            raise ValueError("it holds Python's objects")
        if min(shape, default=0) < 0 or size < start + math.prod(shape) * dtype.itemsize:
            raise ValueError("it is cut off")
    except (OverflowError, ValueError) as error:
        raise AudioError(f"{excerpt.name}: is not a NumPy array of numbers: {error}") from error
    shape = shape[1:] if len(shape) == 3 and shape[0] == 1 else shape
    if len(shape) != 2 or 0 in shape or dtype.kind != "f":
        raise AudioError(f"{excerpt.name}: holds {dtype} {shape}, not floats (frames, mels)")
    if config and config.mels not in shape:
        raise AudioError(f"{excerpt.name}: {shape} has no axis of --mels {config.mels}")
    if config and shape[1] != config.mels:
        shape, by_column = shape[::-1], not by_column

    def values(first: int, count: int) -> np.ndarray:
        at, length = start + first * dtype.itemsize, count * dtype.itemsize
        found = content[at : at + length] if size <= WHOLE_BYTES else excerpt.some_bytes(at, length)
        return np.frombuffer(found, dtype)

    def read(frames: range) -> np.ndarray:
        if not by_column:
            return values(frames.start * shape[1], len(frames) * shape[1]).reshape(-1, shape[1])
        bands = (values(band * shape[0] + frames.start, len(frames)) for band in range(shape[1]))
        return np.stack([*bands]).T

    frames = range(shape[0])
    if config and not excerpt.is_whole:
        per_second = config.sample_rate / config.hop_samples
        end = None if excerpt.end is None else round(excerpt.end * per_second) + 1
        if not (frames := frames[round(excerpt.start * per_second) : end]):
            raise AudioError(f"{excerpt.name}: has no frames")
    return frames, read


@lru_cache(maxsize=4096)
def _header(text: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parse a `.npy` header, with a cache: that takes longer than reading the array."""
    major, _ = np.lib.format.read_magic(file := io.BytesIO(text))
    if major == 1:
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def fit_log_mel(log_mel: Tensor, config: FrontEndConfig, places: Sequence[float]) -> Clip:
    """Crop or fill log-mels to a clip's length, in whole frames, as `fit_clip` does samples.

    Returns:
        A clip whose audio is (frames, mels) or, under fusion, (4, frames, mels).
    """
    frames, size, hop = len(log_mel), config.clip_frames, config.hop_samples
    fusion = config.data_truncating == "fusion"
    if fusion and frames > size:
        overview = F.interpolate(log_mel.T[None].float(), size, mode="linear")[0].T.to(log_mel)
        crops = [log_mel[start : start + size] for start in crop_starts(frames, size, places)]
        return Clip(torch.stack([overview, *crops]), (frames - 1) * hop)
    if frames > size:
        start = int(places[0] * (frames - size + 1))
        log_mel = log_mel[start : start + size]
    elif frames < size and config.data_filling != "pad":
        # The last frame lies on the seam, where the next copy's first one does.
        period = max(frames - 1, 1)
        total = size if config.data_filling == "repeat" else (size - 1) // period * period + 1
        log_mel = log_mel[torch.arange(total) % period]
    length = max((len(log_mel) - 1) * hop, 1)
    return Clip(log_mel.expand(1 + CROPS, -1, -1) if fusion else log_mel, length)


def stack_log_mels(clips: Sequence[Clip], empty: Empty = torch.empty) -> tuple[Tensor, Tensor]:
    """Return the log-mels and lengths that `CLAP.encode_clips` takes."""
    lengths = torch.tensor([clip.length for clip in clips])
    return join_log_mels([clip.audio[None] for clip in clips], empty), lengths


def join_log_mels(blocks: Sequence[Tensor], empty: Empty) -> Tensor:
    """Join blocks (rows, ..., frames, mels) into one, padded with silence."""
    longest = max(block.shape[-2] for block in blocks)
    padded = [pad_with_silence(block, longest) for block in blocks]
    dtype = reduce(torch.promote_types, {block.dtype for block in blocks})
    return torch.cat(padded, out=empty((sum(map(len, blocks)), *padded[0].shape[1:]), dtype=dtype))


def pad_with_silence(log_mels: Tensor, frames: int) -> Tensor:
    """Lengthen (..., frames, mels)."""
    lacking = frames - log_mels.shape[-2]
    return F.pad(log_mels, (0, 0, 0, lacking), value=SILENCE_DB) if lacking else log_mels
