"""Take a run from its settings to its final model: start it, resume it, or see that it is done."""

import logging
import platform
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from open_clap.errors import InputError
from open_clap.weights.checkpoint import checkpoints_in, read_state
from training.command import STOPPED
from training.distributed.sharded import Sharded
from training.distributed.world import World
from training.evaluation.outcome import of_the_average
from training.evaluation.reports.tables import results_table
from training.experiment import Experiment
from training.reporting.reporter import Reporter
from training.run.callbacks import Callbacks
from training.run.checkpoints import Checkpoints
from training.run.console import log_file, logging_to
from training.run.folder import RunFolder
from training.run.health import Health
from training.run.identity import Identity
from training.run.jsonl import read_records
from training.run.pace import Pace
from training.run.profiling import profiling
from training.run.resolve import output_folder, resolve
from training.run.restore import fork_point, newest_intact, restore
from training.run.retention import Retention
from training.run.run import Run
from training.run.score import EarlyStopping, Score
from training.run.shares import Shares
from training.run.timeline import Timeline
from training.settings.sections import Settings, flatten
from training.state import TrainState, create_state
from training.train import fit

log = logging.getLogger(__name__)


def conduct(
    given: Settings, world: World, plan: Callable[[Settings, World], Experiment]
) -> dict[str, Any]:
    """Called on every rank. Return the last evaluation, or the step at which the run stopped."""
    folder = RunFolder(world.on_main(lambda: output_folder(given)))
    earlier = world.on_main(folder.earlier_run)
    settings = resolve(given, folder.path, world, earlier)
    log.info("Opening the data")
    experiment = world.together(lambda: plan(settings, world))
    identity = Identity(
        command=experiment.command,
        settings=flatten(settings),
        fingerprints=experiment.fingerprints(),
        batch_size=given.loop.batch_size,
    )
    if len({str(each) for each in world.gather_objects(identity.fingerprints)}) > 1:
        raise InputError("the processes see different data: do all nodes have the same files?")
    if earlier:
        earlier.require_same_run(identity, folder.path)

    with ExitStack() as stack:
        if world.on_main(folder.model.exists):
            log.info("This run has already finished; another --output or --name starts a new one.")
        else:
            attempt = _Attempt(experiment, settings, folder, world, stack)
            if stopped := attempt.run(earlier or identity):
                return stopped
        result = world.on_main(lambda: experiment.result(folder))
        log.info("%s\nRun folder: %s", results_table(result), folder.path)
        return result


