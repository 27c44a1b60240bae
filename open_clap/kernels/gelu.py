"""`gelu(x + bias)` in one pass, on a CPU. On a GPU, compiling does as much."""

from typing import Any

import torch
from torch import Tensor

from open_clap.kernels.native import Kernel


@torch.library.custom_op("open_clap::biased_gelu", mutates_args=(), device_types="cpu")
def biased_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """Add a bias and apply GELU, in one pass.

    x is (..., width), with a width that is a multiple of 16; the bias (width,) is float32.
    """
    x, bias = x.contiguous(), bias.contiguous()
    result = torch.empty_like(x)
    Kernel("gelu.cpp", x.dtype).run("forward", x, bias, result, *_rows_and_width(x, bias))
    return result


@torch.library.custom_op("open_clap::biased_gelu_backward", mutates_args=(), device_types="cpu")
def _backward(x: Tensor, bias: Tensor, of_result: Tensor) -> tuple[Tensor, Tensor]:
    x, bias, of_result = x.contiguous(), bias.contiguous(), of_result.contiguous()
    of_x, of_bias = torch.empty_like(x), bias.new_zeros(torch.get_num_threads(), len(bias))
    sizes = _rows_and_width(x, bias)
    Kernel("gelu.cpp", x.dtype).run("backward", x, bias, of_result, of_x, of_bias, *sizes)
    return of_x, of_bias.sum(0)


def _rows_and_width(x: Tensor, bias: Tensor) -> tuple[int, int]:
    (width,) = bias.shape
    assert x.shape[-1] == width and width % 16 == 0 and bias.dtype == torch.float32
    return x.numel() // width, width


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


biased_gelu.register_fake(lambda x, bias: x.new_empty(x.shape))
_backward.register_fake(lambda x, bias, _: (x.new_empty(x.shape), bias.new_empty(bias.shape)))
biased_gelu.register_autograd(
    lambda ctx, of_result: _backward(*ctx.saved_tensors, of_result), setup_context=_keep_inputs
)
