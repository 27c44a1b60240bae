"""Synthesised sounds with captions that describe them: data for the demo, with no download."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from training.data.source import Annotations, Item, Samples, Source

RATE = 16000
SECONDS = 1.6
COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4}
PITCHES_HZ = {"low": 170, "middle": 480, "high": 1350}
CONTOURS = ("steady", "rising", "falling", "warbling")
VOICES = ("beep", "buzz", "horn", "chime", "hiss")
KINDS = list(product(COUNTS, PITCHES_HZ, CONTOURS, VOICES))
TEMPLATES = (
    "{count} {pitch} {contour} {voices}",
    "{count} {contour} {voices} at a {pitch} pitch",
    "a {pitch} {voice}, {contour}, heard {times}",
    "there {are} {count} {voices}, {pitch} and {contour}",
)
TAKES = {"train": 40, "test": 1}


class Synthetic(Source):
    """Takes of 240 kinds of sound. Each has its own tuning, timing, level and background noise."""

    has_files = False

    def __init__(self, name: str, split: str) -> None:
        self.name, self.split = name, split
        self.fingerprint = f"synthetic:{split}"

    def __len__(self) -> int:
        return len(KINDS) * TAKES[self.split]

    def annotations(self, index: int) -> Annotations:
        count, pitch, contour, voice = KINDS[index % len(KINDS)]
        single = count == "one"
        words = {
            "count": count,
            "pitch": pitch,
            "contour": contour,
            "voice": voice,
            "voices": voice if single else voice + ("es" if voice[-1] in "sz" else "s"),
            "times": {"one": "once", "two": "twice"}.get(count, f"{count} times"),
            "are": "is" if single else "are",
        }
        return Annotations([template.format(**words) for template in TEMPLATES])

    def item(self, index: int) -> Item:
        count, pitch, contour, voice = KINDS[index % len(KINDS)]
        random = np.random.RandomState([list(TAKES).index(self.split), index])
        clip = random.normal(0, random.uniform(0.001, 0.005), int(SECONDS * RATE))
        slot = len(clip) // COUNTS[count]
        length = int(slot * random.uniform(0.5, 0.75))
        hertz = PITCHES_HZ[pitch] * 2 ** (random.uniform(-0.15, 0.15) + _octaves(contour, length))
        note = _note(voice, hertz, random) * random.uniform(0.15, 0.6)
        for slot_start in range(0, COUNTS[count] * slot, slot):
            start = slot_start + random.randint(slot // 5)
            clip[start : start + length] += note
        name, audio = f"{self.split}-{index}", Samples(clip.astype(np.float32), RATE)
        return Item(name, audio, name, self.annotations(index))


def _octaves(contour: str, length: int) -> NDArray[np.float64]:
    """How far the pitch is from its centre at each sample of a note."""
    if contour == "warbling":
        return 0.2 * np.sin(2 * np.pi * 9 * np.arange(length) / RATE)
    return {"steady": 0, "rising": 1, "falling": -1}[contour] * np.linspace(-0.4, 0.4, length)


def _note(
    voice: str, hertz: NDArray[np.float64], random: np.random.RandomState
) -> NDArray[np.float64]:
    """One note that follows the pitches `hertz`, with a peak of 1."""
    phase = 2 * np.pi * np.cumsum(hertz) / RATE
    if voice == "beep":
        wave = np.sin(phase)
    elif voice == "buzz":
        wave = phase % (2 * np.pi) - np.pi
    elif voice == "horn":
        wave = np.sin(phase) + 0.6 * np.sin(3 * phase)
    elif voice == "chime":
        wave = (np.sin(phase) + 0.5 * np.sin(2.4 * phase)) * np.exp(-np.linspace(0, 4, len(phase)))
    else:
        wave = np.sin(phase) + random.normal(0, 0.7, len(phase))
    fade = np.minimum(1, np.arange(len(wave)) / (0.005 * RATE))
    return wave / np.abs(wave).max() * fade * fade[::-1]
