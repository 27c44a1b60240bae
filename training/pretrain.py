"""Put a pretraining run together, from its settings to its final model."""

import logging
import platform
from contextlib import ExitStack, closing

import open_clap
from open_clap.errors import InputError
from open_clap.model import CLAP
from training.data.data import Data
from training.distributed.world import World, join_world
from training.run.checkpoints import Checkpoints
from training.run.console import AboveTheBar, log_file, logging_to, results_table
from training.run.folder import RunFolder
from training.run.health import Health
from training.run.identity import Identity
from training.run.jsonl import read_records
from training.run.reporter import Reporter
from training.run.resolve import output_folder, resolve
from training.run.run import Run
from training.run.shares import Shares
from training.run.timeline import Timeline
from training.settings.sections import Settings, flatten
from training.starting_model import starting_model
from training.state import create_state
from training.train import fit

log = logging.getLogger(__name__)


def pretrain(given: Settings) -> dict[str, float]:
    """Start, resume or just acknowledge a run, on every rank. Return its last evaluation."""
    with join_world(given.hardware) as world, ExitStack() as stack:
        stack.enter_context(logging_to(AboveTheBar() if world.is_main else logging.NullHandler()))
        folder = RunFolder(world.on_main(lambda: output_folder(given)))
        earlier = world.on_main(folder.earlier_run)
        settings = resolve(given, folder.path, world, earlier)
        data = world.together(lambda: Data(settings, world))
        identity = Identity(
            settings=flatten(settings),
            fingerprints=data.fingerprints(),
            batch_size=given.loop.batch_size,
        )
        if len({str(each) for each in world.gather_objects(identity.fingerprints)}) > 1:
            raise InputError("the processes see different data: do all nodes have the same files?")
        if earlier:
            earlier.require_same_run(identity, folder.path)

        if world.on_main(folder.model.exists):
            log.info("This run has already finished; another --output or --name starts a new one.")
        else:
            model = world.together(lambda: starting_model(settings))
            world.together(lambda: data.require_fit(model))
            # Nothing is written until all the input has proved good.
            world.on_main(lambda: _claim(folder, earlier or identity, settings, model, stack))
            _train(model, data, folder, (earlier or identity).run_id, settings, world)
            world.on_main(lambda: open_clap.save(model, folder.model))

        results = world.on_main(lambda: [{}, *read_records(folder.results)][-1])
        log.info("%s\nRun folder: %s", results_table(results), folder.path)
        return results


def _claim(
    folder: RunFolder, identity: Identity, settings: Settings, model: CLAP, stack: ExitStack
) -> None:
    stack.enter_context(folder.locked())
    stack.enter_context(logging_to(log_file(folder.path / "out.log")))
    folder.describe(identity, settings, model)


def _train(
    model: CLAP, data: Data, folder: RunFolder, run_id: str, settings: Settings, world: World
) -> None:
    timeline = Timeline(settings.loop, data.order.steps_per_epoch)
    state = create_state(model, settings, timeline.total_steps, world)
    checkpoints = Checkpoints(folder.checkpoints, settings.run.keep_checkpoints)
    checkpoints.restore(state)
    steps = range(state.step, timeline.total_steps)
    _announce(model, data, settings, steps, world)

    with ExitStack() as stack:
        reporter = world.together(
            lambda: Reporter(folder, run_id, settings, steps) if world.is_main else None
        )
        if reporter:
            stack.callback(reporter.close)
        batches = stack.enter_context(closing(data.training_batches(model, steps)))
        health, shares = Health(world, settings.data), Shares(data.source_names, world)
        run = Run(timeline, checkpoints, reporter, world, health, shares)
        fit(state, batches, data.validation, run)


def _announce(model: CLAP, data: Data, settings: Settings, steps: range, world: World) -> None:
    places = world.gather_objects(f"rank {world.rank} on {platform.node()} {world.device}")
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    order, precision = data.order, settings.hardware.precision
    log.info(
        f"{model.config.amodel} + {model.config.tmodel}: {millions:.1f} M parameters, {precision}"
    )
    log.info(f"{order.clips} training clips, {steps.stop} steps of {order.global_batch_size} pairs")
    log.info(f"World size {world.size}: {', '.join(places)}")
    data.warn_of_omissions()
    if settings.optim.warmup > steps.stop:
        log.warning(f"--warmup {settings.optim.warmup} outlasts the run, which never reaches --lr")
    if steps.start:
        log.info(f"Resuming from step {steps.start}")
    if settings.hardware.compile:
        log.info("The first steps compile the model, which can take minutes")
