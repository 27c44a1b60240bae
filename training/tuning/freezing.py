"""Freeze a tower, or its first layers."""

import re

from torch import nn

from open_clap.errors import InputError
from open_clap.model import CLAP
from training.settings.methods import TuningConfig
from training.tuning.layers import count_layers, depths


def freeze(model: CLAP, config: TuningConfig) -> None:
    for name, parameter in model.named_parameters():
        if config.freeze_projections and re.match(
            r"\w+_(projection|transform)\.|logit_scale", name
        ):
            parameter.requires_grad_(False)
    for side in ("audio", "text"):
        tower, layers = getattr(model, f"{side}_tower"), getattr(config, f"freeze_{side}_layers")
        if layers > (count := count_layers(tower)):
            raise InputError(f"--freeze-{side}-layers {layers}: that tower has only {count}")
        for parameter, depth in depths(tower).items():
            if getattr(config, f"freeze_{side}") or (layers and depth <= layers):
                parameter.requires_grad_(False)


def hold_frozen_statistics(model: nn.Module) -> None:
    """Put frozen batch norms in evaluation mode, or they would go on changing. Dropout stays on."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and not module.weight.requires_grad:
            module.eval()
