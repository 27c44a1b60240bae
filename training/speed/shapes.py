"""Pad a tower's inputs to one of a few shapes, and run every one of them in the first step.

Whatever is compiled or recorded for a shape is then ready before any batch needs it. The shapes
follow from the settings alone, so a resumed run pads, and so draws its dropout, as an unbroken one.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from math import ceil
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from open_clap.model import CLAP, Side
from open_clap.towers.base import AudioInput, AudioTower, Tower, TowerOutput
from open_clap.towers.packing import WIDTH_STEP, round_up
from training.optim.buffers import Buffers
from training.speed.stand_in import StandIn

log = logging.getLogger(__name__)

# Each size is this much of the next, and the smallest a sixteenth of the largest.
RATIO, SIZES = 2**-0.5, 9
# With more than this, the device is busy for longer than the host, and padding would only cost.
MAX_TOKENS = 1 << 14
FRAMES_PER_TOKEN = 4

Forward = Callable[..., TowerOutput]
Inputs = tuple[Any, ...]
"""A tower's arguments."""
Result = TypeVar("Result")


class PaddedForward(StandIn):
    """Stands in for a tower's `forward` in training, and pads its inputs to one of its `shapes`."""

    def __init__(self, model: CLAP, side: Side, warms_up: bool) -> None:
        self.tower: Tower = getattr(model, f"{side}_tower")
        super().__init__(self.tower)
        self.side, self.shapes, self._warms_up = side, _shapes_of(self.tower, model), warms_up
        self.device = model.device
        self._weights, self._has_warned = list(self.tower.parameters()), False
        self._cases: set[Hashable] = set()

    def __call__(self, *inputs: Any) -> TowerOutput:
        if not (self.tower.training and self.shapes.vary and (case := self.shapes.case(inputs))):
            return self.replaced(*inputs)
        case = case, torch.is_grad_enabled(), sum(one.requires_grad for one in self._weights)
        if self._warms_up and case not in self._cases:
            self._cases.add(case)
            # The largest comes first, so that the others find room in its memory.
            examples = [self.shapes.oversize(inputs), *self.shapes.examples(inputs)]
            for example in filter(None, examples):
                with self.rehearsing():
                    self.if_it_fits(partial(self._rehearse, example))
        return self.replaced(*(self.shapes.pad(inputs) or inputs))

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Leave the tower's buffers and the random state as they were before this block."""
        buffers = Buffers(self.tower.modules())
        before = buffers.snapshot()
        try:
            with torch.random.fork_rng([self.device] * (self.device.type == "cuda")):
                yield
        finally:
            buffers.restore(before)

    def if_it_fits(self, work: Callable[[], Result]) -> Result | None:
        """Try a shape ahead of time. If memory runs out, warn and return None.

        The run goes on, since its batches may never get that large.
        """
        try:
            return work()
        except torch.OutOfMemoryError:
            if not self.shapes.vary:
                raise
        if not self._has_warned:
            self._has_warned, items = True, "captions" if self.side == "text" else "clips"
            log.warning(
                f"a batch of the longest {items} that the settings allow would not fit in the "
                "GPU's memory; a smaller --micro-batch-size makes room for one",
                extra={"any_rank": True},
            )
        return None

    def _rehearse(self, example: Inputs) -> None:
        pooled = self.replaced(*example).pooled
        if pooled.requires_grad:
            trained = [one for one in self._weights if one.requires_grad]
            with torch.autocast(pooled.device.type, enabled=False):
                torch.autograd.grad(pooled.sum(), trained, allow_unused=True)


def signature(inputs: Inputs) -> Hashable:
    """Return what tells inputs apart that cannot share a graph."""
    return tuple(None if one is None else (one.shape, one.dtype) for one in tree_leaves(inputs))


@cache
def ladder(most: int, step: int = 1, least: int = 1) -> list[int]:
    """Falling sizes from `most`, the others of which are multiples of `step`."""
    sizes = (round_up(ceil(most * RATIO**rung - 1e-6), step) for rung in range(SIZES))
    return sorted({min(max(size, least), most) for size in sizes}, reverse=True)


class Shapes:
    """The shapes that a tower is to meet. In this base class, they are just those that come."""

    vary = False
    """Whether one size changes from batch to batch, and so is padded."""

    def case(self, inputs: Inputs) -> Hashable:
        """Return the sizes that hold for many steps, or None for inputs that run as they are."""
        return signature(inputs)

    def pad(self, inputs: Inputs) -> Inputs | None:
        """Pad inputs to the next of their case's shapes, or return None if there is none."""
        return inputs

    def examples(self, inputs: Inputs) -> list[Inputs]:
        """Pad or cut inputs to each of their case's shapes, from the largest down."""
        return [inputs]

    def oversize(self, inputs: Inputs) -> Inputs | None:
        """Pad inputs to the most that their case allows, if that is beyond all its shapes."""
        return None


