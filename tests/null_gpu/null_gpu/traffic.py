"""Count the bytes that kernels move, for `run --traffic`.

A kernel is taken to read each input and write each output once, with no help from a cache.
"""

from collections import Counter, defaultdict
from math import prod

import torch

from . import driver
from .operators import intercept, tensors_in, written
from .patching import after_import, around

moved = Counter()
"""The bytes so far, by kernel."""
_in_graphs = defaultdict(Counter)

# These do not read what they write.
OVERWRITING = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "normal_", "uniform_"}
# These read no more of their first argument than they return.
GATHERING = {"index_select", "gather", "index"}


def install():
    intercept(_count_operator)
    after_import("triton.runtime.jit", _watch_triton)
    after_import("torch._inductor.runtime.triton_heuristics", _watch_inductor)

    @around(torch.cuda.CUDAGraph, "capture_begin")
    def _(begin, graph, *args, **kwargs):
        begin(graph, *args, **kwargs)
        graph.moves = _in_graphs[driver.capture_id(torch.cuda.current_stream().cuda_stream)]

    @around(torch.cuda.CUDAGraph, "replay")
    def _(replay, graph):
        replay(graph)
        moved.update(graph.moves)


def size_of(value):
    """Add up the bytes of some tensors on the device. Those of a broadcast count once."""

    def elements(tensor):
        axes = [*zip(tensor.shape, tensor.stride(), strict=True)]
        span = 1 + sum((size - 1) * step for size, step in axes)
        return tensor.numel() and min(span, prod(size for size, step in axes if step))

    return sum(elements(one) * one.itemsize for one in tensors_in(value) if one.is_cuda)


def _add(name, size, stream):
    (_in_graphs[capture] if (capture := driver.capture_id(stream)) else moved)[name] += size


def _count_operator(operator, kernel, args, kwargs):
    result, stream = kernel()
    if stream is not None:
        name, targets = operator._opname, written(operator, args, kwargs)
        outputs = size_of(targets or result)
        if name == "_fused_adamw_" and kwargs.get("grad_scale") is None:
            # It writes the gradients only to unscale them.
            outputs -= size_of(args[1])
        if name in GATHERING:
            inputs = min(size_of(args[0]), outputs) + size_of(args[1:])
        else:
            inputs = size_of(args) - (size_of(args[0]) if name in OVERWRITING else 0)
        _add(name, inputs + outputs, stream)
    return result


def _watch_triton(jit):
    @around(jit.JITFunction, "run")
    def _(run, kernel, *args, **kwargs):
        _add(kernel.fn.__name__, size_of(args), torch.cuda.current_stream().cuda_stream)
        return run(kernel, *args, **kwargs)


def _watch_inductor(heuristics):
    @around(heuristics.CachingAutotuner, "run")
    def _(run, tuner, *args, stream, **kwargs):
        named = zip(tuner.fn.arg_names, args, strict=False)
        twice = [one for name, one in named if name.startswith("in_out_ptr")]
        _add(tuner.fn.__name__, size_of(args) + size_of(twice), stream)
        return run(tuner, *args, stream=stream, **kwargs)
