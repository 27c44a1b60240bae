"""Decode a clip once, into a form that gives every later crop the samples that its file would."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from open_clap.audio.decode import mix_down, require_in_range, resample, stream_channels
from open_clap.audio.excerpt import Excerpt
from open_clap.audio.flac import FULL_SCALE, from_16_bits, read_short_flac
from open_clap.audio.frames import CROPS_WORTH_SEEKING, Crop, read_header, wanted_samples
from open_clap.audio.recording import HELD_SECONDS, Recording
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError


class Decoded(NamedTuple):
    samples: np.ndarray
    """(samples,), mono: int16 where that loses nothing, else float32."""
    rate: int
    seconds: float | None = None
    """What the header says of a recording so long that it is cropped before it is resampled.
    The others are at the model's rate already."""

    def recording(self, excerpt: Excerpt, config: FrontEndConfig, place: float) -> Recording | None:
        """What `Recording.open` gives for a crop at `place`; None if that lies past the end."""
        if not self.seconds:
            return Recording.in_memory(self.samples)
        crop, first = Crop(config.clip_seconds, place), round(excerpt.start * self.rate)
        wanted = wanted_samples(excerpt, self.rate, self.seconds, crop)
        samples = self.samples[wanted.start - first : wanted.stop - first]
        if len(samples) < len(wanted):
            return None
        if self.rate != config.sample_rate:
            floats = from_16_bits(samples) if samples.dtype == np.int16 else samples
            samples = resample(floats, self.rate, config.sample_rate)
        return Recording.in_memory(samples)


def longest_uncropped(config: FrontEndConfig) -> float:
    """The seconds up to which the decoder reads all of a recording, whatever the crop."""
    fusion = config.data_truncating == "fusion"
    return np.inf if fusion else CROPS_WORTH_SEEKING * config.clip_seconds


def decode_short_flac(excerpt: Excerpt, config: FrontEndConfig) -> Decoded | None:
    """Decode what most shards hold. Mono at the model's rate, it never leaves 16 bits."""
    if not (short := read_short_flac(excerpt, longest_uncropped(config))):
        return None
    rate, samples = short
    if (rate, samples.shape[1]) == (config.sample_rate, 1):
        return Decoded(samples[:, 0], rate)
    waveform = resample(mix_down(from_16_bits(samples), excerpt.name), rate, config.sample_rate)
    return Decoded(waveform, config.sample_rate) if len(waveform) else None


def decode_whole(excerpt: Excerpt, config: FrontEndConfig) -> Decoded | None:
    """Decode any clip of up to a minute. None leaves it to be read a crop at a time.

    That is also the answer for a file with a fault, which some crops may not meet.
    """
    with suppress(AudioError):
        header = read_header(excerpt)
        if (seconds := header.seconds or 0) > HELD_SECONDS:
            return None
        if seconds > longest_uncropped(config):
            return _at_own_rate(excerpt, seconds) if header.seeks_exactly else None
        recording = Recording.open(excerpt, config.sample_rate)
        if recording.length <= HELD_SECONDS * config.sample_rate:
            waveform = np.concatenate([chunk.numpy() for chunk in recording.chunks()])
            return Decoded(_narrowed(waveform), config.sample_rate)
    return None


def _at_own_rate(excerpt: Excerpt, seconds: float) -> Decoded | None:
    rates, chunks = set(), []
    for rate, chunk in stream_channels(excerpt):
        rates.add(rate)
        chunks.append(mix_down(chunk, excerpt.name))
        # A header can say too little.
        if sum(map(len, chunks)) > 2 * HELD_SECONDS * rate:
            return None
    if len(rates) != 1:
        return None
    require_in_range(waveform := np.concatenate(chunks), excerpt.name)
    return Decoded(_narrowed(waveform), rates.pop(), seconds)


def _narrowed(waveform: np.ndarray) -> np.ndarray:
    """Convert samples to 16 bits if those hold them exactly."""
    integers = (waveform.clip(-1, 1 - 1 / FULL_SCALE) * FULL_SCALE).astype(np.int16)
    return integers if np.array_equal(from_16_bits(integers), waveform) else waveform
