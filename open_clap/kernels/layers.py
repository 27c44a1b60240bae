"""Faster forms of a transformer's layers: attention, GELU, a folded norm and a plain product."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from open_clap.kernels.native import Kernel

# ---- Attention, by the fastest route for the device.


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Scaled dot-product attention.

    Args:
        query, key, value: (batch, heads, tokens, head_dim), as is the result.
        bias: added to the scores (batch, heads, tokens, tokens), to which it must broadcast.
    """
    bias = bias.to(query.dtype)
    if query.is_cpu and query.dtype == torch.bfloat16 and query.requires_grad:
        # At our lengths, PyTorch's own CPU kernels take four times as long to train in bf16.
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3) + bias
        return scores.softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, bias)


# ---- `gelu(x + bias)` in one pass, on a CPU. On a GPU, compiling does as much.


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


# ---- A layer norm and the linear layer after it, rearranged to move fewer bytes in training.


def normed_linear(x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
    """Compute `linear(norm(x))` for x (..., width) with a bare norm and a product with no bias.

    The norm's weight and bias are folded into the matrix, so the norm can stay in x's 16 bits. A
    normalised row has a mean of 0, which leaves a direction free for the bias: 1 is added to the
    row, and each of the matrix's rows is shifted so that it adds up to its bias. One product then
    gives the gradients of all four parameters, with no further pass over the activations.
    """
    width, weight = x.shape[-1], linear.weight.float()
    with torch.autocast(x.device.type, enabled=False):
        scaled, bias = weight * norm.weight, (weight * norm.bias).sum(1, keepdim=True)
        bias = bias if linear.bias is None else bias + linear.bias[:, None]
        folded = scaled + (bias / width - scaled.mean(1, keepdim=True))
        rows = F.layer_norm(x, (width,), bias=x.new_ones(width), eps=norm.eps)
    return F.linear(rows, folded)


# ---- A linear layer that only infers, in float32 on a CPU.


def apply_linear(layer: Any, x: Tensor, with_bias: bool = True) -> Tensor:
    """Compute `layer(x)`, by oneDNN where that is faster and no gradient is needed.

    PyTorch gives float32 products to MKL, which takes twice as long on AMD's cores with AVX-512.
    """
    if not torch.compiler.is_compiling() and is_plain(layer, nn.Linear) and _only_infers(layer, x):
        bias = layer.bias if with_bias else None
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, bias, "none", [], "")
    return layer(x) if with_bias else F.linear(x, layer.weight)


def _only_infers(layer: nn.Linear, x: Tensor) -> bool:
    is_float32 = x.dtype == layer.weight.dtype == torch.float32
    if layer.training or not x.is_cpu or not is_float32 or torch.is_autocast_enabled("cpu"):
        return False
    if torch.is_grad_enabled() and any(one.requires_grad for one in (x, *layer.parameters())):
        return False
    # Tracers and the counter of FLOPs do not know the operator.
    if torch.jit.is_tracing() or is_in_torch_dispatch_mode():
        return False
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and torch.backends.mkldnn.is_available()


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Tell whether a layer can be bypassed: LoRA has not replaced it, and no hook waits on it."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    return type(module) is kind and not (hooks[0] or hooks[1] or hooks[2])
