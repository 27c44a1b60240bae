"""A layer norm and the linear layer after it, rearranged to move fewer bytes in training."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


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


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Tell whether a layer can be bypassed: LoRA has not replaced it, and no hook waits on it."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    return type(module) is kind and not (hooks[0] or hooks[1] or hooks[2])
