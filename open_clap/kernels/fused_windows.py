"""Window attention as one kernel, and the check of all our kernels against plain PyTorch."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.kernels.layers import biased_gelu
from open_clap.kernels.windows import (
    TOKENS,
    WINDOW,
    WindowLayout,
    attend_in_windows,
    lay_out_windows,
)

# ---- `attend_in_windows` as one operator, which runs the kernel for its device.


@torch.library.custom_op("open_clap::attend_fused", mutates_args=())
def attend_fused(qkv: Tensor, bias: Tensor, members: Tensor, regions: Tensor) -> Tensor:
    """Attend within windows by one kernel.

    Keeps no scores for the backward pass, which computes them again.
    """
    return _run("forward", qkv, bias, members, regions)


@torch.library.custom_op("open_clap::attend_fused_backward", mutates_args=())
def _backward(
    qkv: Tensor, bias: Tensor, members: Tensor, regions: Tensor, of_result: Tensor
) -> tuple[Tensor, Tensor]:
    return _run("backward", qkv, bias, members, regions, of_result)


def _run(direction: str, qkv: Tensor, bias: Tensor, *rest: Tensor) -> Any:
    # Not every installation of torch has Triton.
    kernels = import_module(f"open_clap.kernels.windows_{'cpu' if qkv.is_cpu else 'triton'}")
    return getattr(kernels, direction)(*(one.contiguous() for one in (qkv, bias.float(), *rest)))


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


attend_fused.register_fake(lambda qkv, *_: qkv.new_empty(qkv[:, :, 0].shape))
_backward.register_fake(
    lambda qkv, bias, *_: (qkv.new_empty(qkv.shape), bias.new_empty(bias.shape))
)
attend_fused.register_autograd(
    lambda ctx, of_result: (*_backward(*ctx.saved_tensors, of_result), None, None),
    setup_context=_keep_inputs,
)


# ---- Compare the kernels with their references on this very device, before they are trusted.

# Of each result's largest value. Rounding takes about a third of it.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# These make 20 shifted windows, more than one program of the Triton kernel takes.
CLIPS, GRID = 5, 2 * WINDOW


@cache
@torch.inference_mode(False)
def check_kernels(device: torch.device, dtype: torch.dtype, heads: int, head_dim: int) -> None:
    """Build the kernels for one size of block. Raise unless results and gradients are right."""
    windows = WindowLayout(*(index.to(device) for index in lay_out_windows(GRID, WINDOW // 2)))
    random = torch.Generator().manual_seed(0)

    def compare(name: str, kernel: Callable, reference: Callable, *shapes: tuple[int, ...]) -> None:
        x, bias, incoming = (torch.randn(shape, generator=random).to(device) for shape in shapes)
        x, incoming = x.to(dtype), incoming.to(dtype)
        with torch.autocast(device.type, enabled=False):
            found = _with_gradients(kernel, x, bias, incoming)
            expected = _with_gradients(reference, x.float(), bias, incoming.float())
        for one, other in zip(found, expected, strict=True):
            if not bool((one - other).abs().max() <= TOLERANCES[dtype] * other.abs().max()):
                raise RuntimeError(f"the {name} kernel differs from its reference on this device")

    compare(
        "window attention",
        lambda qkv, bias: attend_fused(qkv, bias, windows.members, windows.regions),
        lambda qkv, bias: attend_in_windows(qkv, bias, windows),
        (CLIPS, GRID**2, 3, heads, head_dim),
        (heads, TOKENS, TOKENS),
        (CLIPS, GRID**2, heads, head_dim),
    )
    if device.type == "cpu":
        rows = CLIPS, 4 * heads * head_dim
        compare("GELU", biased_gelu, lambda x, bias: F.gelu(x + bias), rows, rows[1:], rows)


@torch.enable_grad()
def _with_gradients(function: Callable, x: Tensor, bias: Tensor, incoming: Tensor) -> list[Tensor]:
    inputs = x.detach().requires_grad_(), bias.detach().requires_grad_()
    result = function(*inputs)
    return [result.detach(), *torch.autograd.grad(result, inputs, incoming)]
