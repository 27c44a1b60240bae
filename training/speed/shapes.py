"""Pad a tower's inputs to one of a few shapes, and run every one of them in the first step.

Whatever is compiled or recorded for a shape is then ready before any batch needs it. The shapes
follow from the settings alone, so a resumed run pads, and so draws its dropout, as an unbroken one.
"""

from collections.abc import Callable
from contextlib import suppress
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.model import CLAP
from open_clap.towers.base import AudioInput, AudioTower, Tower, TowerOutput
from open_clap.towers.packing import WIDTH_STEP, round_up
from training.speed.stand_in import StandIn

# Each size is this much of the next, and the smallest a sixteenth of the largest.
RATIO, SIZES = 2**-0.5, 9
# With more than this, the device is busy for longer than the host, and padding would only cost.
MAX_TOKENS = 1 << 14
FRAMES_PER_TOKEN = 4

Forward = Callable[..., TowerOutput]


def use_few_shapes(tower: Tower, model: CLAP, plain: Forward, warms_up: bool) -> None:
    """Wrap the tower's `forward`. Inputs that fit none of the shapes go to `plain` instead."""
    if tower.fixed_length:
        return
    if tower.packs:
        tower.row_width = round_up(model.config.text_max_length, WIDTH_STEP)
        _PackedCaptions(tower, model, plain, warms_up)
    elif not isinstance(tower, AudioTower):
        _Captions(tower, model, plain, warms_up)
    elif tower.patch_frames:
        tower.row_width = ceil(model.config.front_end.clip_frames / tower.patch_frames)
        _PackedPatches(tower, model, plain, warms_up)
    elif tower.takes_log_mels:
        _Spectrograms(tower, model, plain, warms_up)


def ladder(most: int, step: int = 1, least: int = 1) -> list[int]:
    """Falling sizes from `most`, the others of which are multiples of `step`."""
    sizes = (round_up(ceil(most * RATIO**rung - 1e-6), step) for rung in range(SIZES))
    return sorted({min(max(size, least), most) for size in sizes}, reverse=True)


class _FewShapes(StandIn):
    """Stands in for a tower's `forward`. A subclass says which size varies, and how to set it."""

    def __init__(self, tower: Tower, model: CLAP, plain: Forward, warms_up: bool) -> None:
        super().__init__(tower)
        self._tower, self._model, self._plain, self._warms_up = tower, model, plain, warms_up
        self._weights = list(tower.parameters())
        self._sizes: dict[object, list[int]] = {}

    def __call__(self, *inputs: Any) -> TowerOutput:
        if not self._tower.training or not (shape := self._shape(*inputs)):
            return self._plain(*inputs)
        *fixed, size = shape
        case = *fixed, torch.is_grad_enabled(), sum(one.requires_grad for one in self._weights)
        if case not in self._sizes:
            self._sizes[case] = self._ladder(*fixed)
            if self._warms_up:
                self._warm_up(self._sizes[case], inputs)
        if not (fitting := [one for one in self._sizes[case] if one >= size]):
            return self._plain(*inputs)
        return self.replaced(*self._resized(fitting[-1], *inputs))

    def _warm_up(self, sizes: list[int], inputs: tuple[Any, ...]) -> None:
        """The largest comes first, so that the others find room in its memory."""
        gpus = [self._model.device] * (self._model.device.type == "cuda")
        for size in sizes:
            # A run whose batches never get that large may have no room for it.
            with torch.random.fork_rng(gpus), suppress(torch.OutOfMemoryError):
                self.replaced(*self._resized(size, *inputs))

    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        """The batch's rows, any other size that holds for many steps, and the one that varies."""
        raise NotImplementedError

    def _ladder(self, batch: int, *fixed: int) -> list[int]:
        raise NotImplementedError

    def _resized(self, size: int, *inputs: Any) -> tuple[Any, ...]:
        """Pad the inputs or, to warm up, cut them."""
        raise NotImplementedError


class _Captions(_FewShapes):
    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        return inputs[0].shape

    def _ladder(self, batch: int, *fixed: int) -> list[int]:
        widths = ladder(self._model.config.text_max_length, WIDTH_STEP)
        return [width for width in widths if batch * width <= MAX_TOKENS]

    def _resized(self, size: int, *inputs: Any) -> tuple[Any, ...]:
        ids, mask = inputs
        return _with_size(ids, 1, size, self._model.tokenizer.pad_id), _with_size(mask, 1, size)


class _PackedCaptions(_Captions):
    """A row holds the longest caption that there can be, so only the number of rows varies."""

    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        ids, _, *layout = inputs
        fits = layout and layout[0].shape[1] == self._tower.row_width
        return (len(ids), len(layout[0])) if fits else None

    def _ladder(self, batch: int, *fixed: int) -> list[int]:
        # Dynamo would compile a size of 1 apart.
        rows = ladder(batch, least=2)
        return [count for count in rows if count * (self._tower.row_width or 0) <= MAX_TOKENS]

    def _resized(self, size: int, *inputs: Any) -> tuple[Any, ...]:
        *captions, layout = inputs
        padded = super()._resized(self._model.config.text_max_length, *captions)
        return *padded, _with_size(layout, 0, size, -1)


class _Spectrograms(_FewShapes):
    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        return inputs[0].features.shape[:2]

    def _ladder(self, batch: int, *fixed: int) -> list[int]:
        config = self._model.config.front_end
        frames = ladder(config.frames(config.clip_samples + config.fft_samples), WIDTH_STEP)
        return [count for count in frames if batch * count <= FRAMES_PER_TOKEN * MAX_TOKENS]

    def _resized(self, size: int, *inputs: Any) -> tuple[AudioInput]:
        (audio,) = inputs
        return (audio._replace(features=_with_size(audio.features, 1, size)),)


class _PackedPatches(_FewShapes):
    """A row holds what a whole clip keeps, which changes once: when dropping ends."""

    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        (audio,) = inputs
        return None if audio.layout is None else (*audio.kept.shape, len(audio.layout))

    def _ladder(self, batch: int, *fixed: int) -> list[int]:
        return [count for count in ladder(batch, least=2) if count * fixed[0] <= MAX_TOKENS]

    def _resized(self, size: int, *inputs: Any) -> tuple[AudioInput]:
        (audio,) = inputs
        features = _with_size(audio.features, 1, self._model.config.front_end.clip_frames)
        return (audio._replace(features=features, layout=_with_size(audio.layout, 0, size, -1)),)


def _with_size(tensor: Tensor, axis: int, size: int, filler: int = 0) -> Tensor:
    later_axes = (0, 0) * (tensor.ndim - 1 - axis)
    return F.pad(tensor, (*later_axes, 0, size - tensor.shape[axis]), value=filler)
