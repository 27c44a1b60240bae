"""The `Trainer`, which takes a run from its settings to its final model."""

import logging
import platform
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from time import monotonic
from typing import Any, Self

import torch

from open_clap.atomic import naming_write_errors, writing_to
from open_clap.errors import InputError
from open_clap.model import CLAP
from open_clap.weights.base_weights import fingerprint
from open_clap.weights.checkpoint import checkpoints_in, read_state
from open_clap.weights.folder import EMA_FOLDER
from open_clap.weights.loading import load, load_into
from training import train
from training.checkpoint.base_weights import store_base
from training.checkpoint.folder import RunFolder
from training.checkpoint.identity import Identity
from training.checkpoint.jsonl import read_records
from training.checkpoint.manager import CheckpointManager
from training.checkpoint.resolve import output_folder, resolve
from training.checkpoint.restore import fork_point, newest_intact
from training.checkpoint.retention import EarlyStopping, Retention, Score
from training.data.batch import Batch
from training.data.sources.datasets import name_datasets
from training.distributed.console import RunLog, console, logging_to
from training.distributed.join import join_world
from training.distributed.launcher import find_placement
from training.distributed.sharded import Sharded
from training.distributed.stopping import STOPPED, DivergedError, StoppedError
from training.distributed.world import World
from training.evaluation.outcome import ema_key
from training.evaluation.reports.tables import results_table
from training.evaluation.validation_set import ValidationSet
from training.reporting.callbacks import Callbacks
from training.reporting.meters import HealthMeter, SourceMeter, ThroughputMeter
from training.reporting.profiling import profiling
from training.reporting.reporter import Reporter
from training.settings.flags import PRETRAINING, settings_from_keywords
from training.settings.sections import Settings, public_settings
from training.settings.step_schedule import StepSchedule
from training.state import StepResult, create_state
from training.tasks.base import Task
from training.tasks.contrastive import ContrastiveTask

log = logging.getLogger(__name__)


