"""Fused SGD that also takes FSDP's shards, as torch's fused AdamW does by itself."""

from typing import Any

import torch
from torch.optim import SGD
from torch.optim.sgd import sgd

from training.distributed.sharded import own_shard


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
