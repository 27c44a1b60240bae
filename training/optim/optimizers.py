"""A dict of optimizers, one for each module group, on one clock."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import compress, repeat
from operator import attrgetter, eq
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from open_clap.errors import InputError
from training.distributed.sharded import unsharded
from training.optim.fused import FusedAdamW, ShardwiseSGD
from training.optim.groups import Group, NamedParameters, hidden_matrices, parameter_groups
from training.optim.muon import Muon
from training.optim.schedule import learning_rate
from training.settings.optim import OptimConfig

# A group that Muon trains has AdamW for its other parameters, and this second entry.
MUON = "/muon"


class Optimizers(Mapping[str, Optimizer]):
    def __init__(self, model: nn.Module, groups: Mapping[str, Group], total_steps: int) -> None:
        """Optimize each group's trainable parameters."""
        self._groups, self._total_steps = {}, total_steps
        self._optimizers: dict[str, Optimizer] = {}
        for name, (parameters, config) in groups.items():
            if trainable := {key: one for key, one in parameters.items() if one.requires_grad}:
                self._groups[name] = Group(trainable, config)
                self._add(name, trainable, config, model)
        wants_muon = any(config.optimizer == "muon" for _, config in self._groups.values())
        if wants_muon and not any(name.endswith(MUON) for name in self):
            raise InputError("muon takes hidden 2-D weights, and none of them is trained by it")

    def __getitem__(self, name: str) -> Optimizer:
        return self._optimizers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._optimizers)

    def __len__(self) -> int:
        return len(self._optimizers)

    def rates(self, step: int) -> dict[str, float]:
        """Each group's learning rate in the update that follows `step` earlier ones."""
        groups = self._groups.items()
        return {name: learning_rate(one.config, step, self._total_steps) for name, one in groups}

    def parameters(self) -> NamedParameters:
        """Return the parameters that were trainable at the start, by name."""
        return {name: one for group in self._groups.values() for name, one in group[0].items()}

    def grad_norms(self) -> dict[str, Tensor]:
        """Compute the gradient's norm in each group that is still trained."""
        norms = {}
        for name, (parameters, _) in self._groups.items():
            if gradients := _in_blocks(parameters.values()):
                each = torch.stack(torch._foreach_norm(gradients))
                norms[name] = unsharded(torch.linalg.vector_norm(each))
        return norms

    def tensors(self) -> dict[str, Tensor]:
        """All their state, by `<parameter>.<kind>`. Rates and the like follow from the settings."""
        states = {key: state for one in self.values() for key, state in one.state.items()}
        return {
            f"{name}.{kind}": tensor
            for name, parameter in self.parameters().items()
            for kind, tensor in states.get(parameter, {}).items()
        }

    def scheduled(self, step: int, excess: Tensor | None, skip: Tensor) -> list[Optimizer]:
        """Return the optimizers, set to divide the gradients by `excess`, or to `skip` the update.

        Fused optimizers divide the gradient by their `grad_scale`, and leave weights and state
        alone if `found_inf` is 1. Both are read on the device, so the host never waits, and
        clipping costs no pass of its own.
        """
        rates = self.rates(step)
        for name, optimizer in self.items():
            for group in optimizer.param_groups:
                group["lr"] = rates[name.removesuffix(MUON)] * group["rate_share"]
            vars(optimizer).update(grad_scale=excess, found_inf=skip.float())
        return [*self.values()]

    def _add(
        self, name: str, parameters: NamedParameters, config: OptimConfig, model: nn.Module
    ) -> None:
        matrices = hidden_matrices(model) if config.optimizer == "muon" else set()
        for key, hidden in ((name, False), (name + MUON, True)):
            if some := {n: one for n, one in parameters.items() if (one in matrices) == hidden}:
                groups = parameter_groups(some, config, model)
                self._optimizers[key] = _create(groups, config, hidden)


def _in_blocks(parameters: Iterable[Tensor]) -> list[Tensor]:
    """List the gradients, with each tensor that some of them fill up in the place of those.

    CUDA graphs keep a tower's in one. Its norm takes the host less time than hundreds of norms.
    """
    gradients = [one for one in map(attrgetter("grad"), parameters) if one is not None]
    blocks = [*map(attrgetter("_base"), gradients)]
    names, tensors = [*map(id, blocks)], list[Tensor]()
    for name, block in dict(zip(names, blocks, strict=True)).items():
        views = [*compress(gradients, map(eq, names, repeat(name)))]
        is_full = block is not None and block.numel() == sum(map(Tensor.numel, views))
        tensors += [block] if is_full else views
    return tensors


def _create(groups: list[dict[str, Any]], config: OptimConfig, hidden: bool) -> Optimizer:
    optimizer: Optimizer
    if hidden:
        optimizer, moments = Muon(groups, config.muon_momentum), ["momentum_buffer"]
    elif config.optimizer == "sgd":
        optimizer = ShardwiseSGD(groups, momentum=config.momentum, fused=True)
        moments = ["momentum_buffer"] if config.momentum else []
    else:
        optimizer = FusedAdamW(
            groups, betas=(config.beta1, config.beta2), eps=config.eps, fused=True
        )
        moments = ["exp_avg", "exp_avg_sq"]
    # Made now and not in the first step, for a checkpoint to fill; and SGD would leave its own
    # uninitialised if that step were skipped.
    for parameter in (one for group in groups for one in group["params"]):
        optimizer.state[parameter].update({name: torch.zeros_like(parameter) for name in moments})
        if isinstance(optimizer, AdamW):
            optimizer.state[parameter]["step"] = torch.zeros((), device=parameter.device)
    return optimizer
