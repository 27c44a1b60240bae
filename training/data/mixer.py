"""Mix a scene: events that are cut from clips, at random times and levels over a background."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from open_clap.audio.decode import Waveform
from open_clap.events import Event, merge_events

MOST_EVENTS = 5
BLOCK_SECONDS, FADE_SECONDS = 0.02, 0.01
# A sound lasts while it is within this of its peak, and through pauses that are shorter than this.
RANGE_DB, PAUSE_SECONDS = 25, 0.3
# As shares of the scene. A longer sound is cut to a length between the two.
SHORTEST_CUT, LONGEST_CUT = 0.05, 0.5
ABOVE_BACKGROUND_DB, PEAK_DB = (0, 25), (-20, -1)
NOISE_UNDER_AMBIENCE_DB = (-40, -10)
# Exponents of the frequency in the noises' power: from white to brown.
NOISE_SLOPES = (0, -0.5, -1, -1.5, -2)


class Sound(NamedTuple):
    """A clip to cut an event from."""

    samples: Waveform
    stretches: Sequence[tuple[int, int]]
    """The first sample and the end of each stretch in which it is heard."""
    labels: Sequence[str]

    @property
    def is_steady(self) -> bool:
        """Whether it is heard throughout, and so can serve as a background."""
        return any(end - start > 0.95 * len(self.samples) for start, end in self.stretches)


def loud_stretches(samples: Waveform, rate: int) -> list[tuple[int, int]]:
    """Find where a clip is heard, by its energy. A silent one has no such stretch."""
    block = min(round(BLOCK_SECONDS * rate), len(samples))
    blocks = samples[: len(samples) // block * block].reshape(-1, block)
    # The variance, so that a constant offset is no sound.
    power = np.einsum("ij,ij->i", blocks, blocks) / block - blocks.mean(1) ** 2
    (loud,) = np.nonzero(power > max(power.max() * 10 ** (-RANGE_DB / 10), 1e-12))
    runs = np.split(loud, np.nonzero(np.diff(loud) > PAUSE_SECONDS / BLOCK_SECONDS)[0] + 1)
    return [(int(run[0]) * block, int(run[-1] + 1) * block) for run in runs if len(run)]


def mix_scene(
    sounds: Sequence[Sound],
    ambience: Sound | None,
    length: int,
    rate: int,
    random: np.random.RandomState,
) -> tuple[Waveform, list[Event]]:
    """Lay an event from each sound over noise, or over an ambience, which is an event throughout.

    Returns:
        The scene (length,), and its events.
    """
    noise = _noise(NOISE_SLOPES[random.randint(len(NOISE_SLOPES))], length)
    scene, events = np.roll(noise, random.randint(length)), []
    if ambience:
        scene *= _gain(random, NOISE_UNDER_AMBIENCE_DB)
        loop = _faded(ambience.samples, rate)
        scene += np.resize(np.roll(loop, random.randint(len(loop))), length)
        events += [Event(0.0, length / rate, label) for label in ambience.labels]
    for sound in sounds:
        # The longer a stretch, the likelier it is the sound and not a stray click.
        sizes = np.array([end - start for start, end in sound.stretches])
        start, end = sound.stretches[random.choice(len(sizes), p=sizes / sizes.sum())]
        size = min(end - start, max(1, int(length * random.uniform(SHORTEST_CUT, LONGEST_CUT))))
        start += random.randint(end - start - size + 1)
        at = random.randint(length - size + 1)
        cut = _faded(sound.samples[start : start + size], rate)
        scene[at : at + size] += cut * _gain(random, ABOVE_BACKGROUND_DB)
        events += [Event(at / rate, (at + size) / rate, label) for label in sound.labels]
    scene *= _gain(random, PEAK_DB) / max(scene.max(), -scene.min())
    return scene, merge_events(events)


def _faded(samples: Waveform, rate: int) -> Waveform:
    """Copy samples at a power of 1, with ends that do not click."""
    faded = samples - samples.mean()
    ramp = np.linspace(0, 1, min(round(FADE_SECONDS * rate), len(faded) // 2), dtype=np.float32)
    faded[: len(ramp)] *= ramp
    faded[len(faded) - len(ramp) :] *= ramp[::-1]
    faded /= max(np.sqrt(np.einsum("i,i", faded, faded) / len(faded)), 1e-9)
    return faded


def _gain(random: np.random.RandomState, decibels: tuple[float, float]) -> np.float32:
    return np.float32(10 ** (random.uniform(*decibels) / 20))


@cache
def _noise(slope: float, length: int) -> Waveform:
    """Make noise of power 1 that loops without a seam. Scenes share it, as it is slow to draw."""
    random, bins = np.random.RandomState(0), length // 2 + 1
    # Flat at the bottom, or nearly all of brown noise would be too low to hear.
    amplitudes = np.maximum(np.arange(bins), bins / 500) ** (slope / 2)
    noise = np.fft.irfft(amplitudes * np.exp(2j * np.pi * random.rand(bins)), length)
    return (noise / noise.std()).astype(np.float32)
