"""What a loss is given: the global batch, and which of its rows are this rank's to score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from training.data.batch import Batch
from training.data.classes import Classes
from training.distributed.world import World, gather_rows
from training.losses import cross_entropy

# Names among the outputs of `CLAP.forward`.
PLAIN = ("audio_embeddings", "text_embeddings", "logit_scale")
TRANSFORMED = ("audio_mlp", "text_mlp", "logit_scale_mlp")
TOKENS = ("audio_tokens", "audio_mask", "text_tokens", "text_mask", "ema_tokens", "ema_mask")
FRAMES = ("frame_embeddings", "frame_logits")
RANDOM = ("random_features", "random_embeddings")


class Embeddings(NamedTuple):
    audio: Tensor
    """(global batch, dim)."""
    text: Tensor
    """(global batch, dim)."""
    scale: Tensor
    """(own rows, 1), the factor from cosines to logits."""


class Matches(NamedTuple):
    """The targets between some rows and the whole global batch, each (rows, global batch)."""

    targets: Tensor
    """A pair's weight: 1 for a clip and its caption, or under mixup its two weights."""
    negatives: Tensor
    """Which pairs are to be pushed apart. Those that are neither are left out."""


@dataclass(frozen=True)
class BatchAnnotations:
    """What the data says about a batch's rows. Ranks exchange each part only if a term reads it."""

    batch: Batch
    classes: Callable[[], Classes]
    world: World

    @cached_property
    def labels(self) -> Tensor:
        truth, device = self.classes().multi_hot(self._gather(self.batch.labels)), self.world.device
        return truth if device.type == "cpu" else truth.pin_memory().to(device, non_blocking=True)

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        rows = self._gather(self.batch.columns)
        return {name: [row[name] for row in rows] for name in rows[0]}

    @cached_property
    def identities(self) -> Tensor:
        return _all_gather(self.batch.identities, self.world)

    def _gather(self, rows: Sequence[Any]) -> list[Any]:
        return [row for some in self.world.gather_objects(rows) for row in some]


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """The argument of a loss term, which returns a value for each of `rows`.

    The mean over all ranks' rows is the loss, whose gradient is then that of one big batch. For a
    per-clip term, "the global batch" below is one micro-batch, and `rows` are all of it.
    """

    embeddings: Embeddings
    rows: range
    """This rank's, within the global batch."""
    bias: Tensor | None = None
    """(own rows, 1), for SigLIP."""
    transformed: Embeddings | None = None
    """For the four-term loss: both sides after their MLPs, and the second scale."""
    teacher: Embeddings | None = None
    """Under `--teacher`: rows whose products are the teachers' mean cosines, and their scale."""
    teacher_audio: Tensor | None = None
    """(global batch, the teacher's dim): the first teacher's embeddings, like `teacher_text`."""
    teacher_text: Tensor | None = None
    partners: Tensor | None = None
    """(global batch,), under mixup: the row whose clip is mixed into each."""
    weights: Tensor | None = None
    """(global batch,), under mixup: each row's own share."""
    identities: Tensor | None = None
    """(global batch, 2), for multi-positive: equal for equal clips, and for equal captions."""
    audio_tokens: Tensor | None = None
    """(rows, tokens, the tower's dim), float32, for a per-clip term."""
    audio_mask: Tensor | None = None
    """(rows, tokens), False at padding."""
    text_tokens: Tensor | None = None
    text_mask: Tensor | None = None
    caption_ids: Tensor | None = None
    """(rows, tokens), for a per-clip term: what the tokenizer gave."""
    caption_mask: Tensor | None = None
    ema_tokens: Tensor | None = None
    """Like `audio_tokens`, for a term whose `reads` has "ema_tokens": from the moving average of
    the weights, with no token dropped and no SpecAugment. They have no gradient."""
    ema_mask: Tensor | None = None
    frame_embeddings: Tensor | None = None
    """(rows, frames, dim), of unit length, for a term whose `reads` has "frames"."""
    frame_logits: Tensor | None = None
    """(rows, frames, phrases): against each clip's own phrases, and negatives."""
    frame_targets: Tensor | None = None
    """(rows, frames, phrases), int8: 1 where a phrase is heard, 0 where not, -1 where unknown."""
    swapped: Tensor | None = None
    """(rows, dim), for a term whose `reads` has "swapped": the captions in the reverse order."""
    has_swapped: Tensor | None = None
    """(rows,), False where a caption tells no order."""
    random_features: Tensor | None = None
    """(some, the audio tower's dim), for a term whose `reads` has "random_features": Gaussian noise
    that is new at each step, and the same on every rank and in every micro-batch. With the
    anchor, it lies around that term's centres."""
    random_embeddings: Tensor | None = None
    """(some, dim): what the audio projection makes of those."""
    annotations: Any = None
    """The `BatchAnnotations` behind the three properties below."""

    @property
    def own(self) -> slice:
        """`rows` as a slice. Indexing by a range makes the host wait for a GPU; this does not."""
        return slice(self.rows.start, self.rows.stop)

    @property
    def labels(self) -> Tensor:
        """(global batch, classes), float32: 1 where a clip has that label."""
        return self.annotations.labels

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the labels, in the order of `--class-label-path`, or else sorted."""
        return self.annotations.classes().names

    @property
    def columns(self) -> dict[str, list[str]]:
        """The global batch's cells, as text, in each column that a term names in its `columns`."""
        return self.annotations.columns

    def matches(self, rows: slice, of_text: bool = False) -> Matches:
        """Match the clips in `rows` against all captions or, `of_text`, the other way round."""
        everyone = torch.arange(len(self.embeddings.audio), device=self.embeddings.audio.device)
        clips, captions = everyone[rows, None], everyone[None]
        if of_text:
            clips, captions = captions, clips
        mixed = [clips] if self.partners is None else [clips, self.partners[clips]]
        is_right = [one == captions for one in mixed]
        targets = is_right[0].float()
        if self.weights is not None:
            targets = torch.lerp(is_right[1].float(), targets, self.weights[clips])
        if self.identities is not None:
            is_right = [(self.identities[one] == self.identities[captions]).any(2) for one in mixed]
        return Matches(targets, ~torch.stack(is_right).any(0))

    def in_tiles(self, score: Callable[[slice, slice], Tensor]) -> Tensor:
        """Join `score(rows, own)` over this rank's rows, in memory that is linear in the batch.

        `rows` are some of them within the global batch, and `own` the same within this rank's.
        """
        size, first = (
            max(1, cross_entropy.LOGITS_PER_TILE // len(self.embeddings.audio)),
            self.rows.start,
        )
        owns = [slice(at, min(at + size, len(self.rows))) for at in range(0, len(self.rows), size)]
        tiles = [(slice(first + own.start, first + own.stop), own) for own in owns]
        if len(tiles) == 1:
            return score(*tiles[0])
        return torch.cat([checkpoint(score, *tile, use_reentrant=False) for tile in tiles])


def global_pairs(
    outputs: Mapping[str, Tensor],
    batch: Batch,
    classes: Callable[[], Classes],
    world: World,
    teacher: Sequence[Tensor] | None,
    taught: Mapping[str, Tensor],
    masks_repeats: bool,
) -> Pairs:
    """Gather all ranks' embeddings from the model's named outputs. Called on every rank.

    Args:
        teacher, taught: this rank's rows of `Pairs.teacher`, and of its other fields by name.
    """
    size, annotations = len(batch.clips), BatchAnnotations(batch, classes, world)

    def gathered(audio: Tensor, text: Tensor, scale: Tensor) -> Embeddings:
        both = gather_rows(torch.stack([audio, text], dim=1), world)
        return Embeddings(both[:, 0], both[:, 1], scale)

    given: dict[str, Any] = {"bias": outputs.get("logit_bias"), "annotations": annotations}
    if "audio_mlp" in outputs:
        given["transformed"] = gathered(*(outputs[name] for name in TRANSFORMED))
    if teacher:
        given["teacher"] = gathered(*teacher)
    given |= {name: _all_gather(rows, world) for name, rows in taught.items()}
    if batch.partner_offsets is not None:
        offsets = _all_gather(batch.partner_offsets, world)
        given["partners"] = offsets + torch.arange(len(offsets), device=offsets.device)
        given["weights"] = _all_gather(batch.weights, world)
    if masks_repeats:
        given["identities"] = annotations.identities
    rows = range(world.rank * size, (world.rank + 1) * size)
    return Pairs(embeddings=gathered(*(outputs[name] for name in PLAIN)), rows=rows, **given)


def local_pairs(
    outputs: Mapping[str, Tensor], part: Batch, classes: Callable[[], Classes]
) -> Pairs:
    """Make what a per-clip term sees: one micro-batch with its tokens, and no other rank's."""
    tokens: dict[str, Any] = {name: outputs.get(name) for name in (*TOKENS, *FRAMES, *RANDOM)}
    return Pairs(
        embeddings=Embeddings(*(outputs[name] for name in PLAIN)),
        rows=range(len(part.clips)),
        annotations=BatchAnnotations(part, classes, World(device=part.audio.device)),
        caption_ids=part.ids,
        caption_mask=part.mask,
        frame_targets=part.frame_targets,
        swapped=outputs.get("swapped_embeddings"),
        has_swapped=part.has_swapped,
        **tokens,
    )


def _all_gather(rows: Tensor | None, world: World) -> Tensor:
    assert rows is not None
    return world.gather(rows).flatten(0, 1)


def hardness(logits: Tensor, negatives: Tensor, beta: float) -> Tensor:
    """Weights (rows, candidates) that favour high-scoring negatives (Radenovic et al., 2023).

    They average 1 over each row's negatives, are 0 elsewhere, and have no gradient.
    """
    shares = (beta * logits.detach()).masked_fill(~negatives, -torch.inf).softmax(1)
    return torch.where(negatives, shares * negatives.sum(1, keepdim=True), 0)
