"""Compile the towers a part at a time: like blocks share their code, so it takes little time."""

import os
import warnings
from contextlib import nullcontext
from subprocess import SubprocessError
from typing import Any

import torch
from torch import nn

from open_clap.io.cache import EVERYTHING, cache_folder, shared_cache
from open_clap.towers.base import towers_of
from open_clap.towers.fusion import Fusion
from training.speed.stand_in import Fallback, StandIn

# HTS-AT's blocks are one function with four shapes. Micro-batches of two sizes, passes with and
# without gradients, and frozen layers each double that.
GRAPHS_PER_FUNCTION = 256
# Inductor's own random numbers differ between a pass with gradients and one without, so a replayed
# micro-batch would drop other units than its first pass did.
OPTIONS: dict[str, Any] = {"fallback_random": True}
# Padded strides would cost a copy of the spectrum before its matrix product.
OPTIONS["comprehensive_padding"] = False
# That fusion is only for inputs above some size, so a tower that meets both would compile twice.
FOR_ANY_SIZE = {**OPTIONS, "triton.mix_order_reduction": False}


def compile_towers(model: nn.Module, fallback: Fallback) -> None:
    """Have each part of the towers compiled in its first pass. Once one fails, nothing more is."""
    from torch._functorch import config as functorch_config
    from torch.fx.experimental import _config as shapes_config

    # The SLURM scripts have Inductor keep its files among our caches.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") == str(folder := cache_folder("compiled")):
        shared_cache(folder).note_added(0)
        shared_cache(folder).hold(EVERYTHING)
    limits = torch._dynamo.config
    limits.recompile_limit = limits.accumulated_recompile_limit = GRAPHS_PER_FUNCTION
    # Splitting graphs at DDP's buckets is for whole-model graphs.
    torch._dynamo.config.optimize_ddp = False
    # So that a backward pass that cannot be compiled fails while there is still a way back.
    functorch_config.force_non_lazy_backward_lowering = True
    # Sizes that are equal by chance in the first batch must not be taken for one size.
    shapes_config.use_duck_shape = False
    # The FFT stays with cuFFT, and float32 stays float32, both as intended.
    warnings.filterwarnings("ignore", "Torchinductor does not support .* complex|TensorFloat32")
    for tower in towers_of(model):
        fusions = [(one, "forward") for one in tower.modules() if isinstance(one, Fusion)]
        for module, method in [*tower.methods_to_compile(), *fusions]:
            _Compiled(module, method, not tower.fixed_length, fallback)


class _Compiled(StandIn):
    def __init__(self, module: nn.Module, method: str, dynamic: bool, fallback: Fallback) -> None:
        # It imports Inductor, which takes seconds.
        from training.speed.compile_check import checked_inductor

        super().__init__(module, method)
        options = FOR_ANY_SIZE if dynamic else OPTIONS
        self._compiled = torch.compile(
            self.replaced, backend=checked_inductor, dynamic=dynamic, options=options
        )
        self._fallback, self._has_run = fallback, False

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        # What has been compiled stays in use: checkpointing must recompute a block as it first ran.
        failed = self._fallback.failed
        if failed and not self._has_run:
            return self.replaced(*inputs, **options)
        try:
            with torch.compiler.set_stance("eager_on_recompile") if failed else nullcontext():
                result = self._compiled(*inputs, **options)
            self._has_run = True
            return result
        except torch.OutOfMemoryError:
            raise
        except (ImportError, OSError, RuntimeError, SubprocessError) as error:
            # If the fault is the model's own, this raises it.
            result = self.replaced(*inputs, **options)
            if not failed:
                self._fallback.give_up("compiling", error)
            return result
