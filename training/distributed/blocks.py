"""Find a model's towers, and recompute their blocks' activations."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from open_clap.towers.base import Tower


def towers_of(model: nn.Module) -> list[Tower]:
    return [module for module in model.modules() if isinstance(module, Tower)]


def recompute_blocks(model: nn.Module) -> None:
    """Keep only each block's input, and run the block again in the backward pass."""
    for tower in towers_of(model):
        for block in tower.blocks():
            # A wrapping module would change the parameters' names.
            vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)
