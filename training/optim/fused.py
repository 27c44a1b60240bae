"""Torch's fused optimizers, made to take FSDP's shards and little of the host's time."""

from functools import cached_property
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW
from torch.optim.sgd import sgd

from training.distributed.sharded import own_shard

ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class FusedAdamW(AdamW):
    """Torch's kernel without its sorting and checking of every tensor, which takes milliseconds.

    The parameters must be on one device, in one type, and have their state already.
    """

    @cached_property
    def _states(self) -> list[list[list[Tensor]]]:
        """For each group, its parameters' steps, means and squares."""
        by_group = ([self.state[one] for one in group["params"]] for group in self.param_groups)
        return [[[one[name] for one in states] for name in ADAM_STATE] for states in by_group]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take new tensors, as from `load_state_dict`."""
        vars(self).pop("_states", None)
        super().__setstate__(state)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        scale, skip = vars(self).get("grad_scale"), vars(self).get("found_inf")
        for group, states in zip(self.param_groups, self._states, strict=True):
            columns = [group["params"], [*map(attrgetter("grad"), group["params"])], *states]
            if not all(present := [*map(is_not, columns[1], repeat(None))]):
                columns = [[*compress(column, present)] for column in columns]
            weights, gradients, steps, means, squares = columns
            if not weights:
                continue
            torch._foreach_add_(
                steps, torch.ones_like(steps[0]) if skip is None else 1 - skip, alpha=1
            )
            options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
            options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False}
            options |= {"grad_scale": scale, "found_inf": skip}
            torch._fused_adamw_(weights, gradients, means, squares, [], steps, **options)


class ShardwiseSGD(SGD):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            sgd(
                [own_shard(weight) for weight in weights],
                [own_shard(weight.grad) for weight in weights],
                [own_shard(self.state[weight].get("momentum_buffer")) for weight in weights],
                fused=True,
                grad_scale=vars(self).get("grad_scale"),
                found_inf=vars(self).get("found_inf"),
                **{name: group[name] for name in ("lr", "momentum", "weight_decay")},
                **{name: group[name] for name in ("dampening", "nesterov", "maximize")},
            )
