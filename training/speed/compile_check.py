"""Our backend for `torch.compile`: Inductor with fused epilogues, checked against plain PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor
from torch._inductor.choices import InductorChoices
from torch._inductor.kernel.mm import mm_template
from torch._inductor.select_algorithm import ExternKernelChoice
from torch._inductor.virtualized import V
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule

# ---- Let Inductor run an MLP's activation within the matrix product before it, where that is
# faster.
# An MLP's hidden layer is four times as wide as all else, and half of a Swin block's memory
# traffic.

# A smaller result stays in the GPU's cache.
MIN_ELEMENTS, EXPANSION = 1 << 24, 4
# Rows, columns and depth. Each of Inductor's twenty would take seconds to compile.
TILES = {(64, 128, 32), (128, 64, 32), (128, 128, 32), (128, 128, 64)}
OPTIONS: dict[str, Any] = {
    "max_autotune_gemm": True,
    "max_autotune_gemm_backends": "ATEN,TRITON",
    "max_epilogue_benchmarked_choices": len(TILES),
    "max_autotune_report_choices_stats": False,
    "autotune_num_choices_displayed": 0,
    "prologue_fusion": False,
}


@contextmanager
def fusing_epilogues(inputs: list[Any]) -> Iterator[dict[str, Any]]:
    """Yield the options to add for a graph with these inputs, which is compiled in the block."""
    tensors = [one for one in inputs if isinstance(one, Tensor)]
    is_fixed = not any(isinstance(one, torch.SymInt) for one in inputs)
    is_large = any(one.is_cuda and EXPANSION * one.numel() >= MIN_ELEMENTS for one in tensors)
    # What is chosen by the clock may differ after a resume.
    if is_fixed and is_large and not torch.are_deterministic_algorithms_enabled():
        with V.set_choices_handler(_Choices()):
            yield OPTIONS
    else:
        yield {}


class _Choices(InductorChoices):
    """Offers Inductor's Triton product for the products that widen fourfold, and cuBLAS for all.

    Inductor times each with its epilogue on this GPU, against cuBLAS and a kernel after it.
    """

    def _finalize_template_configs(self, *given: Any, **options: Any) -> Any:
        choices = super()._finalize_template_configs(*given, **options)
        usual = [one for one in choices if isinstance(one.template, ExternKernelChoice)][:1]
        if not (ours := [one for one in choices if one.template is mm_template]):
            return usual or choices
        rows, columns, depth = cast(Any, ours[0].inputs).mnk_hinted()
        if columns != EXPANSION * depth or rows * columns < MIN_ELEMENTS:
            return usual
        by_tile = {
            tuple(one.params.to_kwargs()[f"BLOCK_{axis}"] for axis in "MNK"): one for one in ours
        }
        return usual + [one for tile, one in by_tile.items() if tile in TILES]


# ---- Inductor, with each graph that it compiles checked once against plain PyTorch on this device.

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
