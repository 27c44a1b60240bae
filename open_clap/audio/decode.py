"""Read audio files as mono float32 at a chosen rate."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from open_clap.errors import AudioError

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

Waveform = NDArray[np.float32]


def read_audio(path: str | Path, sample_rate: int) -> Waveform:
    """Decode a file, average its channels and resample it.

    A file that is cut off or damaged gives the part before the damage.

    Returns:
        (samples,), nominally in [-1, 1].

    Raises:
        AudioError: the file is absent or not audio, or has no samples or non-finite ones.
    """
    import av

    pieces = []
    try:
        # FFmpeg would take a relative name such as `take:1.wav` for a URL. Probing just one
        # packet opens a WAV ten times faster.
        with av.open(
            Path(path).absolute(), options={"max_probe_packets": "1"}, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio:
                raise AudioError(f"{path}: has no audio stream")
            # Joined MP3 and Ogg files can change their rate and channels part-way.
            for (rate, _, _), frames in groupby(_frames(container), _encoding):
                pieces.append(resample(_mix_down(frames), rate, sample_rate))
    except (av.FFmpegError, OSError) as error:
        raise AudioError(f"{path}: {error.strerror}") from error

    if not any(len(piece) for piece in pieces):
        raise AudioError(f"{path}: has no samples")
    waveform = np.concatenate(pieces)
    if not np.isfinite(waveform).all():
        raise AudioError(f"{path}: has non-finite samples")
    return waveform


def resample(waveform: Waveform, rate: int, new_rate: int) -> Waveform:
    import soxr

    return waveform if rate == new_rate else soxr.resample(waveform, rate, new_rate, quality="HQ")


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    # A second thread only gets in the way of the other loader workers.
    container.streams.audio[0].codec_context.thread_count = 1
    with suppress(av.InvalidDataError, av.EOFError):
        yield from container.decode(audio=0)


def _encoding(frame: "AudioFrame") -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _mix_down(frames: Iterator["AudioFrame"]) -> Waveform:
    """Join frames of one encoding, and average their channels."""
    import av

    # Frames are tiny, so they are joined in C and converted at once.
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # or the queue refuses gaps in the timestamps
        queue.write(frame)
    if (joined := queue.read()) is None:
        return np.zeros(0, np.float32)
    if joined.format.name != "fltp" or joined.layout.nb_channels > 1:
        (joined,) = av.AudioResampler(format="flt").resample(joined)
    samples = joined.to_ndarray().astype(np.float32, copy=False).reshape(joined.samples, -1)
    return reduce(np.add, samples.T) / np.float32(samples.shape[1])
