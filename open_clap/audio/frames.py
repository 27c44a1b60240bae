"""Open a file with FFmpeg, and decode just the frames that a stretch of it needs."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from open_clap.audio.excerpt import Excerpt
from open_clap.audio.packets import (
    RUN_UP_SECONDS,
    Landing,
    count_seconds,
    decode_frames,
    first_frames,
    format_of,
    is_chained_ogg,
    seek,
    seeking_of,
    track_of,
)
from open_clap.errors import AudioError

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

MAX_HOURS = 24
# A header that claims a few hertz would make resampling fill the memory.
MIN_RATE = 1000
# A recording that is less than this many crops long is decoded whole.
CROPS_WORTH_SEEKING = 1.5
# Up to here, a stretch whose decoder a seek would disturb is decoded from the file's start.
EXACT_SECONDS = 60
# These may state no length, and FFmpeg then guesses one from the first frames' bit rate.
GUESSED_FORMATS = ("mp3", "aac", "ac3", "eac3", "amr")
# What a stated length may be off by, as an encoder pads its last frame.
PADDING_SECONDS = 0.1
# A crop of these is the very samples of a whole decode.
EXACT_FORMATS = ("aiff", "au", "flac", "mp3", "w64", "wav")
# Probing just one packet opens a WAV ten times faster. A playlist must not reach the network.
OPTIONS = {"max_probe_packets": "1", "protocol_whitelist": "file,subfile"}
HEAD_BYTES = 1 << 20
ID3, ID3_HAS_FOOTER = re.compile(rb"ID3..(?P<flags>.)(?P<size>.{4})", re.DOTALL), 0x10
# The format chunk of WAV or Wave64: the stored bits are the second group, and the valid bits last.
EXTENSIBLE = re.compile(rb"(fmt (?:.{4}|.{20})\xfe\xff.{12})(..)(..)..", re.DOTALL)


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


class OpenFrames(NamedTuple):
    frames: Iterator["AudioFrame"]
    wanted: range
    """Which of their samples belong to the excerpt."""
    is_crop: bool = False


def read_header(excerpt: Excerpt) -> Header:
    with _opened(excerpt) as container:
        codec = track_of(container).codec_context
        exact = format_of(container) in EXACT_FORMATS and seeking_of(container) == "exact"
        seconds = _within(excerpt, _checked_seconds(container, excerpt))
        channels = codec.channels if excerpt.channel is None else 1
        return Header(codec.sample_rate, channels, seconds, exact)


@contextmanager
def open_frames(excerpt: Excerpt, crop: Crop | None) -> Iterator[OpenFrames]:
    """Yield the frames of an excerpt or, if it is long, of a crop of it."""
    with _opened(excerpt) as container:
        frames = decode_frames(container, excerpt)
        if not (head := first_frames(container, frames)):
            yield OpenFrames(frames, range(0))
            return
        rate, seconds = head[0].sample_rate, _within(excerpt, _stated_seconds(container))
        longest = CROPS_WORTH_SEEKING * crop.seconds if crop else MAX_HOURS * 3600
        has_moved = False
        if (seconds or 0) > longest:
            seconds = _within(excerpt, _checked_seconds(container, excerpt))
            has_moved = format_of(container) in GUESSED_FORMATS
        crop = crop if (seconds or 0) > longest else None
        wanted = wanted_samples(excerpt, rate, seconds, crop)
        found: Landing | None = None if has_moved else Landing(chain(head, frames), 0, True)
        if _may_seek(container, excerpt, wanted.start / rate):
            found = seek(container, head, wanted.start, excerpt)
        # A crop of a whole file may lie anywhere, but a stretch has its place.
        if found and (found.is_certain or excerpt.is_whole):
            rest = range(wanted.start - found.position, wanted.stop - found.position)
            yield OpenFrames(_up_to(found.frames, rest, excerpt), rest, crop is not None)
            return
    with _opened(excerpt) as container:
        frames = decode_frames(container, excerpt)
        yield OpenFrames(_up_to(frames, wanted, excerpt), wanted, crop is not None)


@contextmanager
def _opened(excerpt: Excerpt) -> Iterator["InputContainer"]:
    import av

    try:
        with _open_rightly(excerpt) as container:
            if not container.streams.audio or not track_of(container).codec_context:
                raise AudioError(f"{excerpt.name}: has no audio stream")
            # These have no header, and some versions of FFmpeg take other files for them.
            if format_of(container) in ("amrnb", "amrwb"):
                raise AudioError(f"{excerpt.name}: is in no format that is read")
            # A second thread only gets in the way of the other loader workers.
            track_of(container).codec_context.thread_count = 1
            yield container
    except (av.FFmpegError, OSError) as error:
        raise AudioError(f"{excerpt.name}: {error.strerror}") from error


def _open_rightly(excerpt: Excerpt) -> "InputContainer":
    """Open a file as it is or, if FFmpeg would refuse or misread its header, with that mended."""
    import av

    # Before version 19, which lacks this option, PyAV refuses a file whose tags are not UTF-8.
    tags: dict = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    # Bytes may be a stranger's, and a playlist in them must not read this machine's files.
    options = OPTIONS | ({"protocol_whitelist": "none"} if isinstance(excerpt.file, bytes) else {})
    open_file: Any = partial(av.open, mode="r", options=options, **tags)
    try:
        container = open_file(_address(excerpt))
    except av.InvalidDataError:
        return open_file(_MendedFile(excerpt))
    if not _has_padded_samples(container):
        return container
    container.close()
    return open_file(_MendedFile(excerpt))


def _address(excerpt: Excerpt) -> io.BytesIO | str:
    if isinstance(excerpt.file, bytes):
        return io.BytesIO(excerpt.file)
    # Or FFmpeg would take a name such as `take:1.wav` for a URL.
    address = f"file:{Path(excerpt.file).absolute()}"
    if not excerpt.place:
        return address
    offset, size = excerpt.place
    if not size:
        raise AudioError(f"{excerpt.name}: is empty")
    return f"subfile,,start,{offset},end,{offset + size},,:{address}"


def _has_padded_samples(container: "InputContainer") -> bool:
    """Whether a WAV file's bit rate is not that of the samples which FFmpeg takes it to have."""
    if format_of(container) not in ("wav", "w64") or not container.streams.audio:
        return False
    codec = track_of(container).codec_context
    bits = codec and re.match(r"pcm_[suf](\d+)", codec.name)
    return bool(bits and codec.bit_rate != codec.sample_rate * codec.channels * int(bits[1]))


