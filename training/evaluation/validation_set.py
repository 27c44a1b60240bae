"""A set to evaluate on, with its classes and their texts."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from open_clap.audio.excerpt import AudioFile, Excerpt
from open_clap.errors import AudioError, InputError
from open_clap.model import CLAP, Side
from training.data.augment.events import check_times
from training.data.captions import spoken
from training.data.classes import Classes, read_descriptions
from training.data.source import Annotations, Needs, Source
from training.data.sources.catalog import Catalog
from training.data.sources.spec import VALIDATION_OPTIONS, Spec, validation_specs
from training.distributed.world import World
from training.evaluation.classification import class_texts
from training.evaluation.embed import Embedder
from training.settings.evaluation import DetectionConfig, EvaluationConfig
from training.settings.sections import LoopConfig

log = logging.getLogger(__name__)

EXAMPLES_SHOWN = 5
# Of the training files that are like a validation clip in their size alone.
MOST_COMPARED = 5000


@dataclass(frozen=True, kw_only=True)
class ValidationSet:
    spec: Spec
    source: Source
    where: Sequence[str]
    """The conditions that chose its rows."""
    prompts: Sequence[str]
    listed_classes: Classes | None
    descriptions: dict[str, list[str]]
    intervals: LoopConfig
    """The run's, with this set's own `val_every` or `val_frequency`."""
    embedder: Embedder
    resamples: int
    detection: DetectionConfig
    sets_in_all: int
    num_shared: int = 0
    """How many of its clips are in the run's training data too."""

    @property
    def name(self) -> str:
        return self.spec.name

    @cached_property
    def annotations(self) -> list[Annotations]:
        return [self.source.annotations(index) for index in range(len(self.source))]

    @cached_property
    def has_texts(self) -> bool:
        """Whether every clip has one. Only a student's sets may lack texts, or audio."""
        return all(x.captions or x.labels or x.events is not None for x in self.annotations)

    @cached_property
    def labels(self) -> set[str]:
        return {label for clip in self.annotations for label in clip.labels}

    @cached_property
    def classes(self) -> Classes:
        return self.listed_classes or Classes.among(self.labels)

    @cached_property
    def class_texts(self) -> dict[str, list[str]]:
        """Each class's texts; empty if no clip has one of the classes."""
        if not self.classes.numbers(self.labels):
            return {}
        return class_texts(self.classes, self.annotations, self.prompts, self.descriptions)

    @property
    def phrase_texts(self) -> dict[str, list[str]]:
        """Each class's texts for detection, where a clip's caption cannot stand for one event."""
        return class_texts(self.classes, [], self.prompts, self.descriptions)

    def counts(self, usable: int, problems: Sequence[str]) -> dict[str, float]:
        """Count the clips that were embedded, and the unusable ones, which are never replaced."""
        if problems:
            some = "; ".join(problems[:EXAMPLES_SHOWN])
            log.warning("%s: left out %d clips: %s", self.name, len(problems), some)
        omissions = self.source.omissions
        return {
            "num_samples": usable,
            "num_bad": len(problems) + omissions.dropped,
            "num_missing": omissions.missing,
            **({"num_shared": self.num_shared} if self.num_shared else {}),
        }

    def require_classes(self) -> None:
        if not self.labels:
            raise InputError(f"{self.name} has no labels; --label-column names their column")
        if not self.classes.numbers(self.labels):
            raise InputError(
                f"no label of {self.name}, such as {min(self.labels)!r}, is among the classes, "
                f"such as {self.classes.names[0]!r}"
            )

    def require_events(self) -> None:
        if not any(clip.events for clip in self.annotations):
            raise InputError(
                f"{self.name} has no events: give a table with the columns filename, onset, offset "
                "and event_label, label tracks, or scenes:SOURCE"
            )

    def warn_of_strays(self) -> None:
        """Warn of labels that are no class, and of classes that have no description."""
        warn_of_unknown_labels(self.name, self.labels, self.classes)
        lacking = [name for name in self.class_texts if not self.descriptions.get(spoken(name))]
        if self.descriptions and lacking:
            some = ", ".join(map(repr, lacking[:EXAMPLES_SHOWN]))
            log.warning("%s: %d classes have no description: %s", self.name, len(lacking), some)

    @cached_property
    def is_by_class(self) -> bool:
        """Whether its texts are labels, or captions that are shared like labels."""
        if not self.labels or self.embedder.loading.shared_captions == "compete":
            return False
        captions = [text for clip in self.annotations for text in clip.captions]
        return 2 * len({*captions}) <= len(captions)

    def note_shared_captions(self) -> None:
        """Say if many clips share captions, or a perfect model's low recall looks like a fault."""
        captions = {text for clip in self.annotations for text in clip.texts(self.prompts)}
        if 2 * len(captions) <= len(self.source):
            shared = f"its {len(self.source)} clips share {len(captions)} captions"
            effect = "any of a caption's clips is right" if self.is_by_class else "no R@1 is high"
            log.info("%s: %s, so %s", self.name, shared, effect)

    def require_usable_clip(self, model: CLAP) -> None:
        """Find out now, not after hours of training, if times are wrong or nothing is decoded."""
        reader = self.embedder.reader(model, self.source)
        if self.embedder.loading.label_times == "follow":
            check_times(self.source, reader.front_end, self.embedder.loading)
        for index in range(len(self.source)):
            try:
                reader.read(self.source.item(index))
                return
            except AudioError as error:
                problem = error
        raise InputError(f"no clip of the validation set {self.name} is usable; {problem}")


