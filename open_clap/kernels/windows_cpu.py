"""Run the CPU's kernels for Swin's windows: attention alone, or a whole block that only infers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from open_clap.kernels.native import Kernel
from open_clap.kernels.windows import TOKENS, WindowLayout

# ---- `windows.cpp`. Tensors are contiguous, and shaped as in `attend_in_windows`.


def forward(qkv: Tensor, bias: Tensor, members: Tensor, regions: Tensor) -> Tensor:
    batch, tokens, _, heads, head_dim = qkv.shape
    result = qkv.new_empty(batch, tokens, heads, head_dim)
    tensors = qkv, bias.mT.contiguous(), members, regions, result
    _kernel(qkv).run("forward", *tensors, batch, len(members), heads)
    return result


def backward(
    qkv: Tensor, bias: Tensor, members: Tensor, regions: Tensor, of_result: Tensor
) -> tuple[Tensor, Tensor]:
    of_qkv, of_bias = torch.empty_like(qkv), bias.new_zeros(torch.get_num_threads(), *bias.shape)
    tensors = qkv, bias.mT.contiguous(), members, regions, of_result, of_qkv, of_bias
    _kernel(qkv).run("backward", *tensors, len(qkv), len(members), len(bias))
    return of_qkv, of_bias.sum(0).mT.contiguous()


def _kernel(qkv: Tensor) -> Kernel:
    return Kernel("windows.cpp", qkv.dtype, HEAD_DIM=qkv.shape[-1])


# ---- `block.cpp`.


def infer_block(x: Tensor, layers: Sequence[Any], bias: Tensor, windows: WindowLayout) -> Tensor:
    """Run a Swin block on x (batch, rows, columns, width), in float32 and with no gradient.

    Args:
        layers: attention's norm and its two linear layers, then those of the MLP.
        bias: (heads, TOKENS, TOKENS), added to the scores of every window.
    """
    x, width = x.contiguous(), x.shape[-1]
    tensors = [one.contiguous() for layer in layers for one in (layer.weight, layer.bias)]
    # The kernel trusts these, and would read beyond the tensors' ends.
    assert [len(one) for one in tensors[1::2]] == [width * n for n in (1, 3, 1, 1, 4, 1)]
    assert x.shape[1] * x.shape[2] == windows.members.numel()
    assert all(one.dtype == torch.float32 for one in (x, bias, *tensors))
    Kernel("block.cpp", x.dtype, HEAD_DIM=width // len(bias)).run(
        "forward",
        x,
        torch.tensor([one.data_ptr() for one in tensors]),
        x.new_tensor([layers[0].eps, layers[3].eps]),
        bias.mT.contiguous(),
        windows.members.contiguous(),
        windows.regions.contiguous(),
        x.new_empty(torch.get_num_threads(), 6 * width, TOKENS),
        result := torch.empty_like(x),
        *(len(x), len(windows.members), width),
    )
    return result
