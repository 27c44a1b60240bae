"""Views: the changed copies of a clip that a student and its teachers both hear."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.fit import Clip
from open_clap.errors import AudioError
from training.data.augment.effects import Effects, with_gain_and_noise
from training.data.clip_reader import ClipReader, mix_waveforms
from training.data.source import Item, Samples, Source, Subset

# The shares of the views that are cut shorter, and that are mixed under --mixup.
CUT_CHANCE, MIX_CHANCE = 0.5, 0.5
SHORTEST_CUT = 0.3


@dataclass(frozen=True)
class ViewMaker:
    """Makes one waveform from a clip, which each model then takes through its own front end."""

    reader: ClipReader
    """Reads a crop that fits every model, at the highest of their sample rates."""
    effects: Effects
    has_captions: bool
    """If so, a view must keep to its caption, and is neither cut shorter nor mixed."""

    def view(
        self, item: Item, source: Source, index: int, random: np.random.RandomState
    ) -> Samples:
        """Make a view of `item`, which is a clip of `source`. Only `random` decides how."""
        config, framing = self.effects.config, self.reader.front_end
        waveform = self._crop(item, random)
        if config.mixup and not self.has_captions and random.rand() < MIX_CHANCE:
            # An unusable clip is named when its own turn comes.
            with suppress(AudioError):
                partner = source.item(source.stand_in(index, 1, random) or 0)
                short, long = sorted((waveform, self._crop(partner, random)), key=len)
                short = F.pad(short, (random.randint(len(long) - len(short) + 1), 0))
                waveform = mix_waveforms(short, long, random.uniform(0.2, 0.8))
        if config.torchaudio_settings:
            waveform = self.effects.apply(waveform, framing.sample_rate, random)
        waveform = waveform[: framing.clip_samples]
        waveform = with_gain_and_noise(Clip(waveform, len(waveform)), config, random).audio
        return Samples(waveform.numpy(), framing.sample_rate)

    def _crop(self, item: Item, random: np.random.RandomState) -> Tensor:
        waveform = self.reader.read(item, [random.rand()]).in_floats().audio
        shortest = int(SHORTEST_CUT * self.reader.front_end.clip_samples)
        if self.has_captions or len(waveform) <= shortest or random.rand() >= CUT_CHANCE:
            return waveform
        # Around the loudest sample, since a clip may be mostly silence.
        size, peak = random.randint(shortest, len(waveform)), int(torch.argmax(waveform.abs()))
        start = random.randint(max(peak - size + 1, 0), min(peak, len(waveform) - size) + 1)
        return waveform[start : start + size]


class Repeated(Subset):
    """A source in which each clip comes one or more times in a row.

    A repeat's view depends on its clip and its number alone. So the stored views stay valid when
    another source is added, or when there are to be more of them.
    """

    def __init__(self, whole: Source, counts: NDArray[np.int64]) -> None:
        super().__init__(whole, np.repeat(np.arange(len(whole)), counts))
        self._firsts = counts.cumsum() - counts

    def repeat_of(self, index: int) -> tuple[int, int]:
        clip = int(self.rows[index])
        return clip, index - int(self._firsts[clip])

    def draw(self, index: int, random: np.random.RandomState, reader: Any) -> Item:
        return self.whole.draw(int(self.rows[index]), random, reader)

    def stand_in(self, index: int, attempt: int, random: np.random.RandomState) -> int | None:
        clip = self.whole.stand_in(int(self.rows[index]), attempt, random)
        return None if clip is None else int(self._firsts[clip])

    def stored(self) -> Source:
        return self.whole.stored()

    def phrases(self) -> list[str]:
        return self.whole.phrases()


def repeated(sources: Sequence[Source], lengths: Sequence[NDArray], total: int) -> list[Source]:
    """Repeat the sources' clips by their `lengths`, in crops, until there are `total`.

    Beyond one crop the square root counts, so that a long recording does not crowd out the others.
    """
    weights = np.concatenate(lengths).astype(float)
    weights = np.minimum(weights, np.sqrt(weights))
    ends = np.round(weights.cumsum() / weights.sum() * (total - len(weights))).astype(np.int64)
    counts = np.split(1 + np.diff(ends, prepend=0), np.cumsum([*map(len, sources)])[:-1])
    return [*map(Repeated, sources, counts)]
