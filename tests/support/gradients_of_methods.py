"""Write the first batch's loss and gradients under each of the flags in METHODS, split by bars."""

import os
import sys
from unittest.mock import patch

import torch

from tests.support.runs import prepare
from training.distributed.join import join_world
from training.distributed.parallel import unsharded
from training.settings.flags import parse_settings
from training.train import compute_gradient


def first_gradient(arguments, world=None):
    # Dropout is drawn by rank.
    with patch("open_clap.model.TRANSFORM_DROPOUT", 0):
        state, batches, _ = prepare(arguments, world)
    loss = state.world.mean(compute_gradient(state, next(batches)).mean())
    trained = state.optimizers.parameters().items()
    return {"loss": loss, **{name: unsharded(one.grad) for name, one in trained}}


if __name__ == "__main__":
    settings, methods = parse_settings(sys.argv[1:]), os.environ["METHODS"].split("|")
    with join_world(settings.hardware) as world:
        seen = {flags: first_gradient([*sys.argv[1:], *flags.split()], world) for flags in methods}
        world.on_main(lambda: torch.save(seen, settings.run.output))
