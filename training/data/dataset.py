"""Turn slots of the order into batches: read, augment and tokenise. This runs in the workers."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import blake2b
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from open_clap.audio.excerpt import Excerpt
from open_clap.audio.fit import CROPS, Clip, Empty
from open_clap.audio.specaugment import SpecAugmentConfig, Stripe, draw_stripes
from open_clap.config import fill_prompts
from open_clap.errors import AudioError
from open_clap.events import Event
from open_clap.frame_head import frames_in_a_clip
from open_clap.io.store import key_of
from open_clap.model import Side
from open_clap.outputs import Wanted
from open_clap.towers.tokenizer import Tokenizer
from training.data.augment.effects import Effects, with_gain_and_noise
from training.data.augment.events import (
    Phrases,
    change_timed,
    crop_at_event,
    fill_timed,
    frame_targets,
    read_timed,
    require_most_in_time,
)
from training.data.augment.token_dropping import TokenDropping
from training.data.augment.views import ViewMaker
from training.data.batch import Batch
from training.data.captions import swap_order, tell_order
from training.data.clip_reader import ClipReader, mix_waveforms
from training.data.order import Slot
from training.data.seeding import Use, random_for
from training.data.source import Annotations, Item, Samples, Source
from training.data.stored_outputs import StoredOutputs
from training.settings.methods import AugmentConfig

MAX_ATTEMPTS = 100


class ModelFrontEnd(NamedTuple):
    """How a model takes its clips and captions."""

    reader: ClipReader
    tokenizer: Tokenizer
    stored: Mapping[Side, StoredOutputs] = {}
    """The outputs of its frozen towers. With those of audio, no clip is read for it."""


class TrainingSample(NamedTuple):
    source: int
    clip: int
    item: Item
    audio: list[Clip]
    """As each model hears it, or else its audio tower's stored output."""
    places: list[float]
    caption: str
    choice: int
    """Which of its clip's captions that is."""
    original: str
    """What a teacher reads: the caption, or the sentence that it translates."""
    stripes: list[Stripe]
    swapped: str
    """The caption with its events reversed, if a loss term reads that and it tells any order."""
    events: list[Event] | None
    """In the first model's clip, if it has times."""


Targets = Callable[[Sequence[Sequence[str]]], Tensor]
"""From each clip's labels to (clips, classes)."""


