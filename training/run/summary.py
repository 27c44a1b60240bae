"""The text of `struct.txt`: each module's parameters, and then the modules in full."""

from torch import nn

from training.distributed.blocks import towers_of
from training.evaluation.reports.tables import aligned

LEVELS = 2


def summarise(model: nn.Module) -> str:
    blocks = {block for tower in towers_of(model) for block in tower.blocks()}
    rows = [["module", "parameters", "trained"]]
    for name, module in model.named_modules():
        counts = [(one.numel(), one.requires_grad) for one in module.parameters()]
        if counts and (name.count(".") < LEVELS or module in blocks):
            total, trained = sum(n for n, _ in counts), sum(n for n, on in counts if on)
            rows.append([name or "all", f"{total:>13,}", f"{trained:>13,}"])
    return "\n".join([*aligned(rows), "", f"{model}\n"])
