"""What the loader hands to the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

FULL_SCALE = 2**15


@dataclass(frozen=True, kw_only=True)
class Batch:
    audio: Tensor
    """(batch, samples), float32, padded with zeros to the longest clip; or else log-mels, as
    `CLAP.encode_log_mels` takes them. For a probe's head alone, their features (batch, dim)."""
    lengths: Tensor
    """(batch,), samples before the padding; of a clip with views, all its samples."""
    views: Tensor | None = None
    """(long clips, view samples): under feature fusion, what stands for the long clips."""
    has_views: tuple[bool, ...] = ()
    """Which clips those are. The host needs it to split the batch."""
    clips: tuple[int, ...]
    """Each clip's index in its data set."""
    sources: Tensor | None = None
    """(batch,), the number of each training clip's source."""
    ids: Tensor | None = None
    """(batch, tokens), padded to the longest caption. Evaluation embeds captions apart."""
    mask: Tensor | None = None
    """(batch, tokens), False at padding."""
    caption_lengths: tuple[int, ...] = ()
    """What the mask says, for the host."""
    targets: Tensor | None = None
    """(batch, classes), for a probe, in place of captions."""
    stripes: Tensor | None = None
    """(batch, stripes, 4), for SpecAugment."""
    identities: Tensor | None = None
    """(batch, 2): numbers that are equal for equal clips, and for equal captions."""
    partner_offsets: Tensor | None = None
    """(batch,), under mixup: how many rows on in the global batch the other clip's caption is."""
    weights: Tensor | None = None
    """(batch,), under mixup: the share of each row's own clip."""
    teacher: "Batch | None" = None
    """The same pairs, as a teacher takes them. Micro-batches do not have it."""
    problems: tuple[str, ...] = ()
    """Why each clip that was replaced or left out could not be used."""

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

    def pin_memory(self) -> Self:
        """Called by the DataLoader, in a thread of its own."""
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def in_16_bits(self) -> Self:
        """For transport. Log-mels stay as they are."""
        if self.audio.ndim > 2:
            return self
        return self._map_audio(
            lambda x: (x * FULL_SCALE).round_().clamp_(-FULL_SCALE, FULL_SCALE - 1).short()
        )

    def in_floats(self) -> Self:
        """Undo `in_16_bits`, if that was done."""
        return (
            self._map_audio(lambda x: x / FULL_SCALE) if self.audio.dtype == torch.int16 else self
        )

    def _map_audio(self, function: Callable[[Tensor], Tensor]) -> Self:
        views = None if self.views is None else function(self.views)
        return replace(self, audio=function(self.audio), views=views)

    def _rows(self, rows: slice) -> Self:
        first, has_views = sum(self.has_views[: rows.start]), self.has_views[rows]
        views = None
        if self.views is not None and any(has_views):
            views = self.views[first : first + sum(has_views)]
        part = replace(self, teacher=None)._map(lambda tensor: tensor[rows])
        on_host: dict = {name: getattr(self, name)[rows] for name in ("clips", "caption_lengths")}
        return replace(part, views=views, has_views=has_views, **on_host)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        changed: dict = {name: function(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed, teacher=self.teacher and self.teacher._map(function))
