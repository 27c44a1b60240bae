"""Read audio files as mono float32 at a chosen rate."""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from open_clap.errors import AudioError

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

Waveform = NDArray[np.float32]
AudioFile = str | PathLike | bytes
"""A file's path or its content."""

CHUNK_SAMPLES = 1 << 20
# Probing just one packet opens a WAV ten times faster. A playlist must not reach the network.
OPTIONS = {"max_probe_packets": "1", "protocol_whitelist": "file"}


def read_audio(file: AudioFile, sample_rate: int) -> Waveform:
    """Decode a file, average its channels and resample it.

    A file that is cut off or damaged gives the part before the damage.

    Returns:
        (samples,), nominally in [-1, 1].

    Raises:
        AudioError: the file is absent or not audio, or has no samples or non-finite ones.
    """
    return np.concatenate(list(stream_audio(file, sample_rate)))


def stream_audio(file: AudioFile, sample_rate: int) -> Iterator[Waveform]:
    """Yield what `read_audio` returns in chunks, holding only one at a time."""
    import av

    name = f"{len(file)} bytes of audio" if isinstance(file, bytes) else file
    # FFmpeg would take a relative name such as `take:1.wav` for a URL.
    source = io.BytesIO(file) if isinstance(file, bytes) else Path(file).absolute()
    samples = 0
    try:
        with av.open(source, "r", options=dict(OPTIONS), metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise AudioError(f"{name}: has no audio stream")
            # Joined MP3 and Ogg files can change their rate and channels part-way.
            for (rate, _, _), frames in groupby(_frames(container), _encoding):
                for chunk in _resampled(map(_mix_down, _joined(frames)), rate, sample_rate):
                    if not np.isfinite(chunk).all():
                        raise AudioError(f"{name}: has non-finite samples")
                    samples += len(chunk)
                    yield chunk
    except (av.FFmpegError, OSError) as error:
        raise AudioError(f"{name}: {error.strerror}") from error
    if not samples:
        raise AudioError(f"{name}: has no samples")


def resample(waveform: Waveform, rate: float, new_rate: float) -> Waveform:
    return np.concatenate(list(_resampled(iter([waveform]), rate, new_rate)))


def _resampled(chunks: Iterator[Waveform], rate: float, new_rate: float) -> Iterator[Waveform]:
    import soxr

    if rate == new_rate:
        yield from chunks
        return
    stream = soxr.ResampleStream(rate, new_rate, num_channels=1, quality="HQ")
    yield from map(stream.resample_chunk, chunks)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    # A second thread only gets in the way of the other loader workers.
    container.streams.audio[0].codec_context.thread_count = 1
    with suppress(av.InvalidDataError, av.EOFError):
        yield from container.decode(audio=0)


def _encoding(frame: "AudioFrame") -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _joined(frames: Iterator["AudioFrame"]) -> Iterator["AudioFrame"]:
    """Frames are tiny, so those of one encoding are joined in C and converted together."""
    import av

    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # or the queue refuses gaps in the timestamps
        queue.write(frame)
        if chunk := queue.read(CHUNK_SAMPLES):
            yield chunk
    if rest := queue.read():
        yield rest


def _mix_down(frame: "AudioFrame") -> Waveform:
    import av

    if frame.format.name != "fltp" or frame.layout.nb_channels > 1:
        (frame,) = av.AudioResampler(format="flt").resample(frame)
    samples = frame.to_ndarray().astype(np.float32, copy=False).reshape(frame.samples, -1)
    return reduce(np.add, samples.T) / np.float32(samples.shape[1])
