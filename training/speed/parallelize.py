"""Make a model ready to train on this rank: choose its speed-ups, and parallelize it."""

import logging
import os
import warnings
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from subprocess import SubprocessError
from typing import Any, get_args

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from open_clap.errors import InputError
from open_clap.io.cache import EVERYTHING, cache_folder, shared_cache
from open_clap.model import CLAP, Side
from open_clap.towers.base import Tower, towers_of
from open_clap.towers.fusion import Fusion
from open_clap.towers.swin import SwinBlock, use_kernels, why_no_kernels
from training.distributed.horovod import HorovodReplicated
from training.distributed.parallel import Parallel, Replicated, Sharded
from training.distributed.world import World
from training.optim.buffers import SharedBatchNorm, share_batch_norms
from training.optim.precision import Precision, mend_layer_norms
from training.settings.sections import HardwareConfig
from training.speed.graphs import GraphedForward
from training.speed.recorder import Headroom
from training.speed.shapes import PaddedForward
from training.speed.stand_in import Fallback, StandIn

log = logging.getLogger(__name__)

# ---- Compile the towers a part at a time: like blocks share their code, so it takes little time.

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


# ---- Choose the speed-ups that apply to a run and pay for themselves, and turn them on.

# Compiling takes a minute or two. It spares the recipe 16 GB a step, which is 5 ms at an H100's
# peak rate, and many small kernels.
PASSES_WORTH_COMPILING = 5000


class SpeedUps:
    """Chooses a run's kernels, compiling and CUDA graphs, and turns them on.

    A setting that is None is decided here. True insists, and False forbids.
    """

    def __init__(
        self,
        model: nn.Module,
        config: HardwareConfig,
        precision: Precision,
        passes: int,
        why_no_graphs: str | None = None,
    ) -> None:
        """Turn on all that goes inside the towers. The model must be on its device.

        Args:
            passes: this rank's steps, times its micro-batches, in the whole run. Not in what is
                left of it, so that a resume makes the same choice.
        """
        self._model, self._config, self._precision = model, config, precision
        self._reasons: dict[str, str | None] = {}
        """For each speed-up, why it is off."""
        if self._choose("kernels", config.kernels, self._why_no_kernels()):
            try:
                use_kernels(model, precision.dtype)
            except Exception as error:
                Fallback("kernels", bool(config.kernels)).give_up("our kernels", error)
                self._reasons["kernels"] = "they failed"
        self._compiles = self._choose("compiling", config.compile, self._why_no_compiling(passes))
        if self._compiles:
            compile_towers(model, Fallback("compile", bool(config.compile)))
        # Around the compiled code, within which dropout would keep a random state of its own.
        if config.grad_checkpointing:
            recompute_blocks(model)
        self._graphed: list[Tower] = []
        if why_no_graphs and config.cuda_graphs:
            raise InputError(f"--cuda-graphs cannot be used here: {why_no_graphs}")
        if self._choose("CUDA graphs", config.cuda_graphs, self._why_no_graphs() or why_no_graphs):
            self._graphed = [one for one in towers_of(model) if not self._why_no_graph(one)]

    @property
    def uses_graphs(self) -> bool:
        return bool(self._graphed)

    def wrap_towers(self, parallel: Parallel) -> None:
        """Turn on the rest, which needs to know where the gradients go, and say what was chosen."""
        on_gpu = self._precision.device.type == "cuda"
        # Under FSDP2 a pass is a collective, which a rank that runs out of memory cannot leave.
        warms_up, headroom = self._config.parallel != "fsdp", Headroom()
        for clap in (module for module in self._model.modules() if isinstance(module, CLAP)):
            for side in get_args(Side):
                is_graphed = (tower := getattr(clap, f"{side}_tower")) in self._graphed
                if is_graphed or (self._compiles and on_gpu):
                    padded = PaddedForward(clap, side, warms_up)
                if is_graphed:
                    fallback = Fallback("cuda_graphs", bool(self._config.cuda_graphs))
                    GraphedForward(padded, parallel, fallback, headroom)
                elif self._graphed:
                    self._reasons[f"graph of the {side} tower"] = self._why_no_graph(tower)
        chosen = ", ".join(name for name, reason in self._reasons.items() if not reason)
        others = [f"no {name} ({reason})" for name, reason in self._reasons.items() if reason]
        log.info("Speed-ups: %s", "; ".join(filter(None, [chosen, *others])))
        if self._compiles:
            log.info("The first step compiles the model, which can take minutes")

    def _choose(self, name: str, setting: bool | None, reason_against: str | None) -> bool:
        reasons = {None: reason_against, True: None, False: "turned off"}
        self._reasons[name] = reasons[setting]
        return not reasons[setting]

    def _why_no_kernels(self) -> str | None:
        device, dtype = self._precision.device, self._precision.dtype
        if not any(isinstance(module, SwinBlock) for module in self._model.modules()):
            return "they are for training HTS-AT"
        if device.type == "cuda" and dtype == torch.float32:
            return "in fp32 they cannot use the tensor cores"
        return why_no_kernels(device, dtype)

    def _why_no_compiling(self, passes: int) -> str | None:
        if self._precision.device.type != "cuda":
            return "it does not pay on a CPU"
        if not towers_of(self._model):
            return "no tower is trained"
        if not find_spec("triton"):
            return "Triton is not installed"
        if passes < PASSES_WORTH_COMPILING:
            return f"it pays from {PASSES_WORTH_COMPILING:,} passes, and this run has {passes:,}"
        return None

    def _why_no_graphs(self) -> str | None:
        if self._precision.device.type != "cuda":
            return "they need a GPU"
        if self._config.parallel == "fsdp":
            return "FSDP2 moves the weights"
        if self._config.grad_checkpointing:
            return "--grad-checkpointing reads the random state"
        reasons = [self._why_no_graph(tower) for tower in towers_of(self._model)]
        return next(iter(reasons), "no tower is trained") if all(reasons) else None

    def _why_no_graph(self, tower: Tower) -> str | None:
        if any(isinstance(module, SharedBatchNorm) for module in tower.modules()):
            return "--use-bn-sync talks to the other ranks within it"
        if not (tower.graphable or self._config.cuda_graphs):
            return f"{type(tower).__name__} does not say that it is graphable"
        return None


