"""Write each rank's raw gradient of the first batch to `<output>.<rank>`."""

import sys

import torch

from tests.support.runs import prepare
from training.distributed.world import join_world
from training.settings.flags import parse_settings

if __name__ == "__main__":
    settings = parse_settings(sys.argv[1:])
    with join_world(settings.hardware) as world:
        state, batches, _ = prepare(sys.argv[1:], world)
        state.precision.backward(state.task.losses(next(batches)).mean(), state.optimizers.values())
        named = state.task.model.named_parameters()
        gradients = {name: parameter.grad for name, parameter in named if parameter.requires_grad}
        torch.save(gradients, f"{settings.run.output}.{world.rank}")
