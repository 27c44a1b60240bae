"""`--cache-frozen`: run each frozen tower once, and train on what it gave."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_clap.errors import InputError
from open_clap.inference import Encode
from open_clap.model import CLAP, Side
from training.data.batch import Batch
from training.data.data import Data
from training.data.source import Source
from training.data.stored_outputs import CLIPS_IN_A_BLOCK, StoredOutputs
from training.data.training_set import TrainingSet
from training.evaluation.embed import Embedded, Embedder, EncodeText
from training.evaluation.validation_set import ValidationSet

log = logging.getLogger(__name__)


class Frozen(NamedTuple):
    """A model's frozen towers."""

    model: CLAP
    sides: Sequence[Side]
    hears_effects: bool = True
    sees_stripes: bool = True


def require_cacheable(frozen: Frozen, data: Data) -> None:
    """Refuse what would make stored outputs differ from those of running the towers each time."""
    for source in data.sources:
        source.require_index("--cache-frozen")
        if source.has_events:
            raise InputError(f"--cache-frozen cannot store {source.name}, whose clips have times")
    if "audio" not in frozen.sides:
        return
    heard = data.as_heard_by(frozen.model)
    if heard.augment.mixup:
        raise InputError("--cache-frozen cannot store --mixup's mixtures, which never repeat")
    if heard.views:
        return
    masks, front_end = heard.spec_augment, frozen.model.config.front_end
    if frozen.hears_effects and heard.augment.changes_level:
        cause = "audio effects differ in each epoch: leave them out"
    elif frozen.sees_stripes and (masks.time_masks or masks.mel_masks):
        cause = "SpecAugment differs in each epoch: give --time-masks 0 --mel-masks 0"
    elif name := data.first_cropped(front_end):
        cause = f"{name} is over {front_end.clip_seconds:g} s, so its crop differs: cut the clips"
    else:
        return
    raise InputError(
        f"--cache-frozen keeps one output for each clip, but {cause}, or choose a number of "
        "stored versions with --cache-views"
    )


def store_outputs(
    frozen: Frozen, data: Data, embedder: Embedder, views: int, folder: Path
) -> dict[Side, StoredOutputs]:
    """Run the towers on the blocks of clips that `folder` lacks. Called on every rank.

    The batches do not depend on the number of ranks, so neither do the outputs.
    """
    world, stored = embedder.world, {side: StoredOutputs(folder / side) for side in frozen.sides}
    clips = data.as_heard_by(frozen.model, frozen.hears_effects, frozen.sees_stripes)
    blocks = [*enumerate(range(0, len(clips), CLIPS_IN_A_BLOCK))]
    for side, files in stored.items():
        lacking = world.on_main(lambda: [one for one in blocks if not files.has(one[0])])  # noqa: B023
        for block, first in lacking:
            some = range(first, min(first + CLIPS_IN_A_BLOCK, len(clips)))
            log.info("Running a frozen %s tower: clips %d to %d", side, some[0] + 1, some[-1] + 1)
            if side == "audio":
                found = _of_audio(frozen.model, clips, some, views, embedder)
            else:
                found = _of_captions(frozen.model, clips, some, embedder)
            world.on_main(partial(files.write, block, *found))
    return stored


def _of_audio(
    model: CLAP, clips: TrainingSet, some: range, views: int, embedder: Embedder
) -> tuple[Tensor, Tensor, Tensor]:
    def encode(batch: Batch) -> Tensor:
        return model.pool_clips(batch.audio, batch.lengths, batch.views, batch.stripes)

    count, make_batch = len(some) * views, partial(clips.make_views, some.start, views)
    usable, outputs, problems = embedder.run(count, make_batch, clips.row_bytes, encode)
    for problem in dict.fromkeys(problems):
        log.warning("another clip will take the place of %s", problem)
    rows = torch.full((count,), -1)
    rows[usable] = torch.arange(len(usable))
    return outputs, rows, torch.arange(0, count + 1, views)


def _of_captions(
    model: CLAP, clips: TrainingSet, some: range, embedder: Embedder
) -> tuple[Tensor, Tensor, Tensor]:
    captions = [clips.captions(clip) for clip in some]
    texts = [text for own in captions for text in own]
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    rows = torch.tensor([places[text] for text in texts])
    starts = torch.tensor([0, *map(len, captions)]).cumsum(0)
    return embedder.texts(model, [*places], model.pool_text), rows, starts


@dataclass(frozen=True)
class _CachingEmbedder(Embedder):
    """Keeps the frozen towers' outputs in memory, so that evaluating again only projects them."""

    sides: Sequence[Side] = ()
    _kept: dict[object, Any] = field(default_factory=dict)

    def clips(self, model: CLAP, source: Source, encode: Encode | None = None) -> Embedded:
        if encode or "audio" not in self.sides:
            return super().clips(model, source, encode)
        if source not in self._kept:
            self._kept[source] = super().clips(model, source, model.pool_clips)
        found = self._kept[source]
        return found._replace(rows=self._project(model, "audio", found.rows))

    def texts(self, model: CLAP, texts: Sequence[str], encode: EncodeText | None = None) -> Tensor:
        if encode or "text" not in self.sides:
            return super().texts(model, texts, encode)
        if (key := tuple(texts)) not in self._kept:
            self._kept[key] = super().texts(model, texts, model.pool_text)
        return self._project(model, "text", self._kept[key])

    def _project(self, model: CLAP, side: Side, pooled: Tensor) -> Tensor:
        if not len(pooled):
            return pooled
        # Equal rows are projected once, so that they tie exactly.
        distinct, places = pooled.unique(dim=0, return_inverse=True)
        return model.embed_pooled(side, distinct.to(self.world.device)).cpu()[places]


def with_caching(data: ValidationSet, sides: Sequence[Side]) -> ValidationSet:
    """Make a set that runs the towers of these sides only in its first evaluation."""
    return replace(data, embedder=_CachingEmbedder(**vars(data.embedder), sides=sides))
