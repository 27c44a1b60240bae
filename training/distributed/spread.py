"""Make a model ready to train on this rank, as the hardware settings say."""

from copy import deepcopy

from torch import nn

from open_clap.towers.swin import use_kernels
from training.distributed.batch_norm import share_batch_norms
from training.distributed.blocks import compile_blocks, recompute_blocks
from training.distributed.graphs import graph_towers
from training.distributed.horovod_parallel import HorovodReplicated
from training.distributed.parallel import Parallel, Replicated
from training.distributed.sharded import Sharded
from training.distributed.world import World
from training.settings.sections import HardwareConfig


def spread(model: nn.Module, config: HardwareConfig, world: World) -> Parallel:
    """Changes the model, and may replace its parameters: make the optimizers afterwards."""
    several = world.size > 1
    plain = deepcopy(model).cpu() if several and config.parallel == "fsdp" else None
    model.to(world.device)
    if several and config.use_bn_sync:
        share_batch_norms(model, world)
    if config.kernels:
        use_kernels(model)
    if config.grad_checkpointing:
        recompute_blocks(model)
    if config.compile:
        compile_blocks(model)
    if config.cuda_graphs:
        graph_towers(model)
    if not several:
        return Parallel(model)
    if plain is not None:
        return Sharded(model, plain, world)
    return HorovodReplicated(model, world) if config.parallel == "horovod" else Replicated(model)
