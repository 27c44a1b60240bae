"""`attend_in_windows` as one operator, which runs the kernel for its device."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor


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
