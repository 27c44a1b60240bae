"""Take a run from its settings to its final model, or to a stop that it can resume from."""

import logging
import platform
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, NamedTuple

from open_clap.errors import InputError
from open_clap.io.atomic import naming_write_errors, writing_to
from open_clap.model import CLAP
from open_clap.weights.checkpoint import (
    checkpoints_in,
    fill_from_checkpoint,
    read_state,
)
from open_clap.weights.folder import EMA_FOLDER
from open_clap.weights.locate import open_pretrained
from training import train
from training.checkpoint.folder import RunFolder
from training.checkpoint.identity import Identity, of_weights
from training.checkpoint.manager import drop_base
from training.checkpoint.resolve import output_folder, resolve, timed_folder
from training.checkpoint.restore import fork_point, newest_intact
from training.checkpoint.retention import Retention, Score
from training.checkpoint.sync import RemoteCopy
from training.data.source import Source
from training.distributed.console import RunLog, console, logging_to
from training.distributed.join import join_world
from training.distributed.stopping import STOPPED, StoppedError
from training.distributed.world import World
from training.evaluation.outcome import ema_key
from training.evaluation.reports.tables import results_table
from training.evaluation.validation_set import count_shared
from training.monitor import RunMonitor
from training.reporting.callbacks import Callbacks
from training.settings.config_file import FORMER_DEFAULTS
from training.settings.sections import Settings, StepSchedule, public_settings
from training.state import TrainState, create_state
from training.tasks.base import Task
from training.tasks.contrastive import ContrastiveTask

log = logging.getLogger(__name__)

CreateTask = Callable[[Settings, World], Task]


class Ending(NamedTuple):
    result: dict[str, Any]
    """What the command prints: the last evaluation, or else `{"stopped_at_step": N}`."""
    weights: Path | None
    """The model or checkpoint that has the run's latest weights, if it has taken a step."""


def fit(settings: Settings) -> dict[str, Any]:
    """Join the job's ranks and pretrain, as `training.main` does."""
    with join_world(settings.hardware) as world, console(world.is_main):
        result = run_training(settings, ContrastiveTask, world).result
    world.stop.pass_on_interrupt(result)
    return result


def run_training(given: Settings, create_task: CreateTask, world: World) -> Ending:
    """Train a task to its last step, or until a signal has it saved. Called on every rank."""
    with ExitStack() as stack:
        run = _Run(given, create_task, world, stack)
        folder, task = run.folder, run.task
        if world.on_main(folder.model.exists):
            log.info("This run has already finished; another --output or --name starts a new one.")
            run.start_copying()
            world.run_on_all_ranks(partial(_restore_terms, task, folder))
            return run.finish()
        run.count_shared()
        log.info("Building the model")
        world.run_on_all_ranks(task.build_model)
        with ExitStack() as training:
            monitor = run.restore(training)
            has_finished = _train(monitor, folder)
        if has_finished:
            monitor.restore_best()
            _export(monitor.state, folder, monitor.base)
            return run.finish()
        world.stop.leave_marker()
        step = monitor.state.step
        named = timed_folder(folder.path)
        how = f"the same command with --output {named}" if named else "the same command"
        log.info("Stopped and saved at step %d; %s resumes", step, how)
        weights = monitor.checkpoints.path_of(step) if step else None
        return run.end(Ending({STOPPED: step}, weights))


def _train(monitor: RunMonitor, folder: RunFolder) -> bool:
    """Train to the last step and return True or, if asked to stop, save and return False."""
    state, task, world = monitor.state, monitor.task, monitor.world
    # Steps that run no tower are about as much work as their loader, which so gets a core. Threads
    # that shared one with it would keep each other waiting.
    spares_a_core = task.settings.runs_towers_once and not task.settings.hardware.threads
    with (
        # The batches run on across epochs, so the workers never pause.
        closing(task.batches(range(state.step, monitor.schedule.total_steps))) as batches,
        train.using_threads(max(state.threads - spares_a_core, 1)),
    ):
        stoppable = world.stoppable(batches, monitor.sync_errors)
        try:
            if task.settings.shortcuts.cache_frozen and not monitor.is_over():
                with monitor.stopwatch.paused():
                    train.cache_frozen(state, folder.frozen)
            # A run can be stopped before or during an evaluation, which it then owes.
            monitor.evaluate_and_save(task.validation)
            while not monitor.is_over():
                train.train_one_epoch(state, stoppable, task.validation, monitor)
            world.sync_errors()
        except StoppedError:
            monitor.save_now()
            return False
        except Exception as error:
            monitor.save_after(error)
            raise
        monitor.checkpoints.wait()
    return True


