"""Swin's layers: attention within shifted windows, and patch merging.

Tokens stay on their square grid throughout, as (batch, rows, columns, dim).
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.errors import InputError
from open_clap.kernels.fused_windows import TOLERANCES, attend_fused, check_kernels
from open_clap.kernels.layers import (
    apply_linear,
    biased_gelu,
    is_plain,
    normed_linear,
    only_infers,
)
from open_clap.kernels.windows import WINDOW, WindowLayout, attend_in_windows, lay_out_windows
from open_clap.kernels.windows_cpu import infer_block
from open_clap.towers.transformer import mlp


class SwinBlock(nn.Module):
    kernels = False
    """Whether to run our own kernels in place of PyTorch's."""

    def __init__(self, width: int, heads: int, grid: int, shift: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = WindowAttention(width, heads, grid, shift)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = mlp(width)

    def forward(self, x: Tensor, branch_scales: Tensor, mask: Tensor | None = None) -> Tensor:
        """Apply both branches, each scaled per clip by its row of `branch_scales` (2, batch).

        Args:
            mask: (a window's tokens, a window's tokens), added to the scores of attention.
        """
        if self.kernels and only_infers(self, x) and self._is_plain() and branch_scales.eq(1).all():
            return self._infer(x, mask)
        x = _add_branch(x, lambda rows: self._attend(rows, mask), branch_scales[0])
        scales, last = branch_scales[1], cast(nn.Linear, self.mlp[2])
        if (
            self.kernels
            and x.is_cuda
            and torch.compiler.is_compiling()
            and is_plain(last, nn.Linear)
        ):
            # Within GELU's kernel the scales cost nothing, and the gradient needs no scaled copy.
            hidden, scales = self._hidden(x), scales[:, None, None, None]
            branch = F.linear((hidden * scales).to(hidden.dtype), last.weight)
            return x + branch + (scales * last.bias).to(x.dtype)
        return _add_branch(x, lambda rows: apply_linear(last, self._hidden(rows)), scales)

    def _infer(self, x: Tensor, mask: Tensor | None) -> Tensor:
        attention = self.attention
        layers = self.attention_norm, attention.qkv, attention.out, self.mlp_norm, *self.mlp[::2]
        return infer_block(x, layers, attention.score_bias(mask), attention.windows)

    def _is_plain(self) -> bool:
        """Tell whether `_infer` may bypass all of the block's layers."""
        _, *parts = self.modules()
        attention = nn.LayerNorm, WindowAttention, nn.Linear, nn.Linear
        kinds = *attention, nn.LayerNorm, nn.Sequential, nn.Linear, nn.GELU, nn.Linear
        return len(parts) == len(kinds) and all(map(is_plain, parts, kinds))

    def _attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        qkv = _project(x, self.attention_norm, self.attention.qkv, self.kernels)
        return self.attention(qkv, self.kernels, mask)

    def _hidden(self, x: Tensor) -> Tensor:
        first: Any = self.mlp[0]
        if self.kernels and x.is_cpu and is_plain(first, nn.Linear):
            return biased_gelu(apply_linear(first, self.mlp_norm(x), with_bias=False), first.bias)
        return self.mlp[1](_project(x, self.mlp_norm, first, self.kernels))


class WindowAttention(nn.Module):
    offset_index: Tensor
    members: Tensor
    places: Tensor
    regions: Tensor

    def __init__(self, width: int, heads: int, grid: int, shift: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.position_bias = nn.Parameter(torch.empty((2 * WINDOW - 1) ** 2, heads))
        nn.init.trunc_normal_(self.position_bias, std=0.02)
        self.register_buffer("offset_index", _offset_index(), persistent=False)
        for name, index in lay_out_windows(grid, shift)._asdict().items():
            self.register_buffer(name, index, persistent=False)

    @property
    def windows(self) -> WindowLayout:
        return WindowLayout(self.members, self.places, self.regions)

    def score_bias(self, mask: Tensor | None) -> Tensor:
        """Make what is added to every window's scores: (heads, its tokens, its tokens)."""
        bias = self.position_bias.float().index_select(0, self.offset_index.flatten()).T
        bias = bias.unflatten(1, self.offset_index.shape)
        return bias if mask is None else bias + mask

    def forward(self, projected: Tensor, fused: bool = False, mask: Tensor | None = None) -> Tensor:
        """Attend, given what `qkv` made of the grid: (batch, rows, columns, 3 * dim)."""
        qkv = projected.flatten(1, 2).unflatten(2, (3, self.heads, -1))
        bias = self.score_bias(mask)
        if fused:
            attended = attend_fused(qkv, bias, self.members, self.regions)
        else:
            attended = attend_in_windows(qkv, bias, self.windows)
        return apply_linear(self.out, attended.flatten(2).unflatten(1, projected.shape[1:3]))


class PatchMerging(nn.Module):
    """Halve the grid and double the channels."""

    kernels = False

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, grid, _, dim = x.shape
        squares = x.reshape(batch, grid // 2, 2, grid // 2, 2, dim)
        # A square's four tokens are joined column by column.
        joined = squares.permute(0, 1, 3, 4, 2, 5).flatten(3)
        return _project(joined, self.norm, self.reduction, self.kernels).to(x.dtype)


def use_kernels(model: nn.Module, dtype: torch.dtype = torch.float32) -> None:
    """Run a model's Swin blocks on our own kernels: Triton's on a GPU, or C++ on a CPU.

    They are first built and checked, for the model's device and for activations in `dtype`. If
    that fails, the model stays as it was.
    """
    blocks = [module for module in model.modules() if isinstance(module, SwinBlock)]
    if not blocks:
        raise InputError("--kernels has no effect on this audio tower: it is for HTS-AT")
    device = blocks[0].attention.position_bias.device
    if reason := why_no_kernels(device, dtype):
        raise InputError(f"--kernels cannot be used here: {reason}")
    for attention in (block.attention for block in blocks):
        check_kernels(device, dtype, attention.heads, attention.out.in_features // attention.heads)
    if device.type == "cpu" and dtype == torch.float32:
        _check_block(blocks[0].attention.out.in_features // blocks[0].attention.heads)
    for module in model.modules():
        if isinstance(module, SwinBlock | PatchMerging):
            module.kernels = True


@cache
@torch.no_grad()
def _check_block(head_dim: int) -> None:
    """Build the kernel of a whole block, and raise unless it gives what PyTorch does."""
    with torch.random.fork_rng(devices=()), torch.autocast("cpu", enabled=False):
        block = SwinBlock(2 * head_dim, 2, 2 * WINDOW, WINDOW // 2)
        x = torch.randn(2, 2 * WINDOW, 2 * WINDOW, 2 * head_dim)
        found, expected = block._infer(x, None), block(x, torch.ones(2, 2))
    if not (found - expected).abs().max() <= TOLERANCES[x.dtype] * expected.abs().max():
        raise RuntimeError("the Swin block's kernel differs from its reference on this device")


def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cpu":
        return "on a CPU they need bf16 or fp32" if dtype == torch.float16 else None
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "they need a GPU of compute capability 8.0, such as an A100, or later"
    return None if find_spec("triton") else "Triton is not installed"


def _project(x: Tensor, norm: Any, linear: Any, kernels: bool) -> Tensor:
    """Compute `linear(norm(x))`."""
    if kernels and x.is_cuda and is_plain(norm, nn.LayerNorm) and is_plain(linear, nn.Linear):
        return normed_linear(x, norm, linear)
    return apply_linear(linear, norm(x))


def _add_branch(x: Tensor, branch: Callable[[Tensor], Tensor], scales: Tensor) -> Tensor:
    """Add `branch(x)` times `scales` (batch,), which are all the same or else 0."""
    # Only a CPU can see which clips drop the branch, and leave them out, without waiting.
    if not x.is_cpu or torch.compiler.is_compiling() or not scales.any():
        return torch.addcmul(x, scales.to(x.dtype)[:, None, None, None], branch(x))
    (kept,), scale = scales.nonzero(as_tuple=True), scales.max().item()
    if len(kept) == len(x):
        return x.add(branch(x), alpha=scale)
    return x.index_add(0, kept, branch(x.index_select(0, kept)).to(x.dtype), alpha=scale)


def _offset_index() -> Tensor:
    """For each query and key of a window, the bias row of their offset: (tokens, tokens)."""
    places = torch.cartesian_prod(torch.arange(WINDOW), torch.arange(WINDOW))
    rows, columns = (places[:, None] - places[None] + WINDOW - 1).unbind(2)
    return rows * (2 * WINDOW - 1) + columns
