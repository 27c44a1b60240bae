"""Triton's kernels for `run --compute`: ours and Inductor's run in Triton's own interpreter."""

import os
from copy import copy

import numpy as np
import torch

from . import device, driver
from .bfloat16 import mend_bfloat16
from .cpu_kernels import attend, attend_backward
from .operators import map_tensors
from .patching import around

# Inductor masks no tail of a size that this divides, and Triton allows no larger tensor.
LARGEST_BLOCK, LARGEST_TILE = 4096, 1 << 20
LIBDEVICE = (
    *("erf", "exp", "log", "log10", "log1p", "sqrt", "rsqrt", "tanh"),
    *("sin", "cos", "floor", "pow", "fmod", "isnan", "isinf"),
)


def queue_kernels(interpreter):
    """Have each kernel run when its turn on the stream comes, on the device's own memory."""
    mend_bfloat16(interpreter)

    @around(interpreter.InterpretedFunction, "run")
    def _(run, kernel, *args, grid, warmup, **kwargs):
        if warmup or not any(isinstance(one, torch.Tensor) and one.is_cuda for one in args):
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        given = map_tensors(device.as_launched, (args, kwargs))
        formula = WINDOW_KERNELS.get(f"{kernel.fn.__module__}.{kernel.fn.__name__}")

        def job():
            args, kwargs = device.opened(given)
            if formula and not os.environ.get("NULL_GPU_INTERPRET_WINDOWS"):
                return formula(*args)
            with np.errstate(all="ignore"):
                return run(kernel, *args, grid=grid, warmup=False, **kwargs)

        stream = torch.cuda.current_stream().cuda_stream
        driver.count_launch(stream)
        return device.submit(stream, job)

    @around(interpreter, "_patch_lang_tensor")
    def _(patch, tensor, scope):
        """Triton 3.6 takes `int` of an array with one axis, which NumPy no longer allows."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    # The arguments are the device's memory already, and may overlap.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


def adapt_inductor(heuristics):
    """Give the interpreter what Inductor's kernels call, and blocks large enough to be quick."""
    from torch._inductor.runtime import triton_helpers as helpers

    for name in LIBDEVICE:
        setattr(helpers.libdevice, name, _on_tensors(getattr(torch, name)))
    helpers.max2 = lambda x, axis: _on_tensors(torch.amax)(x, dim=axis)
    helpers.min2 = lambda x, axis: _on_tensors(torch.amin)(x, dim=axis)
    helpers.any = lambda x, axis: _on_tensors(torch.any)(x, dim=axis)
    helpers.welford = _welford

    @around(heuristics.CachingAutotuner, "run")
    def _(run, tuner, *args, **kwargs):
        config = copy(tuner.configs[0])
        sizes = config.kwargs
        if sizes.keys() <= {"XBLOCK", "R0_BLOCK"} and "XBLOCK" in sizes:
            hints = tuner.size_hints
            row = sizes.get("R0_BLOCK") or 2 * hints.get("r0_", 1)
            config.kwargs = sizes | {"XBLOCK": min(LARGEST_BLOCK, LARGEST_TILE // row, hints["x"])}
        tuner.configs = [config]
        return run(tuner, *args, **kwargs)


def _on_tensors(function):
    """Make a function of torch's tensors into one of the interpreter's."""
    from triton.runtime.interpreter import TensorHandle, tl

    def call(x, *rest, **options):
        arrays = (one.handle.data if isinstance(one, tl.tensor) else one for one in (x, *rest))
        result = function(*map(torch.tensor, arrays), **options)
        dtype = tl.int1 if result.dtype == torch.bool else x.dtype.scalar
        kind = tl.block_type(dtype, [*result.shape]) if x.type.is_block() else dtype
        return tl.tensor(TensorHandle(result.numpy(), dtype), kind)

    return call


def _welford(mean, squares, weight, axis):
    """Join the running means and sums of squares along an axis."""
    add_up = _on_tensors(lambda x: x.sum(axis, keepdim=True))
    total = add_up(weight)
    overall = add_up(mean * weight) / total
    joined = add_up(squares + weight * (mean - overall) * (mean - overall))
    return tuple(_on_tensors(lambda x: x.squeeze(axis))(one) for one in (overall, joined, total))


# ---- Our window attention, which would take the interpreter half a minute in each step.


def _windows(tensor, members):
    """Turn (batch, tokens, heads, dim) into (batch, windows, heads, a window's tokens, dim)."""
    return tensor.float()[:, members].transpose(2, 3)


def _store(target, members, windows):
    target[:, members] = windows.transpose(2, 3).to(target.dtype)


def _inputs(qkv, bias, members, regions):
    seams = (regions[:, None, :, None] != regions[:, None, None]) * -100.0
    return *(_windows(part, members) for part in qkv.unbind(2)), bias + seams


def _forward(qkv, bias, members, regions, result, *_):
    _store(result, members, attend(*_inputs(qkv, bias, members, regions)))


def _backward(qkv, bias, members, regions, incoming, of_qkv, of_bias, *_):
    inputs = _inputs(qkv, bias, members, regions)
    *of_parts, of_scores = attend_backward(_windows(incoming, members), *inputs)
    for target, part in zip(of_qkv.unbind(2), of_parts, strict=True):
        _store(target, members, part)
    of_bias.zero_()[0] = of_scores.sum((0, 1))


WINDOW_KERNELS = {
    "open_clap.kernels.windows_triton.forward_kernel": _forward,
    "open_clap.kernels.windows_triton.backward_kernel": _backward,
}
