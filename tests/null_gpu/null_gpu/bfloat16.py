"""bf16 for Triton's interpreter, with or without the null GPU."""

import numpy as np
import torch

from .patching import around


def mend_bfloat16(interpreter):
    """The interpreter holds bf16 as integers, which it multiplies as such and rounds towards 0."""
    tl, Handle, Builder = interpreter.tl, interpreter.TensorHandle, interpreter.InterpreterBuilder

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    @around(Builder, "cast_impl")
    def _(cast, builder, x, to):
        if to.scalar != tl.bfloat16:
            return cast(builder, widened(x), to)
        rounded = torch.from_numpy(widened(x).data.astype(np.float32)).bfloat16()
        return Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    @around(Builder, "create_dot")
    def _(dot, builder, one, other, *rest):
        return dot(builder, widened(one), widened(other), *rest)
