"""Compiling and data parallelism, applied from outside the model."""

from inspect import signature
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from open_clap.model import CLAP
from training.distributed.world import World

# HTS-AT's blocks share their code and have seven shapes, close to Dynamo's default limit of 8.
GRAPHS_PER_FUNCTION = 32


def compile_blocks(model: CLAP) -> None:
    """Compile block by block: like blocks share a graph, and DDP still overlaps its traffic."""
    torch._dynamo.config.recompile_limit = GRAPHS_PER_FUNCTION
    # Splitting graphs at DDP's buckets is for whole-model graphs.
    torch._dynamo.config.optimize_ddp = False
    for tower in (model.audio_tower, model.text_tower):
        for block in tower.blocks():
            block.compile(dynamic=not tower.fixed_length)


def replicate(model: nn.Module, world: World) -> nn.Module:
    """Return the model to call in training, whose backward pass averages gradients over ranks."""
    if world.size == 1:
        return model
    # Training never reads batch norm's running statistics, so they are shared only when needed.
    # The option's name depends on the version of torch.
    renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
