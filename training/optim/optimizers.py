"""A dict of optimizers, one for each module group, that step as one."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from training.distributed.sharded import unsharded
from training.optim.groups import NamedParameters, decay_groups
from training.optim.schedule import WarmupCosine
from training.optim.sgd import ShardwiseSGD
from training.settings.sections import OptimConfig


class Optimizers(Mapping[str, Optimizer]):
    def __init__(
        self,
        groups: Mapping[str, NamedParameters],
        config: OptimConfig,
        total_steps: int | None,
        peaks: Mapping[str, float] | None = None,
    ) -> None:
        """Optimize each group's trainable parameters. `peaks` replace the config's rates."""
        trainable = {
            name: {key: parameter for key, parameter in group.items() if parameter.requires_grad}
            for name, group in groups.items()
        }
        self._groups = {name: group for name, group in trainable.items() if group}
        self._clip_norm = config.grad_clip_norm
        self._optimizers = {name: _create(config, name, one) for name, one in self._groups.items()}
        self._schedules = {
            name: WarmupCosine(
                peak=(peaks or {}).get(name, config.of_group(name, "lr")),
                warmup_steps=config.warmup,
                total_steps=total_steps,
            )
            for name in self._groups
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
        gradients = (p.grad for group in self._groups.values() for p in group.values())
        return unsharded(nn.utils.get_total_norm([one for one in gradients if one is not None]))

    def tensors(self) -> dict[str, Tensor]:
        """All their state, by `<parameter>.<kind>`. Rates and the like follow from the settings."""
        return {
            f"{name}.{kind}": tensor
            for group, parameters in self._groups.items()
            for name, parameter in parameters.items()
            for kind, tensor in self[group].state[parameter].items()
        }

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
    optimizer: Optimizer
    if config.optimizer == "sgd":
        optimizer = ShardwiseSGD(groups, momentum=value("momentum"), fused=True)
        moments = ["momentum_buffer"] if value("momentum") else []
    else:
        optimizer = AdamW(
            groups, betas=(value("beta1"), value("beta2")), eps=value("eps"), fused=True
        )
        moments = ["exp_avg", "exp_avg_sq"]
    # Made now and not in the first step, for a checkpoint to fill; and SGD would leave its own
    # uninitialised if that step were skipped.
    for parameter in parameters.values():
        optimizer.state[parameter].update({name: torch.zeros_like(parameter) for name in moments})
        if config.optimizer != "sgd":
            optimizer.state[parameter]["step"] = torch.zeros((), device=parameter.device)
    return optimizer
