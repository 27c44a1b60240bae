"""Attention within Swin's windows: the layout of the windows, and the plain reference.

Every form reads the tokens where they lie, through an index that stands for the roll and the
partition, and returns its results in the same places.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_clap.kernels.layers import attend

WINDOW = 8
TOKENS = WINDOW * WINDOW
# Published weights were trained with this in place of minus infinity.
MASKED = -100.0


class WindowLayout(NamedTuple):
    members: Tensor
    """(windows, TOKENS): each window's tokens, by their place in the grid, row by row."""
    places: Tensor
    """(tokens,): the inverse, where each token stands in `members`."""
    regions: Tensor
    """(windows, TOKENS): tokens that only the roll made neighbours differ in this."""

    def seam_mask(self) -> Tensor:
        """Make the mask (windows, 1, TOKENS, TOKENS) that is added to the scores."""
        return (self.regions[:, None, :, None] != self.regions[:, None, None]) * MASKED


def lay_out_windows(grid: int, shift: int) -> WindowLayout:
    """Lay out the windows of a square grid that is rolled back by `shift` along both axes."""

    def partition(values: Tensor) -> Tensor:
        side = grid // WINDOW
        return values.view(side, WINDOW, side, WINDOW).transpose(1, 2).reshape(-1, TOKENS)

    members = partition(torch.arange(grid * grid).view(grid, grid).roll((-shift, -shift), (0, 1)))
    wrapped = torch.arange(grid) >= grid - shift
    return WindowLayout(
        members, members.flatten().argsort(), partition(2 * wrapped[:, None] + wrapped)
    )


def attend_in_windows(qkv: Tensor, bias: Tensor, windows: WindowLayout) -> Tensor:
    """Let each token attend to its window.

    Args:
        qkv: (batch, tokens, 3, heads, head_dim): queries, keys and values.
        bias: (heads, TOKENS, TOKENS), float32, added to the scores of every window.

    Returns:
        (batch, tokens, heads, head_dim).
    """
    members = windows.members.flatten()
    parts = _permuted(qkv, members, windows.places).unflatten(1, (-1, TOKENS))
    # Windows count as further heads, so that one bias serves the whole batch:
    # each of the three is (batch, windows * heads, TOKENS, head_dim).
    query, key, value = (part.transpose(2, 3).flatten(1, 2) for part in parts.unbind(3))
    biases = (bias + windows.seam_mask()).flatten(0, 1)[None].contiguous()
    attended = attend(query, key, value, biases).unflatten(1, (-1, len(bias)))
    return _permuted(attended.transpose(2, 3).flatten(1, 2), windows.places, members)


def _permuted(tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Reorder axis 1. The gradient goes back by the inverse, and not by atomic additions."""
    if not tokens.requires_grad or torch.jit.is_tracing():
        return tokens.index_select(1, order)
    return _Permute.apply(tokens, order, inverse)


class _Permute(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        return tokens.index_select(1, order)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(1, *context.saved_tensors), None, None
