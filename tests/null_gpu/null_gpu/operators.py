"""See every ATen operator that reaches a CUDA kernel, in any thread.

This lies below autograd, autocast, DTensor and `torch.compile`, which all behave as on a real GPU.
A dispatch mode would change what they do.
"""

import warnings

import torch
from torch import Tensor

from . import driver

# These launch nothing, or nothing that the driver cannot do by itself.
LEFT_ALONE = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    "_local_scalar_dense",
}
# These have one kernel for all devices, which does launch.
SHARED = ["aten::copy_"]

_libraries = []


def intercept(handle):
    """Send each call to `handle(operator, kernel, args, kwargs)`, which returns its result.

    `kernel()` runs the real CUDA kernel, whose launches the driver only counts. It returns the
    result, and the stream if anything was launched and no other operator's kernel is the caller.
    """
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")]
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        for name in [*(one for one in names if has_kernel(one, "CUDA")), *SHARED]:
            if name[6:].partition(".")[0] not in LEFT_ALONE and name != "aten::pow.Scalar":
                library.impl(name[6:], _stand_in(name, handle), "CUDA", with_keyset=True)
        library.impl("pow.Scalar", _power_of_a_number, "CUDA")


def _power_of_a_number(base, exponents):
    """Torch's own marks a device tensor as a number, which then cannot be passed to Python."""
    return exponents.new_full((), base, dtype=torch.result_type(base, exponents)) ** exponents


def _stand_in(name, handle):
    real = torch.library.get_kernel(name, "CUDA")
    packet, _, overload = name[6:].partition(".")

    def stand_in(keys, *args, **kwargs):
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

        def kernel(muted=True):
            before, is_nested = driver.muted_launches(), driver.mute(True)
            driver.mute(muted or is_nested)
            try:
                result = real.call_boxed(keys, *_with_tensors(operator, args), **kwargs)
            finally:
                driver.mute(is_nested)
            launched = muted and not is_nested and driver.muted_launches() > before
            return result, (driver.muted_stream() or 0) if launched else None

        return handle(operator, kernel, args, kwargs)

    return stand_in


def _with_tensors(operator, args):
    """The 2 of `x + 2` comes to Python as a number, but the kernel takes a tensor of any value."""
    if not (numbers := wrapped_numbers(operator, args)):
        return args
    one = torch.ones((), dtype=torch.result_type(*args[:2]), device="cpu")
    return [one if place in numbers else given for place, given in enumerate(args)]


def wrapped_numbers(operator, args):
    """List the places of the numbers that are given for tensors."""
    kinds = [kind.type for kind in operator._schema.arguments]
    numbers = [at for at, one in enumerate(args[:2]) if isinstance(one, int | float | complex)]
    return [place for place in numbers if isinstance(kinds[place], torch.TensorType)]


def map_tensors(function, value):
    """Apply a function to the tensors within an operator's arguments or results."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_tensors(function, one) for one in value]
    if isinstance(value, dict):
        return {name: map_tensors(function, one) for name, one in value.items()}
    return value


def tensors_in(value):
    map_tensors((found := []).append, value)
    return found


def written(operator, args, kwargs):
    """List the tensors among the arguments that an operator's schema says it writes."""
    kinds = operator._schema.arguments
    given = dict(zip((kind.name for kind in kinds), args, strict=False)) | kwargs
    return tensors_in([given.get(kind.name) for kind in kinds if kind.is_write])
