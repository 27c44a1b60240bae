"""`scenes:SOURCE`: scenes that are mixed from another source's clips as they are read."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from open_clap.audio.packets import warn_once
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from training.data.clip_reader import ClipReader
from training.data.deadline import Deadline
from training.data.mixer import MOST_EVENTS, Sound, loud_stretches, mix_scene
from training.data.order_captions import as_phrase
from training.data.seeding import Use, random_for
from training.data.source import Annotations, Item, Samples, Source, Suspects
from training.data.timing import read_timed


class Scenes(Source):
    """As many scenes as there are clips, each with an event from its own clip, and from others.

    In training a scene is new each time, and has the model's rate and length. Anywhere else it is
    always the same, at 48 kHz and 10 s, so that models can be compared on it.
    """

    has_events = True

    def __init__(self, name: str, clips: Source, timeout: float) -> None:
        if clips.has_log_mels:
            raise InputError(f"scenes are mixed from audio, and {clips.name} holds log-mels")
        clips.require_index("scenes:")
        self.name, self.clips, self._timeout = name, clips, timeout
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
        return Scenes(self.name, self.clips.without(unwanted, suspects), self._timeout)

    def share(self, proportion: float, seed: int) -> Source:
        return Scenes(self.name, self.clips.share(proportion, seed), self._timeout)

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
        crop, events = read_timed(reader, item, random.rand())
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