class _Attempt:
    """One job's share of a run. What it opens stays open until `stack` closes."""

    def __init__(
        self,
        experiment: Experiment,
        settings: Settings,
        folder: RunFolder,
        world: World,
        stack: ExitStack,
    ) -> None:
        self._experiment, self._settings, self._folder = experiment, settings, folder
        self._world, self._stack = world, stack
        log.info("Building the model")
        self._task = world.together(experiment.create_task)
        keys = self._task.metric_keys(experiment.data.validation)
        if settings.tuning.ema_decay and settings.keeping.top_k_checkpoint_select_dataset != "all":
            keys += map(of_the_average, [*keys])
        self._score = Score(settings.keeping, keys)
        self._callbacks = world.together(lambda: Callbacks(settings.run.callbacks))

    def run(self, identity: Identity) -> dict[str, int] | None:
        """Train to the end, or return the step at which that was stopped."""
        experiment, world, folder = self._experiment, self._world, self._folder
        fork = world.on_main(self._fork_point)
        # Nothing is written until all the input has proved good.
        files = world.on_main(lambda: self._claim(identity))
        own = world.on_main(lambda: newest_intact(folder.checkpoints, self._task))
        experiment.prepare()
        timeline = self._timeline()
        state = create_state(self._task, self._settings, timeline.total_steps, experiment.learners)
        results = self._restore(state, own, fork)
        steps = range(state.step, timeline.total_steps)
        self._announce(steps, None if own else fork)

        self._stack.enter_context(world.stop.listening())
        with world.stop.heeded(), ExitStack() as stack:
            run = self._open_run(state, timeline, identity.run_id, files, results, stack)
            batches = stack.enter_context(closing(experiment.batches(steps)))
            finished = fit(state, batches, experiment.data.validation, run)
        if not finished:
            world.stop.leave_marker()
            log.info("Stopped and saved at step %d; the same command resumes", state.step)
            return {STOPPED: state.step}
        experiment.finish(state, folder)
        return None

    def _open_run(
        self,
        state: TrainState,
        timeline: Timeline,
        run_id: str,
        files: dict[Path, bytes],
        results: dict[int, Any],
        stack: ExitStack,
    ) -> Run:
        settings, world, folder = self._settings, self._world, self._folder
        steps = range(state.step, timeline.total_steps)
        sharded = isinstance(state.parallel, Sharded)
        retention = Retention(folder.checkpoints, settings.keeping, self._score)
        saver = Checkpoints(
            folder.checkpoints, retention, files, run_id, world, sharded, self._callbacks
        )
        stack.callback(saver.close)
        reporter = world.together(lambda: self._reporter(run_id, steps, bool(results), stack))
        early_stopping = EarlyStopping(settings.keeping, self._score)
        for record in world.on_main(lambda: read_records(folder.results)):
            early_stopping.see(record)
        if settings.run.profile:
            advance = stack.enter_context(profiling(folder.path / "profile", world, len(steps)))
            self._callbacks.listen("on_step", lambda *_: advance())
        return Run(
            timeline=timeline,
            checkpoints=saver,
            reporter=reporter,
            world=world,
            health=Health(state.world, settings.data, settings.optim.on_non_finite == "stop"),
            shares=Shares(self._experiment.data.source_names, state.world),
            pace=Pace(self._experiment.data.workers, state),
            callbacks=self._callbacks,
            early_stopping=early_stopping,
            results=results,
        )

    def _restore(self, state: TrainState, own: Path | None, fork: Path | None) -> dict[int, Any]:
        """Load a checkpoint, if any. Return its step's evaluation, unless that is still owed."""
        if not (path := own or fork):
            return {}
        results = self._world.together(lambda: restore(state, path))["results"]
        if not own:
            # That step was the other run's to score.
            return {state.step: {}}
        return {state.step: results} if results else {}

    def _timeline(self) -> Timeline:
        return Timeline(self._settings.loop, self._experiment.data.order.steps_per_epoch)

    def _fork_point(self) -> Path | None:
        source = self._settings.run.fork_from
        if not source or checkpoints_in(self._folder.checkpoints):
            return None
        path = fork_point(source, self._task)
        if (step := read_state(path)["step"]) >= (total := self._timeline().total_steps):
            raise InputError(
                f"--fork-from {source} is at step {step}, and this run ends at {total}: raise "
                "--max-steps or --epochs"
            )
        return path

    def _claim(self, identity: Identity) -> dict[Path, bytes]:
        """Lock and describe the folder. Return the files that each checkpoint gets."""
        folder = self._folder
        self._stack.enter_context(folder.locked())
        self._stack.enter_context(logging_to(log_file(folder.path / "out.log")))
        folder.describe(identity, self._settings, self._task.model)
        with TemporaryDirectory() as name:
            self._task.describe(Path(name))
            paths = (path for path in Path(name).rglob("*") if path.is_file())
            files = {path.relative_to(name): path.read_bytes() for path in paths}
        return files | {Path(folder.config.name): folder.config.read_bytes()}

    def _reporter(
        self, run_id: str, steps: range, scored: bool, stack: ExitStack
    ) -> Reporter | None:
        if not self._world.is_main:
            return None
        reporter = Reporter(self._folder, run_id, self._settings, steps, scored)
        return stack.enter_context(closing(reporter))

    def _announce(self, steps: range, fork: Path | None) -> None:
        world, settings, data = self._world, self._settings, self._experiment.data
        model, hardware, order = settings.model, settings.hardware, data.order
        places = world.gather_objects(f"rank {world.rank} on {platform.node()} {world.device}")
        trained = sum(p.numel() for p in self._task.model.parameters() if p.requires_grad)
        towers = f"{model.amodel} + {model.tmodel}"
        log.info(f"{towers}: {trained:,} parameters to train, {hardware.precision}")
        log.info(f"{order.clips} training clips, {steps.stop} steps of {order.global_batch_size}")
        log.info(f"World size {world.size}, {hardware.parallel}: {', '.join(places)}")
        data.warn_of_omissions()
        if (warmup := settings.optim.warmup) > steps.stop:
            log.warning(f"--warmup {warmup} outlasts the run, which never reaches --lr")
        if steps.start:
            log.info(f"Forking from {fork}" if fork else f"Resuming from step {steps.start}")
