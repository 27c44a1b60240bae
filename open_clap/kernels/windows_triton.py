"""Window attention for a GPU. Tensors are contiguous, and shaped as in `attend_in_windows`.

A program takes one head. It loads a window's tokens through the index, pads the head's channels
to a power of two, and keeps the scores in registers.
"""

# Triton reads a kernel's annotations itself, and has none for pointers.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from open_clap.kernels import windows as layout

TOKENS = tl.constexpr(layout.TOKENS)
MASKED = tl.constexpr(layout.MASKED)
# The backward pass sums this many windows' gradients of the bias before it stores one.
WINDOWS_PER_PROGRAM = tl.constexpr(16)


def forward(qkv: Tensor, bias: Tensor, members: Tensor, regions: Tensor) -> Tensor:
    batch, tokens, _, heads, head_dim = qkv.shape
    result = qkv.new_empty(batch, tokens, heads, head_dim)
    forward_kernel[(batch * len(members) * heads,)](
        qkv, bias, members, regions, result, len(members), heads, **constants(head_dim)
    )
    return result


def backward(
    qkv: Tensor, bias: Tensor, members: Tensor, regions: Tensor, of_result: Tensor
) -> tuple[Tensor, Tensor]:
    batch, _, _, heads, head_dim = qkv.shape
    total = batch * len(members)
    groups = triton.cdiv(total, WINDOWS_PER_PROGRAM.value)
    of_qkv, of_bias = torch.empty_like(qkv), bias.new_empty(groups, *bias.shape)
    tensors = qkv, bias, members, regions, of_result, of_qkv, of_bias
    backward_kernel[(groups * heads,)](*tensors, len(members), total, heads, **constants(head_dim))
    # No atomic additions, so the result repeats exactly.
    return of_qkv, of_bias.sum(0)


def constants(head_dim: int) -> dict[str, Any]:
    padded = max(16, triton.next_power_of_2(head_dim))
    return {"DIM": head_dim, "PADDED": padded, "SCALE": head_dim**-0.5}


# One binary then serves all stages and batches, and is the one that the self-check ran.
@triton.jit(do_not_specialize=["windows", "heads"])
def forward_kernel(
    qkv,
    bias,
    members,
    regions,
    result,
    windows,
    heads,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SCALE: tl.constexpr,
):
    # A window's heads share cache lines, so neighbouring programs take them.
    number, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    rows, region = _window(members, regions, number, windows)
    channels, real = head * DIM + tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED)[None, :] < DIM
    query, key, value = _load_parts(qkv + rows * (3 * heads * DIM) + channels, real, heads * DIM)
    weights = _weights(query, key, tl.load(bias + _square(head)), region, SCALE)
    attended = _dot(weights.to(value.dtype), value)
    tl.store(result + rows * (heads * DIM) + channels, attended.to(value.dtype), real)


@triton.jit(do_not_specialize=["windows", "total", "heads"])
def backward_kernel(
    qkv,
    bias,
    members,
    regions,
    of_result,
    of_qkv,
    of_bias,
    windows,
    total,
    heads,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SCALE: tl.constexpr,
):
    group, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    channels, real = head * DIM + tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED)[None, :] < DIM
    own_bias, summed = tl.load(bias + _square(head)), tl.zeros((TOKENS, TOKENS), tl.float32)
    for step in range(WINDOWS_PER_PROGRAM):
        number = group * WINDOWS_PER_PROGRAM + step
        # A window past the last reads zeros, and so adds nothing.
        valid = real & (number < total)
        rows, region = _window(members, regions, number, windows)
        places = rows * (3 * heads * DIM) + channels
        query, key, value = _load_parts(qkv + places, valid, heads * DIM)
        incoming = tl.load(of_result + rows * (heads * DIM) + channels, valid, other=0.0)

        weights = _weights(query, key, own_bias, region, SCALE)
        of_weights = _dot(incoming, tl.trans(value))
        of_scores = weights * (of_weights - tl.sum(weights * of_weights, 1)[:, None])
        summed += of_scores
        narrow = of_scores.to(key.dtype)
        of_query, of_key = _dot(narrow, key) * SCALE, _dot(tl.trans(narrow), query) * SCALE
        of_value = _dot(tl.trans(weights.to(key.dtype)), incoming)
        tl.store(of_qkv + places, of_query.to(key.dtype), valid)
        tl.store(of_qkv + places + heads * DIM, of_key.to(key.dtype), valid)
        tl.store(of_qkv + places + 2 * heads * DIM, of_value.to(key.dtype), valid)
    tl.store(of_bias + _square(tl.program_id(0).to(tl.int64)), summed)


@triton.jit
def _window(members, regions, number, windows):
    """The rows (TOKENS, 1) of the batch's window of this number, and their regions (TOKENS,)."""
    slots = number % windows * TOKENS + tl.arange(0, TOKENS)
    rows = (number // windows).to(tl.int64) * windows * TOKENS + tl.load(members + slots)
    return rows[:, None], tl.load(regions + slots).to(tl.int32)


@triton.jit
def _load_parts(queries, valid, width):
    query = tl.load(queries, valid, other=0.0)
    key = tl.load(queries + width, valid, other=0.0)
    return query, key, tl.load(queries + 2 * width, valid, other=0.0)


@triton.jit
def _weights(query, key, bias, region, SCALE: tl.constexpr):
    scores = _dot(query, tl.trans(key)) * SCALE + bias
    scores += tl.where(region[:, None] == region[None, :], 0.0, MASKED)
    powers = tl.exp(scores - tl.max(scores, 1)[:, None])
    return powers / tl.sum(powers, 1)[:, None]


@triton.jit
def _square(number):
    """The offsets of one of several (TOKENS, TOKENS) matrices."""
    return (number * TOKENS + tl.arange(0, TOKENS)[:, None]) * TOKENS + tl.arange(0, TOKENS)[
        None, :
    ]


@triton.jit
def _dot(one, other):
    """Multiply matrices without rounding float32 to TF32."""
    return tl.dot(one, other, input_precision="ieee")
