"""One probe: its classes, its batches, and what it leaves in its run folder."""

import json
import logging
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from open_clap.config import ProbeLoss
from open_clap.errors import InputError
from open_clap.probe import Head, HeadConfig, Probe
from open_clap.weights.probe_folder import save_probe
from training.data.batch import Batch
from training.data.classes import Classes
from training.data.data import Data
from training.data.omissions import require_few_bad
from training.data.source import Omissions
from training.distributed.world import World
from training.evaluation.embed import Embedder
from training.evaluation.outcome import flat_metrics
from training.evaluation.reports.details import result_file, write_details
from training.evaluation.reports.provenance import describe_weights, provenance
from training.evaluation.validation_set import warn_of_unknown_labels
from training.optim.precision import Precision
from training.probe.features import Features
from training.probe.task import FineTuningTask, FrozenProbeTask, as_targets
from training.run.folder import RunFolder
from training.seeding import Use, torch_seed_for
from training.settings.sections import Settings, flatten
from training.starting_model import starting_model
from training.state import TrainState
from training.train import evaluate

log = logging.getLogger(__name__)

COMMAND = "linear_probe"


class Probing:
    command = COMMAND

    def __init__(
        self,
        settings: Settings,
        world: World,
        frozen_model: Callable[[Settings], Features],
        copy_model: bool,
    ) -> None:
        """Open and check the data.

        Args:
            frozen_model: gives the same features to every probe of the same weights.
            copy_model: whether `model/` gets a copy of a frozen model, or just its name.
        """
        self._settings, self._world = settings, world
        self._frozen_model, self._copy_model = frozen_model, copy_model
        # Stored features take so little work that each rank trains the same head on all of them.
        self.learners = World(device=world.device) if settings.embeds_once else world
        self.data = Data(settings, world, streaming=False, shrink_to=self.learners.size)
        if not self.data.validation:
            raise InputError("a probe needs --val-data to be scored on, or --fold-column")
        self._labels = [
            [source.annotations(index).labels for index in range(len(source))]
            for source in self.data.sources
        ]
        self._classes = self._find_classes()
        known = [[bool(self._classes.numbers(clip)) for clip in some] for some in self._labels]
        self._keep([np.flatnonzero(some).tolist() for some in known], "has one of the classes")

    def fingerprints(self) -> dict[str, list[str]]:
        return {**self.data.fingerprints(), "class_label_path": list(self._classes.names)}

    def create_task(self) -> FrozenProbeTask | FineTuningTask:
        settings, config = self._settings, self._settings.probe
        features = self._frozen_model(settings) if config.lp_freeze else None
        model = features.model if features else starting_model(settings)
        self.data.require_fit(model)
        self._weights = describe_weights(model, settings.run.pretrained)
        torch.manual_seed(torch_seed_for(settings.loop.seed, Use.WEIGHTS, 1))
        shape = HeadConfig(
            classes=self._classes.names,
            mlp=config.lp_mlp,
            activation=config.lp_act,
            loss=config.lp_loss,
        )
        head = Head(model.config.embed_dim, shape)
        self._task: FrozenProbeTask | FineTuningTask = (
            FrozenProbeTask(features, head, settings)
            if features
            else FineTuningTask(Probe(model, head), settings)
        )
        return self._task

    def prepare(self) -> None:
        settings, world = self._settings, self._world
        self._task.probe.to(world.device)
        if not settings.embeds_once:
            return
        log.info("Embedding %d training clips", self.data.order.clips)
        embedder = Embedder(world, settings.evaluation.eval_batch_size, settings.data)
        features = self._frozen_model(settings)
        with Precision(settings.hardware.precision, world.device).autocast():
            embedded = [features.of(source, embedder) for source in self.data.sources]
        for source, (clips, _, problems) in zip(self.data.sources, embedded, strict=True):
            bad = Omissions(bad=problems, lost=len(problems))
            require_few_bad(source.name, len(clips), bad, settings.data)
            for problem in problems:
                log.warning("left out a training clip: %s", problem)
        self._keep([one.clips for one in embedded], "is usable")
        self._features = torch.cat([one.rows for one in embedded]).to(world.device)
        self._task.probe.head.standardise(self._features)

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        targets = partial(_targets, self._classes, self._settings.probe.lp_loss)
        if not self._settings.embeds_once:
            yield from self.data.training_batches(self._task.probe.model, steps, targets)
            return
        device, sizes = self._world.device, torch.tensor([*map(len, self._labels)])
        truth = targets([clip for some in self._labels for clip in some]).to(device)
        sources = torch.repeat_interleave(sizes).to(device)
        for slots in self.data.order.batches(steps):
            clips = tuple(slot.clip for slot in slots)
            rows = torch.tensor(clips).to(device, non_blocking=True)
            yield Batch(
                audio=self._features[rows],
                lengths=torch.zeros_like(rows),
                clips=clips,
                sources=sources[rows],
                targets=truth[rows],
            )

    def finish(self, state: TrainState, folder: RunFolder) -> None:
        settings, sets = self._settings, self.data.validation
        # A resumed run may have had its last evaluation before it was stopped.
        if not self._task.outcomes:
            evaluate(state, sets)
        record = provenance(self._weights, settings, sets, texts=False)
        record["probe"] = {
            **flatten(settings.probe),
            **flatten(settings.augment),
            "train_data": list(settings.data.train_data),
            "where": list(settings.data.train_where),
            "num_samples": self.data.order.clips,
            "steps": state.step,
            "classes": list(self._classes.names),
        }
        outcomes = self._task.outcomes
        result = {**flat_metrics(outcomes), "provenance": record}
        self._world.on_main(lambda: write_details(folder.path, COMMAND, result, sets, outcomes))
        with state.parallel.whole() as model:
            frozen = settings.probe.lp_freeze
            probe = Probe(self._task.probe.model, model) if frozen else model
            source = settings.run.pretrained if frozen and not self._copy_model else None
            self._world.on_main(lambda: save_probe(probe, folder.model, source))

    def result(self, folder: RunFolder) -> dict[str, Any]:
        return json.loads(result_file(folder.path, COMMAND).read_bytes())

    def _find_classes(self) -> Classes:
        listed, sets = self._settings.evaluation.class_label_path, self.data.validation
        trained = {label for some in self._labels for clip in some for label in clip}
        if not trained:
            raise InputError("the training data has no labels; --label-column names their column")
        # A class that only validation has then counts against the probe, and is not dropped.
        seen = Classes.among(trained.union(*(data.labels for data in sets)))
        classes = Classes.read(listed) if listed else seen
        if len(classes) < 2:
            raise InputError(f"a probe needs two classes or more, got only {classes.names[0]!r}")
        warn_of_unknown_labels("the training data", trained, classes)
        for data in sets:
            if data.spec.values("class-label-path"):
                raise InputError(f"a probe has one list of classes: give {data.name}'s as a flag")
            data.require_classes()
        return classes

    def _keep(self, rows: list[list[int]], having: str) -> None:
        """Train on just these clips of each source."""
        for source, kept in zip(self.data.sources, rows, strict=True):
            if not kept:
                raise InputError(f"no training clip of {source.name} {having}")
            if len(kept) < len(source):
                lost = len(source) - len(kept)
                log.warning("%s: left out %d clips, none of which %s", source.name, lost, having)
        self._labels = [
            [some[row] for row in kept] for some, kept in zip(self._labels, rows, strict=True)
        ]
        self.data.keep(rows)


def _targets(classes: Classes, loss: ProbeLoss, labels: Sequence[Sequence[str]]) -> Tensor:
    return as_targets(classes.multi_hot(labels), loss)