def _export(state: TrainState, folder: RunFolder, base: Mapping[str, Any] | None) -> None:
    """Write `model/` after all else, since it is the sign of a finished run."""
    task, world = state.task, state.task.world
    if task.settings.shortcuts.cache_frozen:
        world.on_main(lambda: shutil.rmtree(folder.frozen, ignore_errors=True))
    # A resumed run may have had its last evaluation before it was stopped.
    if task.exports_outcomes and not task.outcomes:
        train.evaluate(state, task.validation)
    if state.ema:
        averaged = folder.path / EMA_FOLDER
        # An earlier attempt may have got this far.
        world.on_main(lambda: shutil.rmtree(averaged, ignore_errors=True))
        with state.ema.applied(), state.parallel.whole() as model:
            world.on_main(lambda: task.export(model, averaged, state.step))
    with state.parallel.whole() as model:
        world.on_main(lambda: task.export(model, folder.model, state.step))
    if base:
        world.on_main(lambda: drop_base(base, folder.path, folder.model))


def _restore_terms(task: Task, folder: RunFolder) -> None:
    """Give the loss terms that a program holds as objects what a finished run left in them."""
    if not (task.has_users_terms and (saved := checkpoints_in(folder.checkpoints))):
        return
    # A term may make its layers to fit the model.
    task.build_model()
    # Under --early-stop-patience, the model need not be of the last step.
    step = open_pretrained(folder.model).history.stages[-1].step
    checkpoint = next((one for one in saved if int(one.name[-9:]) == step), saved[-1])
    read_state(checkpoint, verify=True)
    if tensors := {name: one.detach() for name, one in task.term_tensors().items()}:
        fill_from_checkpoint(tensors, checkpoint)


def _require_own_model(earlier: Identity, now: Identity, folder: RunFolder) -> None:
    """Refuse a program's `model=` that would get the weights of another model's run."""
    given, latest = now.fingerprints.get("model"), folder.latest_weights()
    if not given or given == earlier.fingerprints.get("model"):
        return
    # The releases that began such runs let a script draw its model anew.
    if FORMER_DEFAULTS.keys().isdisjoint(earlier.settings) and not folder.model.exists():
        return
    if given != [of_weights(str(latest))]:
        raise InputError(
            f"{folder.path} holds a run that started from other weights than model= has: choose "
            f"another output or, to go on with that run, give model=open_clap.load({str(latest)!r})"
            ". A script that makes a new model resumes if it calls torch.manual_seed first"
        )


def _name_unfinished(now: Identity, folder: RunFolder) -> None:
    """Point to each run of the same command that is waiting in a folder named after its time."""
    if not (timed := timed_folder(folder.path)):
        return
    for other in sorted(timed.parent.glob("*/")):
        theirs = RunFolder(other / folder.path.relative_to(timed))
        with suppress(InputError):
            if theirs.has_unfinished_run() and (earlier := theirs.earlier_run()):
                earlier.require_same_run(now, other)
                advice = f"This is a new run; --output {other} resumes that one"
                log.warning("the same run is unfinished in %s. %s", other, advice)


def _count_cut(sources: Sequence[Source], model: CLAP, prompts: Sequence[str]) -> None:
    for source in (one.stored() for one in sources if one.is_streamed or one.column("captions")):
        texts = [text for clip in source.some_annotations() for text in clip.texts(prompts)]
        if cut := model.tokenizer.count_cut(texts):
            limit = f"--text-max-length {model.config.text_max_length}"
            log.warning(f"{source.name}: {cut} of {len(texts)} sampled captions are cut to {limit}")


