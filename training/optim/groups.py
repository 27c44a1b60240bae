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
    decaying, constant = [], []
    for name, parameter in parameters.items():
        (decaying if parameter.ndim >= 2 and "bias" not in name else constant).append(parameter)
    groups = [(decaying, weight_decay), (constant, 0.0)]
    return [{"params": members, "weight_decay": decay} for members, decay in groups if members]
