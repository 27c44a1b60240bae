"""A shortcut for what most shards hold: short, whole, 16-bit FLAC files.

Their frames go straight to the decoder, which saves the fifth of the time that FFmpeg takes to
open the file and cut it into packets.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from open_clap.audio.excerpt import Excerpt
from open_clap.audio.frames import MIN_RATE

if TYPE_CHECKING:
    from av import AudioFrame

MAX_BYTES, MAX_SECONDS = 1 << 23, 60
STREAM_INFO = slice(8, 42)
FULL_SCALE = 2**15


def read_short_flac(excerpt: Excerpt, seconds: float) -> tuple[int, NDArray[np.int16]] | None:
    """The rate and (samples, channels); None unless it is a flawless file of up to `seconds`."""
    import av

    if not excerpt.name.endswith(".flac") or not excerpt.is_whole or excerpt.size() > MAX_BYTES:
        return None
    content = excerpt.content()
    if not content.startswith(b"fLaC"):
        return None
    # 20 bits of rate, 3 of channels, 5 of depth and 36 of length.
    fields = int.from_bytes(content[18:26])
    rate, channels, depth = fields >> 44, (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1
    samples = fields & (1 << 36) - 1
    if depth != 16 or rate < MIN_RATE or not 0 < samples <= min(seconds, MAX_SECONDS) * rate:
        return None

    decoder = av.CodecContext.create("flac", "r")
    decoder.extradata, decoder.thread_count = content[STREAM_INFO], 1
    try:
        frames = decoder.decode(av.Packet(memoryview(content)[_first_frame(content) :]))
    except av.FFmpegError:
        return None
    layouts = {(frame.format.bits, frame.layout.nb_channels) for frame in frames}
    if layouts != {(16, channels)} or sum(frame.samples for frame in frames) != samples:
        return None
    return rate, join_frames(frames)


def join_frames(frames: Sequence["AudioFrame"]) -> NDArray[np.int16]:
    """Join frames of interleaved 16-bit samples into (samples, channels)."""
    channels = frames[0].layout.nb_channels
    parts = [np.frombuffer(memoryview(f.planes[0]), np.int16, channels * f.samples) for f in frames]
    return np.concatenate(parts).reshape(-1, channels)


def from_16_bits(samples: NDArray[np.int16]) -> NDArray[np.float32]:
    return np.multiply(samples, 1 / FULL_SCALE, dtype=np.float32)


def _first_frame(content: bytes) -> int:
    """Find where a FLAC file's audio begins.

    Each block of metadata begins with a bit that marks the last one, its type and its size.
    """
    offset, last = 4, False
    while not last and offset < len(content):
        last = content[offset] > 127
        offset += 4 + int.from_bytes(content[offset + 1 : offset + 4])
    return offset