@dataclass(frozen=True, kw_only=True)
class TrainingSet:
    """The sources end to end. A slot alone decides its caption, crop, stripes and replacement."""

    sources: Sequence[Source]
    prompts: Sequence[str]
    label_captions: bool = False
    """Whether a clip that has captions is also trained on its labels' prompts."""
    models: Sequence[ModelFrontEnd]
    """The model that is trained, and then any teachers."""
    only: Side | None = None
    """The side of a student that learns alone. Nothing is read for the other."""
    view_maker: ViewMaker | None = None
    """If given, all the models hear the same changed audio."""
    targets: Targets | None = None
    """For a probe, whose batches have these in place of captions."""
    fixed_length: bool
    """Whether the tower sees a short clip's padding, so that stripes fall there too."""
    spec_augment: SpecAugmentConfig
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    effects: Effects | None = None
    reads: Collection[str] = ()
    """`frames` and `swapped`, if the loss terms need those."""
    seed: int
    int16_audio: bool = False
    dropping: TokenDropping | None = None
    views: int | None = None
    """If given, each clip has just this many crops, which the epochs take in turn."""
    follows_times: bool = True
    """Whether times are checked, and say which labels a crop has where no loss term reads them."""
    slowest: float = 1.0
    """The lowest speed of the effects. A crop with times is so short that none of it is cut off."""

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(len(source) for source in self.sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def row_bytes(self) -> int:
        """The most that one clip's audio takes in a batch."""
        hearing = (one for one in self.models if "audio" not in one.stored and self.only != "text")
        return sum(one.reader.row_bytes for one in hearing) or 1

    def captions(self, clip: int, for_teacher: bool = False) -> Sequence[str]:
        which = bisect_right(self._starts, clip) - 1
        about = self.sources[which].annotations(clip - self._starts[which])
        texts = self._texts(replace(about, events=None))
        return self.sources[which].originals(texts) if for_teacher else texts

    def _texts(self, about: Annotations) -> Sequence[str]:
        if self.only == "audio":
            return [""]
        texts = about.texts(self.prompts)
        if self.label_captions and about.captions:
            return [*texts, *Annotations(labels=about.labels).texts(self.prompts)]
        return texts

    def wanted(self, clip: int, view: int) -> Wanted:
        """Say how a view is cut from its file, unless it takes more than the seed to know that."""
        which, masks = bisect_right(self._starts, clip) - 1, self.spec_augment
        is_plain = not (self.augment.changes_level or masks.time_masks or masks.mel_masks)
        source, index = self.sources[which], clip - self._starts[which]
        audio = source.excerpt(index) if is_plain and not self.view_maker else None
        if audio and source.annotations(index).known_events:
            audio = None
        form = self.models[0].reader.as_log_mels, self.int16_audio
        return Wanted(audio, (self.seed, clip, view, bool(self.views), form))

    def make_views(self, first: int, views: int, numbers: Sequence[int], empty: Empty) -> Batch:
        """Make a batch of the views that are to be stored, and leave out the unusable ones.

        Args:
            numbers: of the views, counted clip by clip from clip `first` on. They become `clips`.
        """
        found, problems = {}, []
        for number in numbers:
            slot = Slot(number % views, clip := first + number // views, clip)
            try:
                found[number] = slot, self._sample(slot, 0)
            except AudioError as error:
                problems.append(str(error))
        slots, samples = [one[0] for one in found.values()], [one[1] for one in found.values()]
        heard = self._heard(0, slots, samples, [], empty)
        keys = tuple(
            key_of(key, np.array(one.stripes)) if one.stripes else key
            for key, one in zip(heard.keys, samples, strict=True)
        )
        stripes = _stripes(samples)
        return replace(heard, clips=(*found,), keys=keys, stripes=stripes, problems=(*problems,))

    def make_batch(self, slots: Sequence[Slot], empty: Empty = torch.empty) -> Batch:
        """Read, augment and tokenise the samples in these slots.

        Waveforms may still be in 16 bits, which `Batch.join` turns into floats.
        """
        problems: list[str] = []
        samples = [self._usable_sample(slot, problems) for slot in slots]
        # A partner's problems are reported in its own slot.
        partners = [self._usable_sample(slot.partner, []) for slot in slots if slot.partner]
        batch, *taught = (
            self._for_model(number, slots, samples, partners, empty)
            for number in range(len(self.models))
        )
        return replace(
            batch,
            **self._answers(slots, samples, partners),
            sources=torch.tensor([sample.source for sample in samples]),
            stripes=_stripes(samples),
            problems=tuple(problems),
            teachers=tuple(taught),
        )

    def _for_model(
        self,
        number: int,
        slots: Sequence[Slot],
        samples: list[TrainingSample],
        partners: list[TrainingSample],
        empty: Empty,
    ) -> Batch:
        """Make the batch as one of the models takes it."""
        _, tokenizer, stored = self.models[number]
        if "audio" in stored or self.only == "text":
            rows = [sample.audio[number].audio for sample in samples if sample.audio]
            batch = Batch(
                audio=torch.zeros(len(samples), 0),
                lengths=torch.zeros(len(samples), dtype=torch.long),
                clips=tuple(sample.clip for sample in samples),
                audio_pooled=torch.stack(rows) if rows else None,
            )
        else:
            batch = self._heard(number, slots, samples, partners, empty)
        if self.targets:
            return batch
        if "text" in stored:
            rows = [stored["text"].read(one.clip, one.choice, one.item.id) for one in samples]
            batch = replace(batch, text_pooled=torch.stack(rows))
        ids, mask = tokenizer([one.original if number else one.caption for one in samples])
        lengths = tuple(mask.sum(1).tolist())
        return replace(batch, ids=ids, mask=mask, pad_id=tokenizer.pad_id, caption_lengths=lengths)

    def _heard(
        self,
        number: int,
        slots: Sequence[Slot],
        samples: list[TrainingSample],
        partners: list[TrainingSample],
        empty: Empty,
    ) -> Batch:
        """Make a batch of the audio alone, as one of the models hears it.

        A teacher hears the same crops and mixtures, but no stripes. It hears no effects, gain or
        noise either, unless those are part of the views.
        """
        reader = self.models[number].reader
        clips, events = [one.audio[number] for one in samples], [one.events for one in samples]
        for row, (slot, one) in enumerate(zip(slots, samples, strict=True)):
            effect = self._effect(slot) if number == 0 else None
            mixed = [one, *partners[row : row + 1]]
            if number == 0 and all(some.events is not None for some in mixed):
                clips[row], events[row] = self._changed_with_events(mixed, slot.weight, effect)
            elif partners:
                events[row] = None
                both = (one.item, clips[row]), (partners[row].item, partners[row].audio[number])
                clips[row] = reader.mix(*both, slot.weight, one.places, effect)
            elif effect:
                clips[row] = reader.changed(one.item, clips[row], one.places, effect)
        if number == 0 and self.augment.changes_level:
            randoms = (random_for(self.seed, Use.AUGMENT, one.epoch, one.position) for one in slots)
            clips = [with_gain_and_noise(clip, self.augment, next(randoms)) for clip in clips]
        if number == 0 and self.int16_audio:
            clips = [clip.in_16_bits() for clip in clips]
        batch = Batch(**reader.stack(clips, empty), clips=tuple(sample.clip for sample in samples))
        if number == 0 and "frames" in self.reads:
            batch = replace(batch, **self._frames(slots, samples, clips, events))
        if number == 0 and self.dropping:
            batch = replace(batch, **self.dropping.draw(slots, batch.lengths.tolist()))
        return batch

    def _changed_with_events(
        self, mixed: list[TrainingSample], weight: float, effect: Callable[[Tensor], Tensor] | None
    ) -> tuple[Clip, list[Event]]:
        """Mix a clip that has times with its partner, if it has one, and apply the effect."""
        clip, events = mixed[0].audio[0], [event for one in mixed for event in one.events or ()]
        if len(mixed) == 1 and not effect:
            return clip, events
        waveforms = [one.audio[0].audio for one in mixed]
        waveform = mix_waveforms(waveforms[0], waveforms[1], weight) if mixed[1:] else waveforms[0]
        front_end = self.models[0].reader.front_end
        return change_timed(waveform, events, effect or torch.clone, front_end)

    @cached_property
    def _phrases(self) -> list[Phrases]:
        return [Phrases(source.phrases() if source.has_events else []) for source in self.sources]

    def _frames(
        self,
        slots: Sequence[Slot],
        samples: list[TrainingSample],
        clips: list[Clip],
        events: list[list[Event] | None],
    ) -> dict[str, Any]:
        """The fields of a `Batch` that say which phrases are heard in which frames."""
        front_end, texts, targets = self.models[0].reader.front_end, [], []
        for slot, sample, clip, own in zip(slots, samples, clips, events, strict=True):
            random = random_for(self.seed, Use.PHRASES, slot.epoch, slot.position)
            phrases = [] if own is None else self._phrases[sample.source].for_clip(own, random)
            seconds = clip.length / front_end.sample_rate
            targets.append(frame_targets(own or (), phrases, seconds, frames_in_a_clip(front_end)))
            prompt = [self.prompts[random.randint(len(self.prompts))]] if self.prompts else []
            texts.append([fill_prompts(prompt, phrase)[0] for phrase in phrases])
        return {"phrases": tuple(texts), "frame_targets": torch.from_numpy(np.stack(targets))}

    def _effect(self, slot: Slot) -> Callable[[Tensor], Tensor] | None:
        if not self.effects or not self.effects.config.torchaudio_settings:
            return None
        random = random_for(self.seed, Use.EFFECTS, slot.epoch, slot.position)
        rate = self.models[0].reader.front_end.sample_rate
        return partial(self.effects.apply, rate=rate, random=random)

    def _answers(
        self, slots: Sequence[Slot], samples: list[TrainingSample], partners: list[TrainingSample]
    ) -> dict[str, Any]:
        """The fields of a `Batch` that say what goes with its clips."""
        weights = torch.tensor([slot.weight for slot in slots])
        if not self.targets:
            offsets = [slot.partner.position - slot.position for slot in slots if slot.partner]
            mixed = (
                {"partner_offsets": torch.tensor(offsets), "weights": weights} if offsets else {}
            )
            swapped = tuple(sample.swapped for sample in samples)
            order = {"swapped": swapped, "has_swapped": torch.tensor([*map(bool, swapped)])}
            return {
                **(order if "swapped" in self.reads else {}),
                "identities": torch.tensor([*map(_identity, samples)]),
                "labels": tuple(sample.item.annotations.labels for sample in samples),
                "columns": tuple(sample.item.columns for sample in samples),
                **mixed,
            }
        own = self.targets([sample.item.annotations.labels for sample in samples])
        if not partners:
            return {"targets": own}
        others = self.targets([partner.item.annotations.labels for partner in partners])
        return {"targets": others.lerp(own, weights[:, None])}

    def _usable_sample(self, slot: Slot, problems: list[str]) -> TrainingSample:
        """The slot's sample or, noting why in `problems`, a replacement for it."""
        for attempt in range(MAX_ATTEMPTS):
            try:
                return self._sample(slot, attempt)
            except AudioError as error:
                problems.append(str(error))
        raise AudioError(f"{MAX_ATTEMPTS} training clips in a row are unusable; {problems[-1]}")

    def _sample(self, slot: Slot, attempt: int) -> TrainingSample:
        random = random_for(self.seed, Use.SAMPLE, slot.epoch, slot.position, attempt)
        clip, which = slot.clip, bisect_right(self._starts, slot.clip) - 1
        if attempt:
            other = self.sources[which].stand_in(clip - self._starts[which], attempt, random)
            clip = random.randint(len(self)) if other is None else self._starts[which] + other
            which = bisect_right(self._starts, clip) - 1
        reader, front_end = self.models[0].reader, self.models[0].reader.front_end
        source, index, view = self.sources[which], clip - self._starts[which], slot.epoch
        view %= self.views or 1
        if self.view_maker:
            item = self._view(self.view_maker, which, clip, view, random)
        else:
            item = source.draw(index, random, reader)

        fused = front_end.data_truncating == "fusion"
        places = random.rand(CROPS).tolist() if fused else [random.rand()] * CROPS
        if self.views:
            places = random_for(self.seed, Use.VIEWS, clip, view).rand(CROPS).tolist()
        whole, models, events = item.annotations, self.models, None
        if self.only == "text":
            audio = list[Clip]()
        elif whole.events is not None and (source.has_events or not self.follows_times):
            item, audio, events = self._read_with_events(item, places[0])
        else:
            item, uncut = self._with_labels_heard(item, places[0], reader), item.audio
            if item.audio is not uncut:
                models = [one._replace(reader=one.reader.uncached) for one in models]
            audio = [_read(one, item, places, clip, view) for one in models]
        about = item.annotations
        captions = self._texts(about)
        choice, swapped = random.randint(len(captions)), ""
        if "swapped" in self.reads and about.captions:
            swapped = swap_order(captions[choice])
        elif "swapped" in self.reads and (told := swap_order(tell_order(about.events or ()))):
            swapped = fill_prompts(self.prompts, told)[choice]
        stripes = []
        if audio and "audio" not in self.models[0].stored:
            length = front_end.clip_samples if self.fixed_length else audio[0].length
            stripes = draw_stripes(
                self.spec_augment, front_end.frames(length), front_end.mels, random
            )
        caption, original = captions[choice], source.originals(captions)[choice]
        is_cropped = whole.known_events or self.view_maker
        if is_cropped and any("text" in one.stored for one in models):
            choice = self.captions(clip).index(caption)
        said = caption, choice, original
        return TrainingSample(which, clip, item, audio, places, *said, stripes, swapped, events)

    def _view(
        self, maker: ViewMaker, which: int, clip: int, view: int, random: np.random.RandomState
    ) -> Item:
        """Make the audio that all the models hear. A stored view is the same in any slot."""
        source, index = self.sources[which], clip - self._starts[which]
        if self.views:
            random = random_for(self.seed, Use.SHARED_VIEWS, *source.repeat_of(index), view)
        item = source.draw(index, random, maker.reader)
        if source.has_events:
            item = item._replace(annotations=Annotations(self._texts(item.annotations)))
        item = self._with_labels_heard(item, random.rand(), maker.reader)
        make = partial(maker.view, item, source, index, random)
        if len(self.models) == 1 or "audio" not in self.models[1].stored:
            return item._replace(audio=make())
        # The teacher's output changes with any file or effect that the view is made from.
        output = self.models[1].stored["audio"].read(clip, view, item.file_name).numpy()
        key = key_of(output, np.array([self.seed, clip, view]))
        return item._replace(audio=self.models[0].reader.remembered(key, make))

    def _with_labels_heard(self, item: Item, place: float, reader: ClipReader) -> Item:
        """Crop a clip whose labels have times, and keep those that are heard, without the times."""
        about, seconds = item.annotations, self.slowest * reader.front_end.clip_seconds
        labels, times = about.labels, about.known_events if self.follows_times else ()
        # Under fusion the model hears all that a caption describes.
        if times and not (about.captions and reader.front_end.data_truncating == "fusion"):
            require_most_in_time(item, times, length := reader.seconds(item))
            item = crop_at_event(item, times, length, seconds, place)
            timed = {one.label for one in times} if about.events is None else {*labels}
            labels = [one for one in labels if one not in timed or one in item.annotations.labels]
        return item._replace(annotations=Annotations(about.captions, labels))

    def _read_with_events(self, item: Item, place: float) -> tuple[Item, list[Clip], list[Event]]:
        """Crop a clip that has times. Return the crop as an item, as each model's clip, and the
        events in the first of those."""
        reader, *others = (one.reader for one in self.models)
        length, seconds = reader.seconds(item), self.slowest * reader.front_end.clip_seconds
        if self.follows_times:
            require_most_in_time(item, item.annotations.events or (), length)
        samples, heard = read_timed(reader, item, length, seconds, place)
        clip, events = fill_timed(samples, heard, reader.front_end)
        audio = Samples(samples.numpy(), reader.front_end.sample_rate)
        crop = item._replace(
            audio=audio, annotations=Annotations.timed(item.annotations.captions, heard)
        )
        return crop, [clip, *(other.read(crop) for other in others)], events


def _read(model: ModelFrontEnd, item: Item, places: list[float], clip: int, view: int) -> Clip:
    if "audio" in model.stored:
        return Clip(model.stored["audio"].read(clip, view, item.file_name), 0)
    return model.reader.read(item, places)


def _stripes(samples: Sequence[TrainingSample]) -> Tensor | None:
    stripes = torch.tensor([sample.stripes for sample in samples], dtype=torch.long)
    return stripes if stripes.numel() else None


def _identity(sample: TrainingSample) -> list[int]:
    """Hash the clip and the caption to a number each. A file that two sources list is one clip."""
    audio, clip = sample.item.audio, str(sample.clip)
    if isinstance(audio, Excerpt):
        where = audio.name if isinstance(audio.file, bytes) else (str(audio.file), audio.place)
        clip = repr((where, audio.start, audio.end))
    digests = (blake2b(text.encode(), digest_size=8).digest() for text in (clip, sample.caption))
    return [int.from_bytes(digest, signed=True) for digest in digests]