class _MendedFile:
    """A file less the ID3 tags before it, whose header gives each sample's width as it is stored.

    FFmpeg takes a WAV file's valid bits for that width, and so makes noise of 16 bits in 24.
    """

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt, self._start, self._position = excerpt, 0, 0
        while tag := ID3.match(excerpt.some_bytes(self._start, 10)):
            size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag["size"])))
            self._start += 10 + size + 10 * bool(tag["flags"][0] & ID3_HAS_FOOTER)
        head = excerpt.some_bytes(self._start, HEAD_BYTES)
        self._head = EXTENSIBLE.sub(rb"\1\2\3\2", head, count=1)

    def read(self, size: int) -> bytes:
        at = self._position
        found = self._head[at : at + size] or self._excerpt.some_bytes(self._start + at, size)
        self._position += len(found)
        return found

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._excerpt.size() - self._start)[whence]
        return self._position


def _stated_seconds(container: "InputContainer") -> float | None:
    import av

    return container.duration / av.time_base if container.duration else None


def _checked_seconds(container: "InputContainer", excerpt: Excerpt) -> float | None:
    """Return the file's length, and never a guess. This may move the container to its end."""
    stated, kind = _stated_seconds(container), format_of(container)
    if kind not in GUESSED_FORMATS:
        return None if kind == "ogg" and is_chained_ogg(excerpt) else stated
    counted = count_seconds(container)
    return stated if stated and counted and abs(stated - counted) < PADDING_SECONDS else counted


def _within(excerpt: Excerpt, file_seconds: float | None) -> float | None:
    ends = [end for end in (file_seconds, excerpt.end) if end]
    return min(ends) - excerpt.start if ends else None


def _may_seek(container: "InputContainer", excerpt: Excerpt, start: float) -> bool:
    if start <= 2 * RUN_UP_SECONDS or (format_of(container) == "ogg" and is_chained_ogg(excerpt)):
        return False
    seeking = seeking_of(container)
    is_close_enough = excerpt.is_whole or (seeking == "aligned" and start > EXACT_SECONDS)
    return seeking == "exact" or is_close_enough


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
