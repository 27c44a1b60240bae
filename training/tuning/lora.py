"""LoRA through peft (Hu et al., 2021). `open_clap.weights.lora` merges what this adds."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from open_clap.errors import InputError
from open_clap.model import CLAP
from open_clap.towers.base import Tower
from open_clap.weights.lora import SCALE
from training.settings.methods import TuningConfig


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
