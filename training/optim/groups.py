"""Which optimizer each parameter belongs to, whether it decays, and its share of the rate."""

from typing import Any, NamedTuple

from torch import nn

from open_clap.towers.base import towers_of
from training.optim.tuning import count_layers, depths
from training.settings.optim import GROUPS, OptimConfig

NamedParameters = dict[str, nn.Parameter]


class Group(NamedTuple):
    parameters: NamedParameters
    config: OptimConfig


def module_groups(model: nn.Module, config: OptimConfig) -> dict[str, Group]:
    """Split a model's parameters into the groups that each get an optimizer.

    They are `all`; or the text tower as `pretrained` and the rest as `new`; or else those of
    `GROUPS`.
    """
    names = GROUPS if config.groups else ("new", "pretrained") if config.split_opt else ("all",)
    groups = {name: Group({}, config.of_group(name)) for name in names}
    for name, parameter in model.named_parameters():
        side, _, part = name.partition(".")[0].partition("_")
        if config.groups:
            group = side if part == "tower" else "scales" if side == "logit" else "projections"
        else:
            group = names[-1] if (side, part) == ("text", "tower") else names[0]
        groups[group].parameters[name] = parameter
    return groups


def parameter_groups(
    parameters: NamedParameters, config: OptimConfig, model: nn.Module
) -> list[dict[str, Any]]:
    """Make an optimizer's groups. Weights decay; norms, scales and biases of any shape do not."""
    below_top = {
        parameter: count_layers(tower) + 1 - depth
        for tower in (towers_of(model) if config.layer_decay < 1 else [])
        for parameter, depth in depths(tower).items()
    }
    alike: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        decays = parameter.ndim >= 2 and "bias" not in name and config.optimizer != "adam"
        share = config.layer_decay ** below_top.get(parameter, 0)
        alike.setdefault((config.wd if decays else 0.0, share), []).append(parameter)
    return [
        {"params": members, "weight_decay": decay, "rate_share": share}
        for (decay, share), members in alike.items()
    ]


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The 2-D weights within the towers' blocks, and of the projections' first layers."""
    parts = [block for tower in towers_of(model) for block in tower.blocks()]
    parts += [one for name, one in model.named_modules() if name.endswith("_projection.0")]
    return {
        parameter
        for part in parts
        for name, parameter in part.named_parameters()
        if parameter.ndim == 2 and name.endswith("weight") and "embed" not in name
    }
