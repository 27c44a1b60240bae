"""Make a model ready to train on this rank, as the hardware settings say."""

from copy import deepcopy

import torch
from torch import nn

from open_clap.towers.base import towers_of
from training.distributed.horovod_parallel import HorovodReplicated
from training.distributed.parallel import Parallel, Replicated
from training.distributed.sharded import Sharded
from training.distributed.world import World
from training.optim.batch_norm import share_batch_norms
from training.optim.layer_norm import mend_layer_norms
from training.optim.precision import Precision
from training.settings.sections import HardwareConfig
from training.speed.choice import SpeedUps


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
    speed_ups = world.together(lambda: SpeedUps(model, config, precision, passes, why_no_graphs))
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
