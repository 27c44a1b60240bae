"""What is done to the towers' blocks from outside: compiling, and recomputing activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from open_clap.towers.base import Tower
from open_clap.towers.fusion import Fusion

# HTS-AT's blocks share their code and have seven shapes, close to Dynamo's default limit of 8.
GRAPHS_PER_FUNCTION = 32


def towers_of(model: nn.Module) -> list[Tower]:
    return [module for module in model.modules() if isinstance(module, Tower)]


def compile_blocks(model: nn.Module) -> None:
    """Compile block by block: like blocks share a graph, and DDP still overlaps its traffic."""
    torch._dynamo.config.recompile_limit = GRAPHS_PER_FUNCTION
    # Splitting graphs at DDP's buckets is for whole-model graphs.
    torch._dynamo.config.optimize_ddp = False
    for tower in towers_of(model):
        fusions = [module for module in tower.modules() if isinstance(module, Fusion)]
        for block in [*tower.blocks(), *fusions]:
            block.compile(dynamic=not tower.fixed_length)


def recompute_blocks(model: nn.Module) -> None:
    """Keep only each block's input, and run the block again in the backward pass."""
    for tower in towers_of(model):
        for block in tower.blocks():
            # A wrapping module would change the parameters' names.
            vars(block)["forward"] = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Dynamo compiles a call to `checkpoint`, but would not start from that function itself."""
    return checkpoint(forward, *inputs, use_reentrant=False, **options)
