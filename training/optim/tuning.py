"""Choose which of the towers' weights are trained: freezing, and LoRA."""

import re
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from open_clap.errors import InputError
from open_clap.model import CLAP, Side
from open_clap.towers.base import Tower
from open_clap.weights.folder import SCALE
from training.settings.methods import TuningConfig

# ---- How deep within its tower each parameter lies.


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


# ---- Freeze a tower, or its first layers.


def freeze(model: CLAP, config: TuningConfig, only: Side | None = None) -> None:
    """Freeze what the config says, and all but the tower and projection of the `only` side."""
    for name, parameter in model.named_parameters():
        if only and not name.startswith((f"{only}_tower.", f"{only}_projection.")):
            parameter.requires_grad_(False)
        if config.freeze_projections and re.match(
            r"\w+_(projection|transform)\.|logit_scale", name
        ):
            parameter.requires_grad_(False)
        if config.freeze_text_side and name.startswith("text_"):
            parameter.requires_grad_(False)
    for side in ("audio", "text"):
        tower, layers = getattr(model, f"{side}_tower"), getattr(config, f"freeze_{side}_layers")
        if layers > (count := count_layers(tower)):
            raise InputError(f"--freeze-{side}-layers {layers}: that tower has only {count}")
        for parameter, depth in depths(tower).items():
            if config.freezes(side) or (layers and depth <= layers):
                parameter.requires_grad_(False)


def hold_statistics(model: nn.Module, also_trained: bool) -> None:
    """Put frozen batch norms in evaluation mode, or they would go on changing. Dropout stays on."""
    for module in model.modules():
        is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
        if is_batch_norm and (also_trained or not module.weight.requires_grad):
            module.eval()


# ---- LoRA through peft (Hu et al., 2021). `open_clap.weights.folder` merges what this adds.


def add_lora(model: CLAP, config: TuningConfig) -> None:
    """Add LoRA to each linear layer in the towers' blocks that is not frozen. Freeze the rest."""
    if not (rank := config.lora_rank):
        return
    if not find_spec("peft"):
        raise InputError("--lora-rank needs the peft package: pip install peft")
    from peft import LoraConfig, inject_adapter_in_model

    towers = [getattr(model, f"{side}_tower") for side in config.lora_towers]
    if not (adapted := {tower: names for tower in towers if (names := _linear_layers(tower))}):
        raise InputError("--lora-rank finds no linear layer to adapt in towers that are not frozen")
    alpha = config.lora_alpha or rank
    for tower, names in adapted.items():
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=names), tower)  # type: ignore[arg-type]
        for name in names:
            tower.get_submodule(name).register_state_dict_post_hook(_add_scale)


def _add_scale(layer: Any, tensors: dict[str, Tensor], prefix: str, _: object) -> None:
    """Save the scale that a layer computes with. It follows from the settings: none is loaded."""
    tensors[prefix + SCALE] = torch.tensor([float(layer.scaling["default"])])


def _linear_layers(tower: Tower) -> list[str]:
    inside = {module for block in tower.blocks() for module in block.modules()}
    return [
        name
        for name, module in tower.named_modules()
        if module in inside and isinstance(module, nn.Linear) and module.weight.requires_grad
    ]
