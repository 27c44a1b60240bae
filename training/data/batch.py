"""What the loader hands to the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    audio: Tensor
    """(batch, samples), float32, padded with zeros to the longest clip; or else log-mels, as
    `CLAP.encode_log_mels` takes them."""
    lengths: Tensor
    """(batch,), samples before the padding; of a clip with views, all its samples."""
    views: Tensor | None = None
    """(long clips, view samples): under feature fusion, what stands for the long clips."""
    clips: tuple[int, ...]
    """Each clip's index in its data set."""
    sources: Tensor | None = None
    """(batch,), the number of each training clip's source."""
    ids: Tensor | None = None
    """(batch, tokens), padded to the longest caption. Evaluation embeds captions apart."""
    mask: Tensor | None = None
    """(batch, tokens), False at padding."""
    stripes: Tensor | None = None
    """(batch, stripes, 4), for SpecAugment."""
    problems: tuple[str, ...] = ()
    """Why each clip that was replaced or left out could not be used."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def pin_memory(self) -> Self:
        """Called by the DataLoader, in a thread of its own."""
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        changed: dict = {name: function(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed)
