"""Run a CUDA operator on the CPU: by its CPU kernel, or by a formula where only CUDA has one."""

import torch

from .operators import map_tensors, wrapped_numbers, written

aten = torch.ops.aten
NARROW = (torch.float16, torch.bfloat16)
# These only move values, or depend on the format itself.
AS_THEY_ARE = {"copy_", "_foreach_copy_", "fill_", "zero_", "cat", "nan_to_num", "nextafter"}


def run_on_cpu(operator, args, kwargs, outputs, place):
    """Write an operator's results into `outputs`. As on a GPU, 16 bits are computed in 32.

    Args:
        place: for a random operator, its generator's seed and offset.
    """
    name, targets = operator._opname, written(operator, args, kwargs)
    if name not in AS_THEY_ARE:
        args, kwargs = map_tensors(lambda x: x.float() if x.dtype in NARROW else x, (args, kwargs))
        if kwargs.get("dtype") in NARROW:
            kwargs["dtype"] = torch.float32
    changed = written(operator, args, kwargs)
    if name in FORMULAS:
        result = FORMULAS[name](*args, **kwargs, **({"place": place} if place else {}))
    elif place:
        result = operator(*args, **kwargs | {"generator": _generator(place)})
    else:
        chosen = operator.overloadpacket if wrapped_numbers(operator, args) else operator
        result = chosen(*args, **kwargs)
    results = result if isinstance(result, list | tuple) else [result]
    # What an operator both writes and returns is among its targets already.
    fresh = [] if targets and operator._schema.returns[:1] else zip(outputs, results, strict=False)
    for target, value in [*zip(targets, changed, strict=True), *fresh]:
        if target is not None and value is not None and target is not value:
            target.copy_(value)


def _generator(place):
    return torch.Generator().manual_seed(hash(tuple(place)) % 2**32)


def _kept(shape, chance, place):
    return torch.rand(shape, generator=_generator(place)) >= chance


def dropout(x, chance, train=True, *, place):
    kept = _kept(x.shape, chance, place)
    return x * kept / (1 - chance), kept


# ---- Attention


def _weights(query, key, bias, is_causal, scale):
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    # A row with nothing to attend to gives zeros.
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def attend(query, key, value, bias, chance=0.0, is_causal=False, scale=None, place=None):
    weights = _weights(query, key, bias, is_causal, scale or query.shape[-1] ** -0.5)
    return (dropout(weights, chance, place=place)[0] if chance else weights) @ value


def attend_backward(
    incoming, query, key, value, bias, chance=0.0, is_causal=False, scale=None, place=None
):
    """Compute the gradients of the query, key, value and scores."""
    scale = scale or query.shape[-1] ** -0.5
    weights = _weights(query, key, bias, is_causal, scale)
    factors = _kept(weights.shape, chance, place) / (1 - chance) if chance else 1
    of_weights = incoming @ value.mT * factors
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
    of_value = (weights * factors).mT @ incoming
    return of_scores @ key * scale, of_scores.mT @ query * scale, of_value, of_scores


def _signed(place):
    """A seed and an offset, as a kernel leaves them for its backward pass."""
    return torch.tensor([one - 2**64 * (one >= 2**63) for one in place])


def _unsigned(*tensors):
    return [number % 2**64 for one in tensors for number in one.flatten().tolist()]


def efficient_attention(q, k, v, bias, _, chance=0.0, is_causal=False, *, scale=None, place):
    return attend(q, k, v, bias, chance, is_causal, scale, place), None, *_signed(place)


def efficient_attention_backward(
    incoming, q, k, v, bias, _, __, seed, offset, chance, ___, is_causal=False, *, scale=None
):
    place = chance and _unsigned(seed, offset)
    return attend_backward(incoming, q, k, v, bias, chance, is_causal, scale, place)


def flash_attention(q, k, v, chance=0.0, is_causal=False, _=False, *, scale=None, place):
    attended = attend(q, k, v, None, chance, is_causal, scale, place)
    return attended, *[None] * 5, _signed(place).view(torch.uint64)


def flash_attention_backward(incoming, q, k, v, *rest, scale=None):
    *_, chance, is_causal, state, _ = rest
    place = chance and _unsigned(state)
    return attend_backward(incoming, q, k, v, None, chance, is_causal, scale, place)[:3]


# ---- cuDNN


def convolution(x, weight, padding, stride, dilation, groups, *_):
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)


def batch_norm_backward(x, incoming, weight, *statistics):
    *statistics, eps, _ = statistics
    return aten.native_batch_norm_backward(incoming, x, weight, *statistics, True, eps, [True] * 3)


def softmax_backward(operator):
    return lambda incoming, result, axis, _: operator(incoming, result, axis, incoming.dtype)


FORMULAS = {
    "native_dropout": dropout,
    # A CPU's running sum loses digits over millions of terms, and a GPU's tree does not.
    "_foreach_norm": lambda tensors, order=2, **_: [one.double().norm(order) for one in tensors],
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_flash_attention_backward": flash_attention_backward,
    "cudnn_convolution": convolution,
    "cudnn_batch_norm": aten.native_batch_norm,
    "cudnn_batch_norm_backward": batch_norm_backward,
    # A GPU's kernel keeps no buffer for its backward pass.
    "log_sigmoid_forward": lambda x: (torch.nn.functional.logsigmoid(x), None),
    "log_sigmoid_backward": lambda incoming, x, _: incoming * (-x).sigmoid(),
    "_softmax": lambda x, axis, _: x.softmax(axis),
    "_log_softmax": lambda x, axis, _: x.log_softmax(axis),
    "_softmax_backward_data": softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": softmax_backward(aten._log_softmax_backward_data),
}
