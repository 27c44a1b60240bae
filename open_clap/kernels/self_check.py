"""Compare the kernels with their references on this very device, before they are trusted."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.kernels.fused_windows import attend_fused
from open_clap.kernels.gelu import biased_gelu
from open_clap.kernels.windows import TOKENS, WINDOW, Windows, attend_in_windows, lay_out_windows

# Of each result's largest value. Rounding takes about a third of it.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# These make 20 shifted windows, more than one program of the Triton kernel takes.
CLIPS, GRID = 5, 2 * WINDOW


@cache
@torch.inference_mode(False)
def check_kernels(device: torch.device, dtype: torch.dtype, heads: int, head_dim: int) -> None:
    """Build the kernels for one size of block. Raise unless results and gradients are right."""
    windows = Windows(*(index.to(device) for index in lay_out_windows(GRID, WINDOW // 2)))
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