class _Ladder(Shapes):
    """A subclass says which size varies, how far, and how to set it."""

    vary = True

    def __init__(self, tower: Tower, model: CLAP) -> None:
        self._tower, self._model = tower, model

    def case(self, inputs: Inputs) -> Hashable:
        return (shape := self._shape(*inputs)) and shape[:-1]

    def pad(self, inputs: Inputs) -> Inputs | None:
        if not (shape := self._shape(*inputs)):
            return None
        fitting = [size for size in self._sizes(inputs)[0] if size >= shape[-1]]
        return self._resized(fitting[-1], *inputs) if fitting else None

    def examples(self, inputs: Inputs) -> list[Inputs]:
        return [self._resized(size, *inputs) for size in self._sizes(inputs)[0]]

    def oversize(self, inputs: Inputs) -> Inputs | None:
        sizes, most = self._sizes(inputs)
        return None if most in sizes else self._resized(most, *inputs)

    def _sizes(self, inputs: Inputs) -> tuple[list[int], int]:
        """Return the sizes that are padded to, and the largest that there can be."""
        sizes, tokens = self._ladder(*(self._shape(*inputs) or ())[:-1])
        return [size for size in sizes if size * tokens <= MAX_TOKENS], sizes[0]

    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        """The batch's rows, any other size that holds for many steps, and the one that varies."""
        raise NotImplementedError

    def _ladder(self, batch: int, *fixed: int) -> tuple[list[int], float]:
        """Return the falling sizes, and the batch's tokens for each unit of a size."""
        raise NotImplementedError

    def _resized(self, size: int, *inputs: Any) -> Inputs:
        """Pad the inputs or, to warm up, cut them."""
        raise NotImplementedError


class _Captions(_Ladder):
    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        return inputs[0].shape

    def _ladder(self, batch: int, *fixed: int) -> tuple[list[int], float]:
        return ladder(self._model.config.text_max_length, WIDTH_STEP), batch

    def _resized(self, size: int, *inputs: Any) -> Inputs:
        ids, mask = inputs
        return _with_size(ids, 1, size, self._model.tokenizer.pad_id), _with_size(mask, 1, size)


class _PackedCaptions(_Captions):
    """A row holds the longest caption that there can be, so only the number of rows varies."""

    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        ids, _, *layout = inputs
        fits = layout and layout[0].shape[1] == self._tower.row_width
        return (len(ids), len(layout[0])) if fits else None

    def _ladder(self, batch: int, *fixed: int) -> tuple[list[int], float]:
        # Dynamo would compile a size of 1 apart.
        return ladder(batch, least=2), self._tower.row_width or 0

    def _resized(self, size: int, *inputs: Any) -> Inputs:
        *captions, layout = inputs
        padded = super()._resized(self._model.config.text_max_length, *captions)
        return *padded, _with_size(layout, 0, size, -1)


class _Spectrograms(_Ladder):
    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        return inputs[0].features.shape[:2]

    def _ladder(self, batch: int, *fixed: int) -> tuple[list[int], float]:
        config = self._model.config.front_end
        frames = ladder(config.frames(config.clip_samples + config.fft_samples), WIDTH_STEP)
        return frames, batch / FRAMES_PER_TOKEN

    def _resized(self, size: int, *inputs: Any) -> tuple[AudioInput]:
        (audio,) = inputs
        return (audio._replace(features=_with_size(audio.features, 1, size)),)


class _PackedPatches(_Ladder):
    """A row holds what a whole clip keeps, which changes once: when dropping ends."""

    def _shape(self, *inputs: Any) -> tuple[int, ...] | None:
        (audio,) = inputs
        return None if audio.layout is None else (*audio.kept.shape, len(audio.layout))

    def _ladder(self, batch: int, *fixed: int) -> tuple[list[int], float]:
        return ladder(batch, least=2), fixed[0]

    def _resized(self, size: int, *inputs: Any) -> tuple[AudioInput]:
        (audio,) = inputs
        features = _with_size(audio.features, 1, self._model.config.front_end.clip_frames)
        return (audio._replace(features=features, layout=_with_size(audio.layout, 0, size, -1)),)


def _shapes_of(tower: Tower, model: CLAP) -> Shapes:
    """Choose a tower's shapes and, if it packs, fix the width of its rows."""
    if tower.fixed_length:
        return Shapes()
    if tower.packs:
        tower.row_width = round_up(model.config.text_max_length, WIDTH_STEP)
        return _PackedCaptions(tower, model)
    if not isinstance(tower, AudioTower):
        return _Captions(tower, model)
    if tower.patch_frames:
        tower.row_width = ceil(model.config.front_end.clip_frames / tower.patch_frames)
        return _PackedPatches(tower, model)
    return _Spectrograms(tower, model) if tower.takes_log_mels else Shapes()


def _with_size(tensor: Tensor, axis: int, size: int, filler: int = 0) -> Tensor:
    later_axes = (0, 0) * (tensor.ndim - 1 - axis)
    return F.pad(tensor, (*later_axes, 0, size - tensor.shape[axis]), value=filler)
