"""Read audio files as mono float32 at a chosen rate."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from open_clap.audio.excerpt import AudioFile, Excerpt
from open_clap.audio.flac import from_16_bits, join_frames, read_short_flac
from open_clap.audio.frames import CROPS_WORTH_SEEKING, Crop, open_frames
from open_clap.audio.packets import warn_once
from open_clap.errors import AudioError

if TYPE_CHECKING:
    from av import AudioFrame

Waveform = NDArray[np.float32]

# Raise this when a file comes to give other samples, so that no cache keeps the old ones.
DECODER_VERSION = 3
CHUNK_SAMPLES = 1 << 20
# An average that is 40 dB below the first channel is what is left of channels that cancel.
CANCELLED = 0.01
# Floats that were saved at the scale of 32-bit integers still pass.
MAX_SAMPLE = 2.0**32
# A sound is named if this share of its energy is too high for the model.
UNHEARD_SHARE, PAIRS_GLANCED_AT = 0.8, 4096


def read_audio(file: AudioFile | Excerpt, sample_rate: int) -> Waveform:
    """Decode a file, average its channels and resample it.

    A file that is cut off gives its beginning. Silence stands for damage within one.

    Returns:
        (samples,), nominally in [-1, 1].

    Raises:
        AudioError: the file is absent or not audio, or has no samples or absurd ones.
    """
    return np.concatenate(list(stream_audio(file, sample_rate)))


def stream_audio(
    file: AudioFile | Excerpt, sample_rate: int, crop: Crop | None = None, fmax: float = math.inf
) -> Iterator[Waveform]:
    """Yield what `read_audio` returns in chunks, holding only one at a time.

    Args:
        crop: all that is needed of a long file.
        fmax: the highest pitch that the model hears, for `warn_if_unheard`.
    """
    excerpt, samples = Excerpt.of(file), 0
    # Joined MP3 and Ogg files can change their rate and channels part-way.
    for rate, chunks in groupby(stream_channels(excerpt, crop), itemgetter(0)):
        mono = (mix_down(some, excerpt.name) for _, some in chunks)
        checked = (warn_if_unheard(some, rate, fmax, excerpt.name) for some in mono)
        for chunk in _resampled(checked, rate, sample_rate):
            require_in_range(chunk, f"{excerpt.name}:")
            samples += len(chunk)
            yield chunk
    if not samples:
        raise AudioError(f"{excerpt.name}: has no samples")


def warn_if_unheard(waveform: np.ndarray, rate: float, fmax: float, name: str) -> np.ndarray:
    """Name a sound that lies above `fmax`, as a bat's call may, and return it as it is."""
    if 2 * fmax >= rate or len(waveform) < 2:
        return waveform
    # Neighbouring samples differ most at a high pitch, so a glance at some clears most sounds.
    step = len(waveform) // PAIRS_GLANCED_AT | 1
    some, following = waveform[:-1:step].astype(float), waveform[1::step]
    with np.errstate(all="ignore"):
        least = UNHEARD_SHARE * 4 * math.sin(math.pi * fmax / rate) ** 2
        if not np.square(following - some).mean() > 0.7 * least * some.var():
            return waveform
        size = 1 << min(len(waveform).bit_length() - 1, 10)
        frames = waveform[: len(waveform) // size * size].reshape(-1, size)
        power = np.square(abs(np.fft.rfft(frames - waveform.mean()))).sum(0)
    if power[math.ceil(fmax / rate * size) :].sum() > UNHEARD_SHARE * power.sum():
        warn_once(
            f"{name}: its sound lies above the {fmax / 1000:g} kHz that the model hears. Slow it "
            "down, or use a model with a higher --sample-rate and --fmax"
        )
    return waveform


def require_in_range(samples: Any, subject: str) -> None:
    """Refuse an array or a tensor of samples whose spectrogram would not be finite."""
    peak = float(abs(samples).max()) if len(samples) else 0
    if not math.isfinite(peak):
        raise AudioError(f"{subject} has non-finite samples")
    if peak > MAX_SAMPLE:
        raise AudioError(f"{subject} has a sample of {peak:.0e}, where full scale is 1")


def stream_channels(excerpt: Excerpt, crop: Crop | None = None) -> Iterator[tuple[int, Waveform]]:
    """Yield chunks (samples, channels) just as they are stored, each after its rate."""
    if short := read_short_flac(excerpt, CROPS_WORTH_SEEKING * crop.seconds if crop else np.inf):
        yield short[0], from_16_bits(short[1])
        return
    position = 0
    with open_frames(excerpt, crop) as (frames, wanted, is_crop):
        for (rate, _, _), alike in groupby(frames, _encoding):
            for chunk in map(_as_array, _joined(alike)):
                kept = chunk[max(wanted.start - position, 0) : max(wanted.stop - position, 0)]
                position += len(chunk)
                if len(kept):
                    yield rate, _wanted_channels(kept, excerpt)
    if is_crop and position < wanted.stop:
        raise AudioError(f"{excerpt.name}: is shorter than its header says")


def _wanted_channels(chunk: Waveform, excerpt: Excerpt) -> Waveform:
    if (channel := excerpt.channel) is None:
        return chunk
    if not 0 <= channel < chunk.shape[1]:
        raise AudioError(f"{excerpt.name}: has only the channels 0 to {chunk.shape[1] - 1}")
    return np.ascontiguousarray(chunk[:, channel : channel + 1])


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


def _encoding(frame: "AudioFrame") -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _joined(frames: Iterator["AudioFrame"]) -> Iterator["AudioFrame"]:
    """Join consecutive frames of one encoding in C, since each is too tiny to convert alone."""
    import av

    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # or the queue refuses gaps in the timestamps
        queue.write(frame)
        if chunk := queue.read(CHUNK_SAMPLES):
            yield chunk
    if rest := queue.read():
        yield rest


def _as_array(frame: "AudioFrame") -> Waveform:
    import av

    if frame.format.name == "s16":
        # The usual case, which this converts faster than a filter graph is built.
        return from_16_bits(join_frames([frame]))
    if frame.format.name != "fltp" or frame.layout.nb_channels > 1:
        (frame,) = av.AudioResampler(format="flt").resample(frame)
    return frame.to_ndarray().astype(np.float32, copy=False).reshape(frame.samples, -1)


def mix_down(samples: Waveform, name: str) -> Waveform:
    """Average (samples, channels) into (samples,) or, if they cancel out, take the first."""
    first, channels = samples[:, 0], samples.shape[1]
    if channels == 1:
        return first
    mixed = reduce(np.add, samples.T) / np.float32(channels)
    # A glance at a few samples clears almost every file.
    glance = np.abs(mixed[::499]).max(initial=0) <= CANCELLED * np.abs(first[::499]).max(initial=0)
    if glance and np.abs(mixed).max(initial=0) < CANCELLED * np.abs(first).max(initial=0):
        warn_once(f"{name}: its channels cancel each other out, so the first is used alone")
        return np.ascontiguousarray(first)
    return mixed
