"""Open a file with FFmpeg, and decode just the frames that a stretch of it needs."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import AudioError

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

MAX_HOURS = 24
# A header that claims a few hertz would make resampling fill the memory.
MIN_RATE = 1000
# Lossy decoders need some audio before the first sample that counts.
RUN_UP_SECONDS = 1
# A recording that is less than this many crops long is decoded whole.
CROPS_WORTH_SEEKING = 1.5
# Opus and AAC only come close after the run-up. A seek in Ogg or Matroska can land samples off.
EXACT_FORMATS = ("aiff", "au", "flac", "mp3", "w64", "wav")
EXACT_CODECS = ("flac", "mp3", "pcm_")
# Probing just one packet opens a WAV ten times faster. A playlist must not reach the network.
OPTIONS = {"max_probe_packets": "1", "protocol_whitelist": "file,subfile"}


class Crop(NamedTuple):
    seconds: float
    place: float
    """From 0 at the start to 1 at the end."""


class Header(NamedTuple):
    rate: int
    channels: int
    seconds: float | None
    """Of the excerpt, if the file says. A file that was cut off says too much."""
    seeks_exactly: bool
    """Whether a stretch that is decoded alone has the very samples of a whole decode."""


class Frames(NamedTuple):
    frames: Iterator["AudioFrame"]
    wanted: range
    """Which of their samples belong to the excerpt."""
    is_crop: bool = False


def read_header(excerpt: Excerpt) -> Header:
    with _opened(excerpt) as container:
        codec = container.streams.audio[0].codec_context
        exact = container.format.name in EXACT_FORMATS and codec.name.startswith(EXACT_CODECS)
        return Header(codec.sample_rate, codec.channels, _seconds(container, excerpt), exact)


@contextmanager
def open_frames(excerpt: Excerpt, crop: Crop | None) -> Iterator[Frames]:
    """Yield the frames of an excerpt or, if its header says that it is long, of a crop of it."""
    for may_seek in (True, False):
        with _opened(excerpt) as container:
            if found := _find_frames(container, excerpt, crop, may_seek):
                yield found
                return


@contextmanager
def _opened(excerpt: Excerpt) -> Iterator["InputContainer"]:
    import av

    source: io.BytesIO | str
    if isinstance(excerpt.file, bytes):
        source = io.BytesIO(excerpt.file)
    else:
        # Or FFmpeg would take a name such as `take:1.wav` for a URL.
        source = f"file:{Path(excerpt.file).absolute()}"
        if excerpt.place:
            offset, size = excerpt.place
            if not size:
                raise AudioError(f"{excerpt.name}: is empty")
            source = f"subfile,,start,{offset},end,{offset + size},,:{source}"
    # Before version 19, which lacks this option, PyAV refuses a file whose tags are not UTF-8.
    tags: dict = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(source, "r", options=dict(OPTIONS), **tags) as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise AudioError(f"{excerpt.name}: has no audio stream")
            # A second thread only gets in the way of the other loader workers.
            container.streams.audio[0].codec_context.thread_count = 1
            yield container
    except (av.FFmpegError, OSError) as error:
        raise AudioError(f"{excerpt.name}: {error.strerror}") from error


def _seconds(container: "InputContainer", excerpt: Excerpt) -> float | None:
    import av

    stated = container.duration and container.duration / av.time_base
    ends = [end for end in (stated, excerpt.end) if end]
    return min(ends) - excerpt.start if ends else None


def _find_frames(
    container: "InputContainer", excerpt: Excerpt, crop: Crop | None, may_seek: bool
) -> Frames | None:
    """Find an excerpt's frames in its file. Return None if a seek was tried and failed."""
    import av

    frames = _decoded(container)
    if (head := next(frames, None)) is None:
        return Frames(frames, range(0))
    rate, position = head.sample_rate, 0
    seconds = _seconds(container, excerpt)
    crop = crop if crop and (seconds or 0) > CROPS_WORTH_SEEKING * crop.seconds else None
    wanted = wanted_samples(excerpt, rate, seconds, crop)
    if may_seek and wanted.start > 2 * RUN_UP_SECONDS * rate and head.time is not None:
        stream, origin = container.streams.audio[0], head.time
        target = origin + wanted.start / rate - RUN_UP_SECONDS
        try:
            container.seek(int(target / (stream.time_base or 1)), stream=stream)
        except av.FFmpegError:
            return None
        frames = _decoded(container)
        if (head := next(frames, None)) is None or head.time is None:
            return None
        if (position := round((head.time - origin) * rate)) > wanted.start:
            return None
    wanted = range(wanted.start - position, wanted.stop - position)
    return Frames(_up_to(chain([head], frames), wanted, excerpt), wanted, crop is not None)


def wanted_samples(excerpt: Excerpt, rate: int, seconds: float | None, crop: Crop | None) -> range:
    """The samples of the file that belong to an excerpt of `seconds`, or to a crop of it."""
    if rate < MIN_RATE:
        raise AudioError(f"{excerpt.name}: has a sample rate of only {rate} Hz")
    if seconds and seconds > MAX_HOURS * 3600:
        raise AudioError(f"{excerpt.name}: is longer than {MAX_HOURS} hours")
    first = round(excerpt.start * rate)
    stop = first + 2 * MAX_HOURS * 3600 * rate if excerpt.end is None else round(excerpt.end * rate)
    if crop and seconds:
        # One more sample, so that resampling cannot round it below a clip.
        size = math.ceil(crop.seconds * rate) + 1
        stop = min(stop, round((excerpt.start + seconds) * rate))
        first += int(crop.place * (stop - first - size))
        stop = first + size
    return range(first, stop)


def _decoded(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    with suppress(av.InvalidDataError, av.EOFError):
        yield from container.decode(audio=0)


def _up_to(
    frames: Iterator["AudioFrame"], wanted: range, excerpt: Excerpt
) -> Iterator["AudioFrame"]:
    position = 0
    for frame in frames:
        yield frame
        position += frame.samples
        if position >= wanted.stop:
            return
        # Not every header states a length.
        if position - wanted.start > MAX_HOURS * 3600 * frame.sample_rate:
            raise AudioError(f"{excerpt.name}: is longer than {MAX_HOURS} hours")
