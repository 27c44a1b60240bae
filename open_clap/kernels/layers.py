"""Faster forms of a transformer's layers: attention, GELU, a folded norm and a plain product."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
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


# ---- Layers that only infer, in float32 on a CPU.


def only_infers(module: nn.Module, x: Tensor) -> bool:
    """Tell whether `module(x)` runs in float32 on a CPU, and nothing records how it is computed."""
    if torch.compiler.is_compiling() or module.training or not x.is_cpu:
        return False
    tensors = x, *module.parameters()
    if torch.is_autocast_enabled("cpu") or not all(map(_is_plain_float32, tensors)):
        return False
    if torch.is_grad_enabled() and any(one.requires_grad for one in tensors):
        return False
    # Tracers and the counter of FLOPs know only PyTorch's own operators.
    return not (torch.jit.is_tracing() or is_in_torch_dispatch_mode())


def _is_plain_float32(tensor: Tensor) -> bool:
    """Sharded and quantised tensors are subclasses, which do not hold their numbers."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32


def apply_linear(layer: Any, x: Tensor, with_bias: bool = True) -> Tensor:
    """Compute `layer(x)`, by oneDNN where that is faster and no gradient is needed.

    PyTorch gives float32 products to MKL, which takes twice as long on AMD's cores with AVX-512.
    """
    if only_infers(layer, x) and is_plain(layer, nn.Linear) and _prefers_onednn():
        return _onednn_linear(x, layer.weight, layer.bias if with_bias else None)
    return layer(x) if with_bias else F.linear(x, layer.weight)


def onednn_linears(module: nn.Module) -> AbstractContextManager[Any]:
    """Do as `apply_linear` within a module whose code is not ours, for the length of a block."""
    # A hook could bring a gradient into a module that is frozen.
    infers = not torch.is_grad_enabled() and only_infers(module, next(module.parameters()))
    return _OneDNNLinears() if infers and _prefers_onednn() else nullcontext()


class _OneDNNLinears(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_onednn_linear if func is F.linear and not kwargs else func)(*args, **kwargs or {})


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _prefers_onednn() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and torch.backends.mkldnn.is_available()


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Tell whether a layer can be bypassed: LoRA has not replaced it, and no hook waits on it."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    return type(module) is kind and not (hooks[0] or hooks[1] or hooks[2])
