"""`scenes:SOURCE`: scenes that are mixed from another source's clips as they are read."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from open_clap.audio.decode import Waveform
from open_clap.audio.packets import warn_once
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from open_clap.events import Event, merge_events
from training.data.augment.events import (
    crop_at_event,
    lacks_events,
    read_timed,
    require_most_in_time,
)
from training.data.captions import as_phrase
from training.data.clip_reader import ClipReader
from training.data.seeding import Use, random_for
from training.data.source import Annotations, Item, Samples, Source, Suspects
from training.data.workers import Deadline

# ---- Mix a scene: events that are cut from clips, at random times and levels over a background.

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


# ---- `scenes:SOURCE`: scenes that are mixed from another source's clips as they are read.


class Scenes(Source):
    """As many scenes as there are clips, each with an event from its own clip, and from others.

    In training a scene is new each time, and has the model's rate and length. Anywhere else it is
    always the same, at 48 kHz and 10 s, so that models can be compared on it.
    """

    has_events = True

    def __init__(self, name: str, clips: Source, timeout: float, seeks: bool = True) -> None:
        """If it `seeks`, a clip with times gives an event even where a random crop has none."""
        if clips.has_log_mels:
            raise InputError(f"scenes are mixed from audio, and {clips.name} holds log-mels")
        clips.require_index("scenes:")
        if seeks and lacks_events(clips):
            raise InputError(f"{clips.name} has no events to mix scenes from")
        self.name, self.clips, self._timeout, self._seeks = name, clips, timeout, seeks
        self.fingerprint = f"scenes:{clips.fingerprint}"
        self.omissions, self.has_files = clips.omissions, clips.has_files

    def __len__(self) -> int:
        return len(self.clips)

    def item(self, index: int) -> Item:
        return self._mix(index, random_for(0, Use.SCENES, index), self._reader, strict=False)

    def draw(self, index: int, random: np.random.RandomState, reader: Any) -> Item:
        return self._mix(index, random, reader, strict=True)

    def stored(self) -> Source:
        return self.clips

    def phrases(self) -> list[str]:
        """Every phrase that a scene's events can have, from some thousands of the clips."""
        found = (
            one.labels or map(as_phrase, one.captions) for one in self.clips.some_annotations()
        )
        return sorted({phrase for some in found for phrase in some})

    def column(self, name: str) -> Any:
        return self.clips.column(name)

    def without(self, unwanted: Callable[[Item], bool], suspects: Suspects) -> Source:
        return Scenes(self.name, self.clips.without(unwanted, suspects), self._timeout, self._seeks)

    def share(self, proportion: float, seed: int) -> Source:
        return Scenes(self.name, self.clips.share(proportion, seed), self._timeout, self._seeks)

    @cached_property
    def _reader(self) -> ClipReader:
        return ClipReader(FrontEndConfig(), Deadline(self._timeout))

    def _mix(
        self, index: int, random: np.random.RandomState, reader: ClipReader, strict: bool
    ) -> Item:
        """Mix a scene. If `strict`, its own clip must be readable; others are just left out."""
        config = reader.front_end
        # The last of them is the background, if it is a steady sound.
        others = random.randint(len(self), size=1 + random.randint(MOST_EVENTS)).tolist()
        found: list[Sound | None] = []
        for place, clip in enumerate([index, *others]):
            try:
                found.append(self._sound(self.clips.item(clip), random, reader))
            except AudioError as error:
                if strict and place == 0:
                    raise
                warn_once(str(error))
                found.append(None)
        *sounds, last = found
        ambience = last if last and last.is_steady else None
        given = config.clip_samples, config.sample_rate, random
        samples, events = mix_scene([*filter(None, sounds)], ambience, *given)
        name, audio = f"scene-{index}", Samples(samples, config.sample_rate)
        return Item(
            name, audio, name, Annotations.timed([], events), self.clips.item(index).columns
        )

    def _sound(self, item: Item, random: np.random.RandomState, reader: ClipReader) -> Sound | None:
        """Read a clip, and find what is heard in it: by its events, or else by its energy."""
        rate, about = reader.front_end.sample_rate, item.annotations
        if about.events is None:
            samples = reader.unfilled.read(item, [random.rand()]).in_floats().audio.numpy()
            labels = about.labels or [
                as_phrase(about.captions[random.randint(len(about.captions))])
            ]
            stretches = loud_stretches(samples, rate)
            return Sound(samples, stretches, labels) if stretches else None
        length, seconds = reader.seconds(item), reader.front_end.clip_seconds
        crop, events = read_timed(reader, item, length, seconds, place := random.rand())
        if self._seeks and about.events:
            require_most_in_time(item, about.events, length)
            if not events:
                item = crop_at_event(item, about.events, length, seconds, place)
                crop, events = read_timed(reader.uncached, item, seconds, seconds, 0)
        if not events:
            return None
        onset, offset, *_ = events[random.randint(len(events))]
        shares = {
            one.label: (min(one.offset, offset) - max(one.onset, onset)) / (offset - onset)
            for one in sorted(
                events, key=lambda one: min(one.offset, offset) - max(one.onset, onset)
            )
        }
        samples = crop.numpy()[int(onset * rate) : int(offset * rate) + 1]
        labels = [label for label, share in shares.items() if share >= 0.5]
        return Sound(samples, [(0, len(samples))], labels) if samples.any() else None