def recompute_blocks(model: nn.Module) -> None:
    """Keep only each block's input, and run the block again in the backward pass."""
    for tower in towers_of(model):
        for block in tower.blocks():
            # A wrapping module would change the parameters' names.
            vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)


# ---- Make a model ready to train on this rank, as the hardware settings say.


def parallelize(
    model: nn.Module,
    config: HardwareConfig,
    world: World,
    passes: int = 0,
    why_no_graphs: str | None = None,
) -> Parallel:
    """Move a model to its device, turn on its speed-ups, and wrap it in DDP, FSDP2 or Horovod.

    This may replace its parameters, so make the optimizers afterwards.

    Args:
        passes: how many the run has on this rank, which decides whether compiling pays.
        why_no_graphs: the task's reason against CUDA graphs, if it has one.
    """
    several, precision = world.size > 1, Precision(config.precision, world.device)
    plain = deepcopy(model).cpu() if several and config.parallel == "fsdp" else None
    model.to(world.device)
    if world.device.type == "cpu" and precision.dtype == torch.bfloat16:
        mend_layer_norms(model)
    if several and config.use_bn_sync:
        share_batch_norms(model, world)
    speed_ups = world.run_on_all_ranks(
        lambda: SpeedUps(model, config, precision, passes, why_no_graphs)
    )
    if not several:
        parallel = Parallel(model)
    elif plain is not None:
        blocks = [block for tower in towers_of(model) for block in tower.blocks()]
        parallel = Sharded(model, blocks, plain, world, precision.dtype)
    elif config.parallel == "horovod":
        parallel = HorovodReplicated(model, world)
    else:
        is_users = any(
            not type(one).__module__.startswith("open_clap.") for one in towers_of(model)
        )
        parallel = Replicated(model, speed_ups.uses_graphs, may_skip=is_users)
    speed_ups.wrap_towers(parallel)
    return parallel
