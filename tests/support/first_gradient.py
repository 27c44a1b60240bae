"""Write what each rank has after the first batch's backward pass to `<output>.<rank>`."""

import sys

import torch
from torch import distributed as dist

from tests.support.runs import prepare
from training.distributed.join import join_world
from training.distributed.parallel import own_shard, unsharded
from training.settings.flags import parse_settings
from training.train import compute_gradient


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group() if dist.is_initialized() else 0


if __name__ == "__main__":
    settings = parse_settings(sys.argv[1:])
    with join_world(settings.hardware) as world:
        state, batches, _ = prepare(sys.argv[1:], world)
        model, before = state.task.model, collectives_so_far()
        compute_gradient(state, next(batches))
        seen = {"collectives": collectives_so_far() - before}
        trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
        seen["gradients"] = {name: unsharded(one.grad) for name, one in trained.items()}
        seen["statistics"] = state.buffers.snapshot()
        seen["numbers_held"] = sum(own_shard(one).numel() for one in state.tensors().values())
        torch.save(seen, f"{settings.run.output}.{world.rank}")
