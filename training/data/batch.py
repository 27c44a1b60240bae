"""What the loader hands to the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.fit import stack_samples
from open_clap.audio.stored import join_log_mels


@dataclass(frozen=True, kw_only=True)
class Batch:
    audio: Tensor
    """(batch, samples), float32, padded with zeros to the longest clip; or else log-mels, as
    `CLAP.encode_clips` takes them. For a probe's head alone, their features (batch, dim)."""
    lengths: Tensor
    """(batch,), samples before the padding; of a clip with views, all its samples."""
    views: Tensor | None = None
    """(long clips, view samples): under feature fusion, what stands for the long clips."""
    has_views: tuple[bool, ...] = ()
    """Which clips those are. The host needs it to split the batch."""
    clips: tuple[int, ...]
    """Each clip's index in its data set."""
    keys: tuple[bytes, ...] = ()
    """Each clip's `clip_key`, if its tower's output is to be stored."""
    sources: Tensor | None = None
    """(batch,), the number of each training clip's source."""
    ids: Tensor | None = None
    """(batch, tokens), padded to the longest caption. Evaluation embeds captions apart."""
    mask: Tensor | None = None
    """(batch, tokens), False at padding."""
    pad_id: int = 0
    """What `ids` is padded with."""
    caption_lengths: tuple[int, ...] = ()
    """What the mask says, for the host."""
    targets: Tensor | None = None
    """(batch, classes), for a probe, in place of captions."""
    stripes: Tensor | None = None
    """(batch, stripes, 4), for SpecAugment."""
    kept: Tensor | None = None
    """(batch, most tokens), for a tower of patches: those that it runs on, then -1s."""
    kept_counts: tuple[int, ...] = ()
    """How many each clip has, for the host."""
    audio_pooled: Tensor | None = None
    """(batch, the tower's dim): its stored outputs, in which case `audio` is empty."""
    text_pooled: Tensor | None = None
    identities: Tensor | None = None
    """(batch, 2): numbers that are equal for equal clips, and for equal captions."""
    labels: tuple[Sequence[str], ...] = ()
    """Each training clip's."""
    columns: tuple[Mapping[str, str], ...] = ()
    """Each training clip's cells in the columns that loss terms read."""
    phrases: tuple[Sequence[str], ...] = ()
    """For a loss term on frames: the texts that each clip's frames are scored against."""
    frame_targets: Tensor | None = None
    """(batch, frames, phrases), int8: 1 where a phrase is heard, 0 where not, -1 where unknown."""
    swapped: tuple[str, ...] = ()
    """For a loss term on order: each caption with its events reversed, or "" if it tells none."""
    has_swapped: Tensor | None = None
    """(batch,), the same for the device."""
    partner_offsets: Tensor | None = None
    """(batch,), under mixup: how many rows on in the global batch the other clip's caption is."""
    weights: Tensor | None = None
    """(batch,), under mixup: the share of each row's own clip."""
    teachers: tuple["Batch", ...] = ()
    """The same pairs, as each teacher takes them. Micro-batches do not have them."""
    problems: tuple[str, ...] = ()
    """Why each clip that was replaced or left out could not be used."""
    too_long: tuple[int, ...] = ()
    """In evaluation, the clips that were left out because they need several windows."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def split(self, size: int | None) -> list[Self]:
        """The fewest micro-batches of at most `size` clips, as even as can be."""
        count = len(self.clips)
        if size is None or count <= size:
            return [self]
        parts = -(-count // size)
        bounds = pairwise(count * part // parts for part in range(parts + 1))
        return [self._rows(slice(*pair)) for pair in bounds]

    @classmethod
    def join(cls, pieces: Sequence[Self], device: torch.device) -> Self:
        """Make one batch of consecutive pieces, whose audio is on `device` already.

        The batch's audio is a copy, in which waveforms are float32.
        """
        joined: dict[str, Any] = {
            name: sum((vars(piece)[name] for piece in pieces), ())
            for name in ("problems", "too_long")
        }
        # All of a piece's clips may have been left out.
        pieces = [piece for piece in pieces if piece.clips] or pieces[:1]
        first, empty = pieces[0], partial(torch.empty, device=device)
        for name in vars(first).keys() - {*joined, "pad_id"}:
            if not (parts := [one for piece in pieces if (one := vars(piece)[name]) is not None]):
                continue
            if name == "teachers":
                joined[name] = tuple(cls.join(some, device) for some in zip(*parts, strict=True))
            elif isinstance(parts[0], tuple):
                joined[name] = sum(parts, ())
            elif name in ("audio", "views") and parts[0].ndim > 2:
                joined[name] = join_log_mels(parts, empty)
            elif name in ("audio", "views"):
                joined[name] = stack_samples(parts, empty, torch.float32)
            elif name in ("ids", "mask"):
                width, filler = max(one.shape[1] for one in parts), first.pad_id * (name == "ids")
                padded = (F.pad(one, (0, width - one.shape[1]), value=filler) for one in parts)
                joined[name] = torch.cat([*padded])
            else:
                joined[name] = torch.cat(parts)
        return replace(first, **joined)

    def to(self, device: torch.device) -> Self:
        """Move the tensors without waiting, for which those on the host are pinned first."""

        def moved(tensor: Tensor) -> Tensor:
            pinned = tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor
            return pinned.to(device, non_blocking=True)

        return self._map(moved)

    def audio_of(self, rows: list[int]) -> tuple[Any, ...]:
        """Return the arguments of `CLAP.pool_clips` for some of the rows."""
        if len(rows) == len(self.clips):
            return self.audio, self.lengths, self.views, self.stripes
        long = [sum(self.has_views[:row]) for row in rows if self.has_views and self.has_views[row]]
        views = self.views[long] if long and self.views is not None else None
        stripes = None if self.stripes is None else self.stripes[rows]
        return self.audio[rows], self.lengths[rows], views, stripes

    def _rows(self, rows: slice) -> Self:
        first, has_views = sum(self.has_views[: rows.start]), self.has_views[rows]
        views = None
        if self.views is not None and any(has_views):
            views = self.views[first : first + sum(has_views)]
        part = replace(self, teachers=())._map(lambda tensor: tensor[rows])
        names = (
            "clips",
            "caption_lengths",
            "kept_counts",
            "labels",
            "columns",
            "phrases",
            "swapped",
        )
        on_host: dict = {name: getattr(self, name)[rows] for name in names}
        return replace(part, views=views, has_views=has_views, **on_host)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        changed: dict = {name: function(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed, teachers=tuple(x._map(function) for x in self.teachers))
