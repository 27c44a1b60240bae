"""Decode an open file's packets past any damage, and seek among them to the very sample."""

import logging
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice, takewhile
from statistics import median_low
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import AudioError

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream
    from av.container import InputContainer

log = logging.getLogger(__name__)

# Lossy decoders need some audio before the first sample that counts.
RUN_UP_SECONDS = 1
# By container, the codecs whose timestamps still count samples after a seek.
TIMED = {
    **dict.fromkeys(("wav", "w64", "aiff", "au"), "pcm_"),
    **dict.fromkeys(("flac", "mp3", "aac", "wv", "mov", "matroska", "caf"), ""),
    "ogg": "vorbis|opus|libopus",
}
# After the run-up, these decode as they would have. AAC and Opus only come close.
FORGETFUL = "pcm_|flac|mp3|alac|wavpack|vorbis"
# Here a jump in the timestamps is audio that the demuxer dropped as damaged.
MARKS_GAPS = ("flac", "ogg")
MIN_GAP_SAMPLES, MAX_GAP_SECONDS = 2049, 60
# FFmpeg misplaces a long Vorbis block that a short one follows, but most are right.
VORBIS_FRAMES_COMPARED = 24
ROUNDING_SECONDS = 0.002
OGG_PAGE_BYTES = 65307
# By container and tag, what libsndfile writes and FFmpeg takes for another codec.
MISTAKEN_DECODERS = ("amrnb", "g726", "g726le")
MISTAKEN = {
    ("wav", "\x38"): "NMS ADPCM",
    ("wav", "\x40"): "G.721 ADPCM",
    ("au", "\x1a"): "G.723 ADPCM at 40 kbit/s",
}

Seeking = Literal["exact", "aligned", "rough"]


class Landing(NamedTuple):
    frames: Iterator["AudioFrame"]
    position: int
    """The sample of the file that they begin with."""
    is_certain: bool


def format_of(container: "InputContainer") -> str:
    return container.format.name.partition(",")[0]


def track_of(container: "InputContainer") -> "AudioStream":
    """Choose the audio track that a player would: the default one, or else the first."""
    first, *others = tracks = container.streams.audio
    if not others:
        return first
    return next((one for one in tracks if one.disposition & one.disposition.default), first)


def seeking_of(container: "InputContainer") -> Seeking:
    """Say what a seek gives: the samples of a whole decode, their place, or not even that."""
    codec = track_of(container).codec_context.name
    if not re.match(TIMED.get(format_of(container), "(?!)"), codec):
        return "rough"
    return "exact" if re.match(FORGETFUL, codec) else "aligned"


def decode_frames(container: "InputContainer", excerpt: Excerpt) -> Iterator["AudioFrame"]:
    """Yield the frames from here on. Silence stands for what is damaged, to keep the timing."""
    import av

    stream, by_time = track_of(container), format_of(container) in MARKS_GAPS
    decoder, name = _decoder(container, excerpt), excerpt.name
    tick, lost, due = float(stream.time_base or 0), 0.0, None
    # How far the timestamps have moved from the count of samples, in jumps too small to be gaps.
    drift = 0.0
    try:
        for packet in container.demux(stream):
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                # With no frame before it, there is no timing to keep.
                lost += 0 if due is None else max((packet.duration or 0) * tick, 1e-9)
                continue
            for frame in frames:
                rate, pts = frame.sample_rate, frame.pts
                time = (due or 0.0) if pts is None else pts * tick
                jump = 0.0 if due is None else time - due
                if by_time and (lost or jump * rate > MIN_GAP_SAMPLES):
                    lost = drift + jump if 0 < drift + jump < MAX_GAP_SECONDS else 1e-9
                drift = 0.0 if lost or abs(jump) * rate > MIN_GAP_SAMPLES else drift + jump
                if lost:
                    warn_once(f"{name}: is damaged, and silence stands for what is lost")
                    yield from _silence(frame, round(min(lost, MAX_GAP_SECONDS) * rate))
                lost, due = 0.0, time + frame.samples / rate
                yield frame
    except (av.InvalidDataError, av.EOFError):
        warn_once(f"{name}: is cut off or damaged, and only what comes before that is used")


