"""Attention, by the fastest route for the device."""

import torch
from torch import Tensor
from torch.nn import functional as F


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