def open_validation(
    catalog: Catalog,
    config: EvaluationConfig,
    loop: LoopConfig,
    world: World,
    timed: bool = False,
    student_side: Side | None = None,
    held_out: Sequence[Source] = (),
) -> list[ValidationSet]:
    """Open the validation sets that the catalog's settings name; if `timed`, with their events.

    Args:
        student_side: if given, a set needs to have just that side.
        held_out: sources that are open already, in place of any that the settings name.
    """
    data, opened = catalog.config, {source.name: source for source in held_out}
    specs = [replace(Spec.parse("held-out"), name=name) for name in opened] or validation_specs(
        data
    )
    embedder = Embedder(world, config.eval_batch_size, data)
    sets = []
    for spec in specs:
        own = spec.settings(VALIDATION_OPTIONS)
        prompts = replace(data, prompt=own.pop("prompt", data.prompt)).prompt
        classes = own.pop("class_label_path", config.class_label_path)
        descriptions = own.pop("class_descriptions", config.class_descriptions)
        if len(own) > 1:
            raise InputError(f"give {spec.name} val-every or val-frequency, not both")
        unset: dict = {"val_every": None, "val_frequency": None} if own else {}
        needs = Needs(events=timed, words=not descriptions).of_side(student_side)
        sets.append(
            ValidationSet(
                spec=spec,
                source=opened.get(spec.name) or catalog.open(spec, data.val_where, needs=needs),
                where=data.val_where,
                prompts=prompts,
                listed_classes=Classes.read(classes) if classes else None,
                descriptions=read_descriptions(descriptions) if descriptions else {},
                intervals=replace(loop, **unset | own),
                embedder=embedder,
                resamples=config.bootstrap,
                detection=config.detection,
                sets_in_all=len(specs),
            )
        )
    return sets


def with_frozen_towers(
    sets: Sequence[ValidationSet], sides: Sequence[Side] = ("audio", "text")
) -> list[ValidationSet]:
    """Return the sets for one model, whose towers on these sides go by way of the store."""
    embedder = sets[0].embedder.storing(sides) if sets else None
    return [replace(data, embedder=embedder or data.embedder) for data in sets]


def warn_of_unknown_labels(name: str, labels: set[str], classes: Classes) -> None:
    if unknown := sorted(label for label in labels if not classes.numbers([label])):
        some = ", ".join(map(repr, unknown[:EXAMPLES_SHOWN]))
        log.warning("%s: ignored %d labels that are no class: %s", name, len(unknown), some)


def count_shared(source: Source, training: Sequence[Source]) -> int:
    """Count the clips that training hears too: the same file or a copy, in whole or in part."""
    source, training = source.stored(), [one.stored() for one in training]
    if source.column("file") is None:
        return len(source) * any(one.fingerprint == source.fingerprint for one in training)
    others = [other for one in training for other in _lookalikes(one, source)]
    sizes = {size for size, _ in others}
    rows = (row for row, size in enumerate(source.column("size").to_pylist()) if size in sizes)
    clips = [audio for row in rows if isinstance(audio := source.item(row).audio, Excerpt)]
    theirs = [audio for _, audio in others]
    # Only files whose middles are alike are read in full.
    for in_full in (False, True):
        digest: Any = cache(partial(_digest, in_full=in_full))
        both = {digest(x.file, x.place) for x in clips} & {digest(x.file, x.place) for x in theirs}
        clips, theirs = (
            [one for one in some if (found := digest(one.file, one.place)) and found in both]
            for some in (clips, theirs)
        )
    parts = defaultdict(list)
    for one in theirs:
        parts[digest(one.file, one.place)].append((one.start, one.end or np.inf, one.channel))
    heard = {content: np.array(some, float).T for content, some in parts.items()}

    def is_heard(clip: Excerpt) -> bool:
        starts, ends, channels = heard[digest(clip.file, clip.place)]
        on_channel = clip.channel is None or np.isnan(channels) | (channels == clip.channel)
        return bool(((starts < (clip.end or np.inf)) & (ends > clip.start) & on_channel).any())

    return sum(map(is_heard, clips))


def _lookalikes(source: Source, like: Source) -> list[tuple[int, Excerpt]]:
    """Pick out, from millions of clips, those that have the size of one of `like`'s.

    If they are many, as with WAV files of one length, most must have its name or id too.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    def names(clips: Source, rows: np.ndarray) -> Iterator[Any]:
        for column in ("id", "file", "member"):
            values = clips.column(column).take(rows).cast(pa.large_binary())
            yield pc.replace_substring_regex(values, r"^.*/|\.\w+$", "")

    if source.column("file") is None:
        return []
    rows = np.flatnonzero(pc.is_in(sizes := source.column("size"), like.column("size")))
    if len(rows) > MOST_COMPARED:
        known = pa.concat_arrays([*names(like, np.arange(len(like)))])
        known = known.filter(pc.greater(pc.binary_length(known), 0))
        is_named = np.any([pc.is_in(some, known) for some in names(source, rows)], axis=0)
        named = rows[is_named][: MOST_COMPARED + 10 * len(like)]
        rows = np.concatenate([named, rows[~is_named][:MOST_COMPARED]])
    clips = ((sizes[row].as_py(), source.item(row).audio) for row in rows.tolist())
    return [(size, audio) for size, audio in clips if isinstance(audio, Excerpt)]


def _digest(file: AudioFile, place: tuple[int, int] | None, in_full: bool) -> bytes | None:
    whole = Excerpt(file=file, name="", place=place)
    with suppress(AudioError):
        # A pipe has no size, and could make a read wait for ever.
        if size := whole.size():
            digest = hashlib.sha256(str(size).encode())
            for block in whole.blocks() if in_full else [whole.some_bytes(size // 2, 4096)]:
                digest.update(block)
            return digest.digest()
    return None