def _decoder(container: "InputContainer", excerpt: Excerpt) -> Any:
    """Return the stream's decoder, unless FFmpeg has chosen one that would give noise."""
    import av

    chosen, kind = track_of(container).codec_context, format_of(container)
    if chosen.name in MISTAKEN_DECODERS and (codec := MISTAKEN.get((kind, chosen.codec_tag[0]))):
        raise AudioError(f"{excerpt.name}: is in {codec}, which is not read: convert it to PCM")
    # FFmpeg reads the header of a big-endian WAV file, and then takes its samples for the usual.
    if (
        kind != "wav"
        or not re.fullmatch(r"pcm_\w+le", chosen.name)
        or excerpt.some_bytes(0, 4) != b"RIFX"
    ):
        return chosen
    swapped: Any = av.CodecContext.create(chosen.name[:-2] + "be", "r")
    swapped.sample_rate, swapped.layout = chosen.sample_rate, chosen.layout
    return swapped


@lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    log.warning("%s", message)


def _silence(like: "AudioFrame", samples: int) -> Iterator["AudioFrame"]:
    import av

    if samples:
        frame = av.AudioFrame(like.format.name, like.layout.name, samples)
        frame.sample_rate, zero = like.sample_rate, b"\x80" if like.format.bits == 8 else b"\0"
        for plane in frame.planes:
            plane.update(zero * plane.buffer_size)
        yield frame


def first_frames(container: "InputContainer", frames: Iterator["AudioFrame"]) -> list["AudioFrame"]:
    """Take as many frames as it takes to tell when they begin."""
    is_vorbis = track_of(container).codec_context.name == "vorbis"
    return list(islice(frames, VORBIS_FRAMES_COMPARED if is_vorbis else 2))


def seek(
    container: "InputContainer", first: list["AudioFrame"], sample: int, excerpt: Excerpt
) -> Landing | None:
    """Go to a run-up before a sample, or return None if that fails. `first` begin the file."""
    import av

    stream = track_of(container)
    is_vorbis = stream.codec_context.name == "vorbis"
    if (origin := _start_time(first)) is None or not stream.time_base:
        return None
    rate = first[0].sample_rate
    is_rounded = stream.time_base * rate > 1
    try:
        target = origin + sample / rate - RUN_UP_SECONDS
        container.seek(int(target / stream.time_base), stream=stream)
    except av.FFmpegError:
        return None
    frames = decode_frames(container, excerpt)
    landed = first_frames(container, frames)
    if (time := _start_time(landed)) is None or landed[0].sample_rate != rate:
        return None
    position, is_certain = round((time - origin) * rate), not is_rounded
    if is_rounded and not is_vorbis and len({frame.samples for frame in landed}) == 1:
        # Matroska counts milliseconds, but frames of one size can only begin at its multiples.
        size, lead = landed[0].samples, first[0].samples
        nearest = lead + round((position - lead) / size) * size
        if abs(nearest - position) <= ROUNDING_SECONDS * rate < size / 4:
            position, is_certain = nearest, True
    return Landing(chain(landed, frames), position, is_certain) if position <= sample else None


def _start_time(frames: list["AudioFrame"]) -> float | None:
    """Find when these frames begin, by what most of their timestamps say."""
    times, samples = [], 0
    for frame in frames:
        if frame.time is not None:
            times.append(frame.time - samples / frame.sample_rate)
        samples += frame.samples
    return median_low(times) if times else None


def count_seconds(container: "InputContainer") -> float | None:
    """Find a file's length by going to its last packet, which decodes nothing."""
    import av

    stream = track_of(container)
    try:
        container.seek(1 << 60, stream=stream)
        ends = [p.pts + (p.duration or 0) for p in container.demux(stream) if p.pts is not None]
    except av.FFmpegError:
        return None
    return float((max(ends) - (stream.start_time or 0)) * (stream.time_base or 0)) if ends else None


def is_chained_ogg(excerpt: Excerpt) -> bool:
    """Whether an Ogg file is several, end to end, so that its timestamps start over."""
    head, tail = (excerpt.some_bytes(start, OGG_PAGE_BYTES) for start in (0, -OGG_PAGE_BYTES))
    # A page's header has its flags, of which 2 begins a stream, a position and the stream's number.
    page = re.compile(rb"OggS\0([\0-\7]).{8}(.{4})", re.DOTALL)
    opening = takewhile(lambda found: found[0] == b"\2", page.findall(head))
    return not {number for _, number in page.findall(tail)} <= {number for _, number in opening}
