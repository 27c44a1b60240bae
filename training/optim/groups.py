"""Which optimizer each parameter belongs to, and whether it decays."""

from torch import nn

NamedParameters = dict[str, nn.Parameter]


def module_groups(model: nn.Module, split: bool) -> dict[str, NamedParameters]:
    """Trainable parameters: `all`, or the text tower's as `pretrained` and the rest as `new`."""
    groups: dict[str, NamedParameters] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            side = "pretrained" if name.startswith("text_tower.") else "new"
            groups.setdefault(side if split else "all", {})[name] = parameter
    return groups


def decay_groups(parameters: NamedParameters, weight_decay: float) -> list[dict[str, object]]:
    """An optimizer's parameter groups: weights decay; norms, scales and biases of any shape not."""
    by_decay: dict[float, list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        decays = parameter.ndim >= 2 and "bias" not in name
        by_decay.setdefault(weight_decay if decays else 0.0, []).append(parameter)
    return [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
