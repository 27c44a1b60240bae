"""Turn slots of the stream into training batches. This runs in the loader's workers."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_clap.audio.fit import Clip
from open_clap.audio.specaugment import SpecAugmentConfig, Stripe, draw_stripes
from open_clap.audio.views import CROPS
from open_clap.errors import AudioError
from open_clap.tokenizer import Tokenizer
from training.data.batch import Batch
from training.data.clip_reader import ClipReader
from training.data.order import Slot
from training.data.source import Item, Source
from training.seeding import Use, random_for

MAX_ATTEMPTS = 100
# The first replacements come from the same source, which so keeps its share.
ATTEMPTS_IN_SOURCE = 3


class Sample(NamedTuple):
    source: int
    clip: int
    item: Item
    audio: Clip
    places: list[float]
    caption: str
    stripes: list[Stripe]


Targets = Callable[[Sequence[Sequence[str]]], Tensor]
"""From each clip's labels to (clips, classes)."""


@dataclass(frozen=True, kw_only=True)
class TrainingSet:
    """The sources end to end. A slot alone decides its caption, crop, stripes and replacement."""

    sources: Sequence[Source]
    prompts: Sequence[str]
    tokenizer: Tokenizer
    targets: Targets | None = None
    """For a probe, whose batches have these in place of captions."""
    reader: ClipReader
    fixed_length: bool
    """Whether the tower sees a short clip's padding, so that stripes fall there too."""
    spec_augment: SpecAugmentConfig
    seed: int
    int16_audio: bool = False

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(len(source) for source in self.sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    def make_batch(self, slots: Sequence[Slot]) -> Batch:
        problems: list[str] = []
        samples = [self._usable_sample(slot, problems) for slot in slots]
        # A partner's problems are reported in its own slot.
        partners = [self._usable_sample(slot.partner, []) for slot in slots if slot.partner]
        weights = [slot.weight for slot in slots]
        audio = [*map(self._mix, samples, partners, weights)] or [one.audio for one in samples]
        stripes = torch.tensor([sample.stripes for sample in samples], dtype=torch.long)
        batch = Batch(
            **self.reader.stack(audio),
            **self._answers(samples, partners, weights),
            sources=torch.tensor([sample.source for sample in samples]),
            clips=tuple(sample.clip for sample in samples),
            stripes=stripes if stripes.numel() else None,
            problems=tuple(problems),
        )
        return batch.in_16_bits() if self.int16_audio else batch

    def _mix(self, one: Sample, other: Sample, weight: float) -> Clip:
        return self.reader.mix((one.item, one.audio), (other.item, other.audio), weight, one.places)

    def _answers(
        self, samples: list[Sample], partners: list[Sample], weights: list[float]
    ) -> dict[str, Any]:
        """The fields of a `Batch` that say what its clips are."""
        if not self.targets:
            ids, mask = self.tokenizer([sample.caption for sample in samples])
            return {"ids": ids, "mask": mask, "caption_lengths": tuple(mask.sum(1).tolist())}
        own = self.targets([sample.item.annotations.labels for sample in samples])
        if not partners:
            return {"targets": own}
        others = self.targets([partner.item.annotations.labels for partner in partners])
        return {"targets": others.lerp(own, torch.tensor(weights)[:, None])}

    def _usable_sample(self, slot: Slot, problems: list[str]) -> Sample:
        """The slot's sample or, noting why in `problems`, a replacement for it."""
        for attempt in range(MAX_ATTEMPTS):
            try:
                return self._sample(slot, attempt)
            except AudioError as error:
                problems.append(str(error))
        raise AudioError(f"{MAX_ATTEMPTS} training clips in a row are unusable; {problems[-1]}")

    def _sample(self, slot: Slot, attempt: int) -> Sample:
        random = random_for(self.seed, Use.SAMPLE, slot.epoch, slot.position, attempt)
        clip = random.randint(len(self)) if attempt > ATTEMPTS_IN_SOURCE else slot.clip
        which = bisect_right(self._starts, clip) - 1
        if 0 < attempt <= ATTEMPTS_IN_SOURCE:
            clip = random.randint(self._starts[which], self._starts[which + 1])
        item = self.sources[which].item(clip - self._starts[which])
        front_end = self.reader.front_end

        crops = CROPS if front_end.data_truncating == "fusion" else 1
        places = random.rand(crops).tolist()
        audio = self.reader.read(item, places)
        captions = item.annotations.texts(self.prompts)
        caption = captions[random.randint(len(captions))]
        frames = front_end.clip_frames if self.fixed_length else front_end.frames(audio.length)
        stripes = draw_stripes(self.spec_augment, frames, front_end.mels, random)
        return Sample(which, clip, item, audio, places, caption, stripes)