class Trainer:
    """Trains a model into a run folder, and resumes the run if that folder holds one.

    Under `torchrun`, every rank makes one and calls `fit`.
    """

    _starting_model: CLAP | None = None
    _start = ""
    """The fingerprint of its weights."""

    def __init__(
        self, config: str | PathLike[str] | None = None, *, model: CLAP | None = None, **flags: Any
    ) -> None:
        """Check the settings. Nothing is read or written until `fit`.

        Args:
            config: a YAML file, or the name of a shipped one.
            model: a model to start from, which gets the trained weights when `fit` returns.
            flags: any flag of `training.main`, as in `lr=3e-4`; these win over the config.
                `train_data` and `val_data` also take data sets, and `losses` and `callbacks`
                take lists of objects.
        """
        if not isinstance(model, CLAP | None):
            raise InputError(f"model= takes a CLAP, got {model!r}; a path goes in pretrained=")
        flags, datasets = name_datasets(flags)
        given, rank = {"config": config, **flags}, find_placement().rank
        built, own = (
            (None, {}) if model is None else (model.config, {"prompt": model.notes.prompts})
        )
        settings = settings_from_keywords(given, PRETRAINING, built, own, rank)
        self._set_up(settings, partial(ContrastiveTask, start=model, datasets=datasets), None)
        self._starting_model = model

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        create_task: Callable[[Settings, World], Task] = ContrastiveTask,
        world: World | None = None,
    ) -> Self:
        """Make a trainer from a parsed command line, for any task, in a `world` already joined."""
        trainer = cls.__new__(cls)
        trainer._set_up(settings, create_task, world)
        return trainer

    def _set_up(
        self, given: Settings, create_task: Callable[[Settings, World], Task], world: World | None
    ) -> None:
        self._given, self._create_task, self._joined = given, create_task, world
        self._trained: CLAP | None = None
        self._weights: Path | None = None
        """Where the latest `fit` left them."""
        self._saved_at = monotonic()

    def fit(self) -> dict[str, Any]:
        """Train to the last step, or until a signal has the run saved and stopped.

        Returns:
            What the command prints: the last evaluation, or else `{"stopped_at_step": N}`.

        Raises:
            KeyboardInterrupt: after Ctrl-C, once the run is saved.
        """
        self._trained = self._weights = None
        with ExitStack() as stack:
            world = self.world = self._joined or self._join(stack)
            identity = self._open_data(stack)
            if world.on_main(self.folder.model.exists):
                log.info(
                    "This run has already finished; another --output or --name starts a new one."
                )
                result = self._finish()
            else:
                self._build_model()
                self._restore(identity, stack)
                stack.enter_context(world.stop.handling_signals())
                if self._train(identity.run_id):
                    self._export()
                    result = self._finish()
                else:
                    result = self._stop()
        if not self._joined:
            world.stop.pass_on_interrupt(result)
        return result

    @property
    def model(self) -> CLAP:
        """The model as `fit` left it, in evaluation mode, with none of training's wrappers."""
        if self._starting_model is not None:
            return self._starting_model
        if not self._weights:
            raise InputError("there is no trained model until fit() has taken a step and returned")
        if self._trained is None:
            # Any code that the folder names is the code that this trainer was given.
            self._trained = load(self._weights, device=self.world.device, trust_code=True)
        return self._trained

    # The stages of `fit`, in their order.

    def _join(self, stack: ExitStack) -> World:
        world = stack.enter_context(join_world(self._given.hardware))
        stack.enter_context(console(world.is_main))
        return world

    def _open_data(self, stack: ExitStack) -> Identity:
        """Settle the settings, open the data, and refuse a folder that holds another run."""
        world, given = self.world, self._given
        self._run_log, self._is_locked = RunLog(), False
        if world.is_main:
            stack.enter_context(logging_to(self._run_log))
        folder = self.folder = RunFolder(world.on_main(lambda: output_folder(given)))
        # A folder with no run in it is made, and locked, only once all the input has proved good.
        world.on_main(lambda: self._lock(stack) if folder.has_unfinished_run() else None)
        earlier = self._earlier = world.on_main(folder.earlier_run)
        self.settings = resolve(given, folder.path, world, earlier)
        log.info("Opening the data")
        self.task = world.together(lambda: self._create_task(self.settings, world))
        of_data = self.task.fingerprints()
        if len({str(each) for each in world.gather_objects(of_data)}) > 1:
            raise InputError("the processes see different data: do all nodes have the same files?")
        identity = Identity(
            command=self.task.command,
            settings=public_settings(self.settings),
            fingerprints=of_data | world.on_main(self._content_fingerprints),
            batch_size=given.loop.batch_size,
        )
        if not earlier:
            return identity
        earlier.require_same_run(identity, folder.path)
        # Not refused, since a script that is run again may draw its new model at random.
        if earlier.differs(identity, "model"):
            log.warning(
                "%s started from other weights than model= has; it gets the run's", folder.path
            )
        return earlier.completed_by(identity)

    def _build_model(self) -> None:
        settings, task = self.settings, self.task
        log.info("Building the model")
        self.world.together(task.build_model)
        keys = task.metric_keys()
        if settings.tuning.ema_decay and settings.keeping.top_k_checkpoint_select_dataset != "all":
            keys += map(ema_key, [*keys])
        self._score = Score(settings.keeping, keys)
        self._callbacks = self.world.together(lambda: Callbacks(settings.run.callbacks))

    def _restore(self, identity: Identity, stack: ExitStack) -> None:
        """Lock the folder, make the state, and load the run's newest checkpoint or its fork's."""
        world, task = self.world, self.task
        fork = world.on_main(self._fork_point)
        world.on_main(lambda: self._lock_unchanged(stack))
        own = world.on_main(lambda: newest_intact(self.folder.checkpoints, task.weights()))
        task.prepare()
        self.schedule = StepSchedule(self.settings.loop, task.data.order.steps_per_epoch)
        state = self.state = create_state(task, self.schedule.total_steps)
        self._results: dict[int, Mapping[str, float]] = {}
        """The latest evaluation, by its step."""
        if path := own or fork:
            results = world.together(lambda: state.load(path))["results"]
            # A fork's first step was the other run's to score.
            if results or not own:
                self._results = {state.step: results if own else {}}
        # Only now, so that a refusal leaves the run's files as they were.
        self._checkpoint_files = world.on_main(lambda: self._describe(identity))
        self._announce(None if own else fork)

    def _train(self, run_id: str) -> bool:
        """Train to the last step and return True or, if asked to stop, save and return False."""
        state, validation = self.state, self.task.validation
        steps = range(state.step, self.schedule.total_steps)
        with self.world.stop.acting_on_requests(), ExitStack() as stack:
            self._open_checkpoints(run_id, stack)
            self._open_logs(run_id, steps, stack)
            # The batches run on across epochs, so the workers never pause.
            batches = stack.enter_context(closing(self.task.batches(steps)))
            guarded = self.world.guarded(batches, self._agree)
            try:
                if self.settings.shortcuts.cache_frozen and not self.is_over():
                    with self.stopwatch.paused():
                        train.cache_frozen(state, self.folder.frozen)
                # A run can be stopped before or during an evaluation, which it then owes.
                self.evaluate_and_save(validation)
                while not self.is_over():
                    train.train_one_epoch(state, guarded, validation, self)
                self.world.agree()
            except StoppedError:
                self._save_now()
                return False
            except Exception as error:
                self._save_after(error)
                raise
            self.checkpoints.wait()
        return True

    def _export(self) -> None:
        """Write `model/` last of all, since it is the sign of a finished run."""
        state, task, world = self.state, self.task, self.world
        if self.settings.shortcuts.cache_frozen:
            world.on_main(lambda: shutil.rmtree(self.folder.frozen, ignore_errors=True))
        # A resumed run may have had its last evaluation before it was stopped.
        if task.exports_outcomes and not task.outcomes:
            train.evaluate(state, task.validation)
        if state.ema:
            averaged = self.folder.path / EMA_FOLDER
            # An earlier attempt may have got this far.
            world.on_main(lambda: shutil.rmtree(averaged, ignore_errors=True))
            with state.ema.applied(), state.parallel.whole() as model:
                world.on_main(lambda: task.export(model, averaged, state.step))
        with state.parallel.whole() as model:
            world.on_main(lambda: task.export(model, self.folder.model, state.step))

    def _finish(self) -> dict[str, Any]:
        folder = self.folder
        try:
            result = self.world.on_main(lambda: self.task.result(folder))
        except InputError as error:
            raise InputError(
                f"{error}. Move {folder.model} away, and the same command writes it again"
            ) from error
        self._hand_back(folder.model)
        log.info("%s\nRun folder: %s", results_table(result), folder.path)
        return result

    def _stop(self) -> dict[str, Any]:
        self.world.stop.leave_marker()
        step = self.state.step
        log.info("Stopped and saved at step %d; the same command resumes", step)
        self._hand_back(self.checkpoints.path_of(step) if step else None)
        return {STOPPED: step}

    def _hand_back(self, weights: Path | None) -> None:
        self._weights = weights
        if weights and self._starting_model is not None:
            load_into(self._starting_model, weights).eval()

    # What `train_one_epoch` calls. Every rank makes the same calls.

    def is_over(self) -> bool:
        return self.state.step >= self.schedule.total_steps or self._early_stopping.is_due

    def before_step(self, batch: Batch) -> None:
        """Raise on all ranks if the run is to stop, has met an error, or has too much bad data."""
        self._health.record_batch(batch)
        none_allowed = not self.settings.data.max_bad_fraction
        must_judge = self._agree(none_allowed and bool(batch.problems))
        if must_judge or self.schedule.log_due(self.state.step + 1):
            self._health.gather_problems()
            self.world.together(self._health.require_usable_clips)

    def after_step(self, batch: Batch, result: StepResult) -> None:
        """Count a step, and log it if that is due."""
        if self.settings.optim.on_non_finite == "stop" and result.skipped:
            raise DivergedError(
                f"step {self.state.step} had a loss of {result.loss:g} and a gradient norm of "
                f"{result.grad_norm:g}, and --on-non-finite is stop"
            )
        self._health.record_step(result.skipped)
        self._sources.record(batch.sources, result.losses)
        if self._reporter:
            self._reporter.progress.advance()
        with self.world.deferring_errors():
            self._callbacks.call("on_step", self.state, result)
        if self.schedule.log_due(self.state.step):
            self._log(batch, result)

    def evaluate_and_save(self, validation: Sequence[ValidationSet]) -> None:
        """Do whichever of the two is due, in that order: a checkpoint holds its step's scores."""
        step = self.state.step
        due = [data for data in validation if self.schedule.validation_due(step, data.intervals)]
        if due and step not in self._results:
            with self.stopwatch.paused():
                self._evaluate(due)
        self._save_if_due()

    def _agree(self, flag: bool = False) -> bool:
        """Agree on what only some ranks can know: a signal, an error, the time, and `flag`."""
        minutes = self.settings.loop.save_minutes
        overdue = minutes is not None and monotonic() - self._saved_at > 60 * minutes
        overdue, failed, flag = self.world.agree(overdue, self.checkpoints.has_failed(), flag)
        if failed:
            self.checkpoints.wait()
        if overdue:
            self._save_if_due(overdue=True)
        return flag

    def _log(self, batch: Batch, result: StepResult) -> None:
        state, step = self.state, self.state.step
        throughput = self._throughput.report(len(batch.clips), self.task.flops(batch))
        rates = state.optimizers.rates(step - 1)
        norms = result.group_norms if len(rates) > 1 else {}
        terms = state.world.mean(torch.stack([*state.terms.values()]).mean(1)).tolist()
        scalars = {
            "loss": result.loss.item(),
            **{f"term/{name}": value for name, value in zip(state.terms, terms, strict=True)},
            "grad_norm": result.grad_norm.item(),
            # The first group is the one with the audio tower, or the head.
            "lr": next(iter(rates.values())),
            **{f"lr/{group}": rate for group, rate in rates.items()},
            **{f"grad_norm/{group}": norm.item() for group, norm in norms.items()},
            **self.task.scalars(),
            **throughput,
            **self._sources.report(),
            **self._health.report(step),
        }
        if self._reporter:
            with self.world.deferring_errors():
                self._reporter.training(step, self.schedule.epoch_of(step), scalars)
        self._health.require_progress()

    def _evaluate(self, sets: Sequence[ValidationSet]) -> None:
        step, metrics = self.state.step, train.evaluate(self.state, sets)
        reporter, epoch = self._reporter, self.schedule.epoch_of(step)
        self.world.together(lambda: reporter.results(step, epoch, metrics) if reporter else None)
        self._results = {step: metrics}
        if reporter:
            reporter.examples(step, [(one, self.task.outcomes[one.name]) for one in sets])
        with self.world.deferring_errors():
            self._callbacks.call("on_evaluation", self.state, metrics)
        self._early_stopping.see(metrics)
        if self._early_stopping.is_due:
            log.info("Stopping early: --early-stop-patience has run out")

    def _save_if_due(self, stopping: bool = False, overdue: bool = False) -> None:
        """Start a checkpoint, which is written while training goes on."""
        state, step, results = self.state, self.state.step, self._results.get(self.state.step)
        lasting = stopping or self.schedule.save_due(step) or self.is_over()
        due = lasting or overdue or self.schedule.is_most_recent(step)
        if step and (due or results):
            with self.stopwatch.paused():
                if due or self.checkpoints.wants(results):
                    state.statistics.share(state.world)
                    scaler = state.precision.scaler.state_dict()
                    self.checkpoints.save(step, state.tensors(), scaler, results, lasting)
                    self._saved_at = monotonic()

    def _save_now(self) -> None:
        self._save_if_due(stopping=True)
        self.checkpoints.wait()

    def _save_after(self, error: Exception) -> None:
        """Save before an error ends the run, if the state is sound and all ranks are here to."""
        all_here = self.world.size == 1 or error is self.world.shared_error
        state = self.state
        if all_here and state.step and not (state.is_mid_step or isinstance(error, DivergedError)):
            try:
                self._save_now()
            except (InputError, DivergedError) as failure:
                log.warning("step %d is not saved: %s", state.step, failure)
            else:
                log.info("Saved at step %d; the same command resumes", state.step)

    # The parts that the stages set up.

    def _content_fingerprints(self) -> dict[str, list[str]]:
        resuming = bool(self._earlier) and not self.folder.model.exists()
        found = self.task.content_fingerprints(resuming)
        if self._starting_model is None:
            return found
        # Taken once, since `fit` writes into the model.
        self._start = self._start or fingerprint(self._starting_model.state_dict())
        return found | {"model": [self._start]}

    def _lock(self, stack: ExitStack) -> None:
        if not self._is_locked:
            stack.enter_context(self.folder.locked())
            self._is_locked = True

    def _lock_unchanged(self, stack: ExitStack) -> None:
        self._lock(stack)
        if self.folder.earlier_run() != self._earlier or self.folder.model.exists():
            raise InputError(
                f"another job trained in {self.folder.path} while this one was starting"
            )

    def _fork_point(self) -> Path | None:
        source = self.settings.run.fork_from
        if not source or checkpoints_in(self.folder.checkpoints):
            return None
        path = fork_point(source, self.task.weights())
        total = StepSchedule(self.settings.loop, self.task.data.order.steps_per_epoch).total_steps
        if (step := read_state(path)["step"]) >= total:
            raise InputError(
                f"--fork-from {source} is at step {step}, and this run ends at {total}: raise "
                "--max-steps or --epochs"
            )
        return path

    def _describe(self, identity: Identity) -> dict[Path, bytes]:
        """Write the files that describe the run. Return those that each checkpoint gets."""
        folder = self.folder
        self._run_log.open(folder.path / "out.log")
        with writing_to(folder.path):
            folder.describe(
                identity.with_commits(), public_settings(self.settings), self.task.model
            )
        with naming_write_errors(f"cannot write to {gettempdir()}"), TemporaryDirectory() as name:
            self.task.describe(Path(name))
            paths = (path for path in Path(name).rglob("*") if path.is_file())
            files = {path.relative_to(name): path.read_bytes() for path in paths}
        return files | {Path(folder.config.name): folder.config.read_bytes()}

    def _announce(self, fork: Path | None) -> None:
        world, settings, order = self.world, self.settings, self.task.data.order
        model, hardware, steps = settings.model, settings.hardware, self.schedule.total_steps
        places = world.gather_objects(f"rank {world.rank} on {platform.node()} {world.device}")
        trained = sum(p.numel() for p in self.state.optimizers.parameters().values())
        towers = f"{model.amodel} + {model.tmodel}"
        log.info(f"{towers}: {trained:,} parameters to train, {hardware.precision}")
        log.info(f"{order.clips} training clips, {steps} steps of {order.global_batch_size}")
        log.info(f"World size {world.size}, {hardware.parallel}: {', '.join(places)}")
        self.task.warn_of_omissions()
        if (warmup := settings.optim.warmup) > steps:
            log.warning(f"--warmup {warmup} outlasts the run, which never reaches --lr")
        if self.state.step:
            log.info(f"Forking from {fork}" if fork else f"Resuming from step {self.state.step}")

    def _open_checkpoints(self, run_id: str, stack: ExitStack) -> None:
        folder, keeping = self.folder.checkpoints, self.settings.keeping
        weights, base = self.task.weights(), None
        if frozen := {name: weights[name] for name in self.task.base_names}:
            base = store_base(frozen, self.folder.path, self.settings.run, self.world)
        self.checkpoints = CheckpointManager(
            folder,
            Retention(folder, keeping, self._score),
            self._checkpoint_files,
            run_id,
            self.world,
            sharded=isinstance(self.state.parallel, Sharded),
            on_save=partial(self._callbacks.call, "on_save"),
            base=base,
        )
        stack.callback(self.checkpoints.close)
        self._saved_at = monotonic()

    def _open_logs(self, run_id: str, steps: range, stack: ExitStack) -> None:
        settings, world, folder, state = self.settings, self.world, self.folder, self.state

        def reporter() -> Reporter:
            shown = settings.tracking, settings.model.front_end, public_settings(settings)
            opened = Reporter(folder, run_id, *shown, steps, scored=bool(self._results))
            stack.push(lambda kind, *_: opened.close(failed=kind is not None))
            return opened

        self._reporter = world.together(reporter if world.is_main else lambda: None)
        self._early_stopping = EarlyStopping(settings.keeping, self._score)
        for record in world.on_main(lambda: read_records(folder.results)):
            self._early_stopping.see(record)
        if settings.run.profile:
            advance = stack.enter_context(profiling(folder.path / "profile", world, len(steps)))
            self._callbacks.listen("on_step", lambda *_: advance())
        data = self.task.data
        self._health = HealthMeter(state.world, settings.data)
        self._sources = SourceMeter(data.source_names, state.world)
        self._throughput = ThroughputMeter(state.world, state.precision.dtype, data.workers)
        self.stopwatch = self._throughput.stopwatch
