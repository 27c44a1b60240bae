"""Run `windows.cpp`. Tensors are contiguous, and shaped as in `attend_in_windows`."""

import torch
from torch import Tensor

from open_clap.kernels.native import Kernel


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
