"""A dict of optimizers, one for each module group, that step as one."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from training.optim.groups import NamedParameters, decay_groups, module_groups
from training.optim.schedule import WarmupCosine
from training.settings.sections import OptimConfig


class Optimizers(Mapping[str, Optimizer]):
    def __init__(self, model: nn.Module, config: OptimConfig, total_steps: int) -> None:
        groups = module_groups(model, config.split_opt)
        self._clip_norm = config.grad_clip_norm
        self._parameters = [parameter for group in groups.values() for parameter in group.values()]
        self._optimizers = {name: _create(config, name, group) for name, group in groups.items()}
        self._schedules = {
            name: WarmupCosine(
                peak=config.of_group(name, "lr"),
                warmup_steps=config.warmup,
                total_steps=total_steps,
            )
            for name in groups
        }

    def __getitem__(self, name: str) -> Optimizer:
        return self._optimizers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._optimizers)

    def __len__(self) -> int:
        return len(self._optimizers)

    def rates(self, step: int) -> dict[str, float]:
        """Each group's learning rate in the update that follows `step` earlier ones."""
        return {name: schedule(step) for name, schedule in self._schedules.items()}

    def grad_norm(self) -> Tensor:
        """The norm of the whole gradient, over all groups."""
        return nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])

    def step(self, step: int, grad_norm: Tensor, skip: Tensor) -> None:
        """Clip, update and clear the gradients; where the boolean `skip` is true, only clear them.

        Fused optimizers divide the gradient by their `grad_scale`, and leave weights and state
        alone if `found_inf` is 1. Both are read on the device, so the host never waits, and
        clipping costs no pass of its own.
        """
        excess = (grad_norm / self._clip_norm).clamp(min=1) if self._clip_norm else None
        for name, rate in self.rates(step).items():
            optimizer = self[name]
            for group in optimizer.param_groups:
                group["lr"] = rate
            vars(optimizer).update(grad_scale=excess, found_inf=skip.float())
            optimizer.step()
            optimizer.zero_grad()


def _create(config: OptimConfig, group: str, parameters: NamedParameters) -> Optimizer:
    value = partial(config.of_group, group)
    groups = decay_groups(parameters, 0.0 if config.optimizer == "adam" else value("wd"))
    if config.optimizer != "sgd":
        return AdamW(groups, betas=(value("beta1"), value("beta2")), eps=value("eps"), fused=True)
    optimizer = SGD(groups, momentum=value("momentum"), fused=True)
    # SGD's first step would allocate these, and leave them uninitialised if it is skipped.
    for parameter in parameters.values() if value("momentum") else []:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
