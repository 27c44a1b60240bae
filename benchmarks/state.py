"""Set up our trainer's state for a benchmark that brings its own batches."""

from dataclasses import replace

from open_clap.model import CLAP
from training.distributed.world import World
from training.settings.sections import Settings
from training.state import TrainState, create_state
from training.tasks.contrastive import ContrastiveTask, GivenModel

# Long enough for every speed-up to be chosen.
STEPS = 1_000_000


def state_for(settings: Settings, world: World, model: CLAP | None = None) -> TrainState:
    """The task opens the synthesised sounds, which cost nothing until they are read."""
    data = replace(settings.data, train_data=("synthetic:train",))
    loop = replace(settings.loop, global_batch_size=2)
    task = ContrastiveTask(
        replace(settings, data=data, loop=loop), world, GivenModel(model) if model else None
    )
    task.build_model()
    return create_state(task, STEPS)
