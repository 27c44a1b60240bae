"""`--cache-frozen`: run each frozen tower once, and train on what it gave."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from open_clap.errors import InputError
from open_clap.model import CLAP, Side
from open_clap.outputs import Wanted
from training.data.data import Data
from training.data.dataset import TrainingSet
from training.data.stored_outputs import CLIPS_IN_A_BLOCK, StoredOutputs
from training.evaluation.embed import Embedder

log = logging.getLogger(__name__)


class Frozen(NamedTuple):
    """A model's frozen towers."""

    model: CLAP
    sides: Sequence[Side]
    sees_stripes: bool = True
    is_teacher: bool = False
    """A teacher hears no effects but those of a student's views, and reads no translation."""


def require_cacheable(frozen: Frozen, data: Data) -> None:
    """Refuse what would make stored outputs differ from those of running the towers each time."""
    for source in data.sources:
        source.require_index("--cache-frozen")
        if source.has_events:
            raise InputError(f"--cache-frozen cannot store {source.name}, whose clips have times")
    if "audio" not in frozen.sides:
        return
    heard = data.dataset_for(frozen.model)
    if data.order.mixup:
        raise InputError("--cache-frozen cannot store --mixup's mixtures, which never repeat")
    if heard.views:
        return
    masks, front_end = heard.spec_augment, frozen.model.config.front_end
    if not frozen.is_teacher and heard.augment.changes_level:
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
    """Lay out the towers' outputs in `folder`, in the order of the clips. Called on every rank.

    That is done anew at each start, from the store, so the files never outlive their inputs.
    """
    world, stored = embedder.world, {side: StoredOutputs(folder / side) for side in frozen.sides}
    clips = data.dataset_for(frozen.model, not frozen.is_teacher, frozen.sees_stripes)
    (own,), embedder = clips.models, embedder.storing()
    own = own._replace(reader=replace(own.reader, adds_keys=True))
    clips = replace(clips, models=[own])
    for side, files in stored.items():
        for block, first in enumerate(range(0, len(clips), CLIPS_IN_A_BLOCK)):
            some = range(first, min(first + CLIPS_IN_A_BLOCK, len(clips)))
            log.info("Running a frozen %s tower: clips %d to %d", side, some[0] + 1, some[-1] + 1)
            if side == "audio":
                found = _of_audio(frozen.model, clips, some, views, embedder)
            else:
                found = _of_captions(frozen, clips, some, embedder)
            world.on_main(partial(files.write, block, *found))
    return stored


def _of_audio(
    model: CLAP, clips: TrainingSet, some: range, views: int, embedder: Embedder
) -> tuple[Tensor, Tensor, Tensor]:
    def wanted(number: int) -> Wanted:
        return clips.wanted(some.start + number // views, number % views)

    count, make_batch = len(some) * views, partial(clips.make_views, some.start, views)
    found, problems = embedder.pool_audio(model, count, wanted, make_batch, clips.row_bytes)
    for problem in dict.fromkeys(problems):
        log.warning("another clip will take the place of %s", problem)
    rows = torch.full((count,), -1)
    rows[[*found]] = torch.arange(len(found))
    outputs = torch.cat([one.rows for one in found.values()] or [torch.zeros(0, 0)])
    return outputs, rows, torch.arange(0, count + 1, views)


def _of_captions(
    frozen: Frozen, clips: TrainingSet, some: range, embedder: Embedder
) -> tuple[Tensor, Tensor, Tensor]:
    captions = [clips.captions(clip, frozen.is_teacher) for clip in some]
    texts = [text for own in captions for text in own]
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    rows = torch.tensor([places[text] for text in texts])
    starts = torch.tensor([0, *map(len, captions)]).cumsum(0)
    return embedder.pool_text(frozen.model, [*places]), rows, starts
