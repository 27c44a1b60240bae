"""How deep within its tower each parameter lies."""

from torch import nn

from open_clap.towers.base import Tower


def count_layers(tower: Tower) -> int:
    blocks = tower.blocks()
    return sum(isinstance(block, type(blocks[0])) for block in blocks)


def depths(tower: Tower) -> dict[nn.Parameter, int]:
    """Give each parameter a depth: 0 before the layers, 1 to their count within, one more after.

    A block of another kind than the first, such as HTS-AT's merging, goes with the layer before it.
    """
    within: dict[nn.Parameter, int] = {}
    blocks, depth = tower.blocks(), 0
    for block in blocks:
        depth += isinstance(block, type(blocks[0]))
        within |= dict.fromkeys(block.parameters(), depth)
    found, past_the_start = {}, False
    for name, parameter in tower.named_parameters():
        past_the_start |= parameter in within
        # These come first in the forward pass, wherever they are listed.
        early = not past_the_start or "embed" in name or "fusion" in name
        found[parameter] = within.get(parameter, 0 if early else depth + 1)
    return found
