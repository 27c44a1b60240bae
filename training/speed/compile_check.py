"""Inductor, with each graph that it compiles checked once against plain PyTorch on this device."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule

from training.speed.epilogues import fusing_epilogues

# Compiled code rounds to 16 bits at other places. Some gradients are nothing but rounding, so each
# may also be off by a little of the largest.
TOLERANCE, OF_THE_LARGEST = 0.1, 0.02

Function = Callable[..., Sequence[Any]]


def checked_inductor(graph: GraphModule, examples: list[Any], options: dict[str, Any]) -> Function:
    """Compile a graph, as a backend of `torch.compile`.

    The first call of the result raises if outputs or gradients are wrong. Later ones then run the
    plain graph.
    """
    # Inductor rewrites the graph that it is given.
    plain = deepcopy(graph)
    with fusing_epilogues(examples) as more:
        compiled: Any = torch._inductor.compile(graph, examples, options | more)
    chosen: Function | None = None

    def call(*inputs: Any) -> Sequence[Any]:
        nonlocal chosen
        if chosen is None:
            chosen = compiled if _agree(compiled, plain, inputs) else plain
            if chosen is plain:
                raise RuntimeError("compiled code differs from plain PyTorch on this device")
        return chosen(*inputs)

    return call


def _agree(compiled: Function, plain: Function, inputs: Sequence[Any]) -> bool:
    found, expected = _trial(compiled, inputs, seed=0), _trial(plain, inputs, seed=0)
    # Dropout may pick other units once a tensor is laid out anew, which is as right as a new seed.
    redrawn = _trial(plain, inputs, seed=1)
    verdicts = []
    for group in zip(found, expected, redrawn, strict=True):
        if group[1]:
            sizes = torch.stack([one.norm() for one in group[1]])
            errors, spreads = (
                torch.stack(
                    [(one - other).norm() for one, other in zip(some, group[1], strict=True)]
                )
                for some in group[::2]
            )
            floor = OF_THE_LARGEST * sizes.nan_to_num(0, 0).max()
            slack = TOLERANCE * (sizes + floor) + 2 * spreads
            # A plain pass can overflow too, in float16.
            verdicts.append((errors <= slack) | ~slack.isfinite())
    return not verdicts or bool(torch.cat(verdicts).all())


def _trial(function: Function, inputs: Sequence[Any], seed: int) -> list[list[Tensor]]:
    """Run both passes on copies of the inputs, and return the outputs and the gradients."""
    copies = [_copy(one) if isinstance(one, Tensor) else one for one in inputs]
    tensors = [one for one in copies if isinstance(one, Tensor)]
    gpus, sources = {one.device for one in tensors if one.is_cuda}, _trained(tensors)
    # The hooks hide this pass from any checkpointing around it.
    with torch.random.fork_rng(gpus), saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        torch.manual_seed(seed)
        outputs = [one for one in function(*copies) if isinstance(one, Tensor)]
        gradients: Sequence[Tensor] = []
        if roots := _trained(outputs):
            torch.manual_seed(2)
            incoming = [torch.randn(x.shape, dtype=x.dtype, device=x.device) / 1000 for x in roots]
            with torch.autocast(roots[0].device.type, enabled=False):
                gradients = torch.autograd.grad(roots, sources, incoming, materialize_grads=True)
    return [[one.detach().float() for one in some] for some in (outputs, gradients)]


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor with its strides, which compiled code relies on even where they overlap."""
    span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided([1 + span if tensor.numel() else 0], [1]).clone()
    copy = memory.as_strided(tensor.shape, tensor.stride()).detach()
    return copy.requires_grad_(tensor.requires_grad)


def _trained(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [one for one in tensors if one.requires_grad]
