"""Let Inductor run an MLP's activation within the matrix product before it, where that is faster.

An MLP's hidden layer is four times as wide as all else, and half of a Swin block's memory traffic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch._inductor.choices import InductorChoices
from torch._inductor.kernel.mm import mm_template
from torch._inductor.select_algorithm import ExternKernelChoice
from torch._inductor.virtualized import V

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