class _Run:
    """A run's folder, with the task that is to be trained into it."""

    def __init__(
        self, given: Settings, create_task: CreateTask, world: World, stack: ExitStack
    ) -> None:
        """Settle the settings, open the data, and refuse a folder that holds another run."""
        self._world, self._stack, self._log, self._is_locked = world, stack, RunLog(), False
        if world.is_main:
            stack.enter_context(logging_to(self._log))
        folder = self.folder = RunFolder(world.on_main(lambda: output_folder(given)))
        # A folder with no run in it is made, and locked, only once all the input has proved good.
        world.on_main(lambda: self._lock() if folder.has_unfinished_run() else None)
        self._copy: RemoteCopy | None = None
        earlier = self._earlier = world.on_main(lambda: self._earlier_run(given))
        settings = self._settings = resolve(given, folder.path, world, earlier)
        log.info("Opening the data")
        task = self.task = world.run_on_all_ranks(lambda: create_task(settings, world))
        of_data = task.fingerprints()
        if len({str(each) for each in world.gather_objects(of_data)}) > 1:
            raise InputError("the processes see different data: do all nodes have the same files?")
        of_content = world.on_main(
            lambda: task.content_fingerprints(resuming=bool(earlier) and not folder.model.exists())
        )
        identity = Identity(
            command=task.command,
            settings=public_settings(settings),
            fingerprints=of_data | of_content,
            batch_size=given.loop.batch_size,
        )
        if earlier:
            earlier.require_same_run(identity, folder.path)
            world.on_main(self._fetch_if_behind)
            world.on_main(lambda: _require_own_model(earlier, identity, folder))
        else:
            world.on_main(lambda: _name_unfinished(identity, folder))
        self._identity = earlier.completed_by(identity) if earlier else identity

    def _earlier_run(self, given: Settings) -> Identity | None:
        local = self.folder.earlier_run()
        if url := given.run.remote_sync:
            self._copy = RemoteCopy(url, self.folder, given.data.read_timeout)
        return self._copy.earlier_run(local) if self._copy else local

    def _fetch_if_behind(self) -> None:
        if self._copy and self._copy.is_ahead():
            self._lock()
            self._copy.restore()

    def start_copying(self, retention: Retention | None = None) -> None:
        """Under `--remote-sync`, keep the bucket up to date until the run ends in any way."""

        def start() -> None:
            if self._copy:
                self._copy.start(retention)
                self._stack.callback(self._copy.finish_after_error)

        self._world.on_main(start)

    def end(self, ending: Ending) -> Ending:
        self._world.on_main(lambda: self._copy.finish() if self._copy else None)
        return ending

    def count_shared(self) -> None:
        """Have each validation set say, with its scores, how many of its clips are trained on."""
        task = self.task
        for place, data in enumerate(task.validation):
            if shared := self._world.on_main(partial(count_shared, data.source, task.data.sources)):
                task.validation[place] = replace(data, num_shared=shared)
                advice = "so its scores are too high; --exclude leaves them out of training"
                log.warning(
                    "%s: %d clips are in the training data too, %s", data.name, shared, advice
                )

    def restore(self, training: ExitStack) -> RunMonitor:
        """Lock the folder, make the state, and load the run's newest checkpoint or its fork's.

        Args:
            training: closes the logs and ends the handling of stop requests.
        """
        world, task, settings = self._world, self.task, self._settings
        keys = task.metric_keys()
        if settings.tuning.ema_decay and settings.keeping.top_k_checkpoint_select_dataset != "all":
            keys += map(ema_key, [*keys])
        score = Score(settings.keeping, keys)
        callbacks = world.run_on_all_ranks(lambda: Callbacks(settings.run.callbacks))
        fork = world.on_main(self._fork_point)
        world.on_main(self._lock_unchanged)
        own = world.on_main(lambda: newest_intact(self.folder.checkpoints, task.weights()))
        task.prepare()
        schedule = StepSchedule(settings.loop, task.data.order.steps_per_epoch)
        state, results = create_state(task, schedule.total_steps), None
        if own:
            results = world.run_on_all_ranks(lambda: state.load(own))["results"] or None
        elif fork:
            world.run_on_all_ranks(lambda: state.load(fork))
            world.run_on_all_ranks(lambda: task.after_fork(fork))
            # A fork's first step was the other run's to score.
            results = {}
        # Only now, so that a refusal leaves the run's files as they were.
        files = world.on_main(self._describe)
        self.start_copying(Retention(self.folder.checkpoints, settings.keeping, score))
        if self._copy:
            callbacks.listen("on_save", self._copy.wake)
        self._announce(state, schedule.total_steps, None if own else fork)
        self._stack.enter_context(world.stop.handling_signals())
        training.enter_context(world.stop.acting_on_requests())
        parts = self.folder, self._identity.run_id, callbacks, score, files
        return RunMonitor(state, schedule, *parts, results, training)

    def finish(self) -> Ending:
        folder = self.folder
        try:
            result = self._world.on_main(lambda: self.task.result(folder))
        except InputError as error:
            raise InputError(
                f"{error}. Move {folder.model} away, and the same command writes it again"
            ) from error
        summary = self._world.on_main(lambda: self.task.summary(folder))
        log.info("%s%s\nRun folder: %s", results_table(result), summary, folder.path)
        return self.end(Ending(result, folder.model))

    def _lock(self) -> None:
        if not self._is_locked:
            self._stack.enter_context(self.folder.locked())
            self._is_locked = True

    def _lock_unchanged(self) -> None:
        self._lock()
        if self.folder.earlier_run() != self._earlier or self.folder.model.exists():
            raise InputError(
                f"another job trained in {self.folder.path} while this one was starting"
            )

    def _fork_point(self) -> Path | None:
        source = self._settings.run.fork_from
        if not source or checkpoints_in(self.folder.checkpoints):
            return None
        path = fork_point(source, self.task.weights())
        total = StepSchedule(self._settings.loop, self.task.data.order.steps_per_epoch).total_steps
        if (step := read_state(path)["step"]) >= total:
            raise InputError(
                f"--fork-from {source} is at step {step}, and this run ends at {total}: raise "
                "--max-steps or --epochs"
            )
        return path

    def _describe(self) -> dict[Path, bytes]:
        """Write the files that describe the run. Return those that each checkpoint gets."""
        folder = self.folder
        self._log.open(folder.path / "out.log")
        with writing_to(folder.path):
            folder.describe(
                self._identity.with_commits(), public_settings(self._settings), self.task.model
            )
        with naming_write_errors(f"cannot write to {gettempdir()}"), TemporaryDirectory() as name:
            self.task.describe(Path(name))
            paths = (path for path in Path(name).rglob("*") if path.is_file())
            files = {path.relative_to(name): path.read_bytes() for path in paths}
        return files | {Path(folder.config.name): folder.config.read_bytes()}

    def _announce(self, state: TrainState, steps: int, fork: Path | None) -> None:
        world, settings, order = self._world, self._settings, self.task.data.order
        model, hardware = settings.model, settings.hardware
        places = world.gather_objects(f"rank {world.rank} on {platform.node()} {world.device}")
        trained = sum(p.numel() for p in state.optimizers.parameters().values())
        towers = f"{model.amodel} + {model.tmodel}"
        log.info(f"{towers}: {trained:,} parameters to train, {hardware.precision}")
        log.info(f"{order.clips} training clips, {steps} steps of {order.global_batch_size}")
        log.info(f"World size {world.size}, {hardware.parallel}: {', '.join(places)}")
        self.task.warn_of_omissions()
        if isinstance(self.task.model, CLAP):
            _count_cut(self.task.data.sources, self.task.model, settings.data.prompt)
        if (warmup := settings.optim.warmup_steps(steps)) > steps:
            log.warning(f"--warmup {warmup} outlasts the run, which never reaches --lr")
        if state.step:
            log.info(f"Forking from {fork}" if fork else f"Resuming from step {state.step}")
