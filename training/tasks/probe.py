"""A probe: a classifier on the audio embeddings of a model that is frozen or fine-tuned."""

import json
import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.config import ProbeLoss
from open_clap.errors import InputError
from open_clap.inference import inferring
from open_clap.io.urls import redacted, without_secrets
from open_clap.model import CLAP
from open_clap.probe import Head, HeadConfig, Probe
from open_clap.weights.folder import CONFIG_FILE
from open_clap.weights.locate import open_pretrained
from open_clap.weights.probe_folder import HEAD_FILE, describe_probe, save_probe
from open_clap.weights.tensor_file import read_tensor_file
from training.checkpoint.folder import RunFolder
from training.checkpoint.restore import starting_model
from training.data.batch import Batch
from training.data.classes import Classes
from training.data.data import Data
from training.data.dataset import Targets
from training.data.seeding import Use, torch_seed_for
from training.data.source import Omissions, Source, require_few_bad
from training.distributed.world import World
from training.evaluation.embed import Embedded
from training.evaluation.outcome import Outcome, can_be_ranked, flat_metrics
from training.evaluation.reports.details import (
    describe_weights,
    provenance,
    result_file,
    write_details,
)
from training.evaluation.validation_set import ValidationSet, warn_of_unknown_labels
from training.optim.optimizers import Group, Optimizers
from training.optim.precision import Precision
from training.settings.sections import Settings, flatten
from training.tasks.base import Task
from training.tasks.frozen_cache import Frozen, require_cacheable, store_outputs

log = logging.getLogger(__name__)


def probe_losses(outputs: Tensor, targets: Tensor, loss: ProbeLoss) -> Tensor:
    """Compute the losses (batch,) of outputs and targets (batch, classes). Targets may be soft."""
    if loss == "ce":
        return F.cross_entropy(outputs, targets, reduction="none")
    of_each = F.mse_loss if loss == "mse" else F.binary_cross_entropy_with_logits
    return of_each(outputs, targets, reduction="none").mean(1)


def as_targets(truth: Tensor, loss: ProbeLoss) -> Tensor:
    """Turn multi-hot labels into targets. Under `ce`, a clip's labels share a weight of 1.

    A crop may have none of the classes, and then has no loss under `ce`.
    """
    return truth / truth.sum(1, keepdim=True).clamp(min=1) if loss == "ce" else truth


class ProbeTask(Task):
    """What both kinds of probe share: their classes, their loss, their metrics and their files."""

    command = "linear_probe"
    exports_outcomes = True
    probe: Probe

    def __init__(self, settings: Settings, world: World) -> None:
        # Stored features take so little work that each rank trains the same head on all of them.
        group = World(device=world.device) if settings.embeds_once else world
        data = Data(settings, world, streaming=False, shrink_to=group.size, words=False)
        super().__init__(settings, world, data)
        self.data_parallel_group = group
        if not self.validation:
            raise InputError("a probe needs --val-data to be scored on, or --fold-column")
        self._labels = [
            [source.annotations(index).labels for index in range(len(source))]
            for source in self.data.sources
        ]
        self._classes = self._find_classes()
        known = [[bool(self._classes.numbers(clip)) for clip in some] for some in self._labels]
        self._keep([np.flatnonzero(some).tolist() for some in known], "has one of the classes")

    def fingerprints(self) -> dict[str, list[str]]:
        return {**super().fingerprints(), "class_label_path": list(self._classes.names)}

    def metric_keys(self) -> list[str]:
        names = (*self.settings.probe.metrics, "loss")
        return [f"{data.name}/{name}" for data in self.validation for name in names]

    def prepare(self) -> None:
        self.probe.to(self.world.device)

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        return self.data.training_batches(self.probe.model, steps, self._targets)

    def global_terms(self, outputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        assert batch.targets is not None
        loss = self.settings.probe.lp_loss
        return {loss: probe_losses(outputs["logits"], batch.targets, loss)}

    def scalars(self) -> dict[str, float]:
        classes = len(self.probe.classes)
        return {"chance_loss": math.log(classes)} if self.settings.probe.lp_loss == "ce" else {}

    def evaluate(self, model: Any, sets: Sequence[ValidationSet]) -> dict[str, float]:
        self.outcomes = {data.name: self._score(self._outputs(model, data), data) for data in sets}
        return flat_metrics(self.outcomes)

    def result(self, folder: RunFolder) -> dict[str, Any]:
        read_tensor_file(folder.model / HEAD_FILE)
        if self.saves_whole_model or (folder.model / CONFIG_FILE).exists():
            open_pretrained(folder.model).read()
        try:
            return json.loads((path := result_file(folder.path, self.command)).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from error

    @property
    def _targets(self) -> Targets:
        return partial(_targets, self._classes, self.settings.probe.lp_loss)

    def _add_head(self, model: CLAP) -> Probe:
        settings, config = self.settings, self.settings.probe
        self.require_fit(model)
        self._weights = describe_weights(model, settings.run.pretrained)
        torch.manual_seed(torch_seed_for(settings.loop.seed, Use.WEIGHTS, 1))
        shape = HeadConfig(
            classes=self._classes.names,
            mlp=config.lp_mlp,
            activation=config.lp_act,
            loss=config.lp_loss,
        )
        return Probe(model, Head(model.config.embed_dim, shape))

    def _write_details(self, folder: Path, step: int) -> None:
        """Write the result, with how it was made, and each clip's prediction."""
        settings, sets = self.settings, self.validation
        record = provenance(self._weights, settings.model, settings.hardware.precision, sets)
        record["probe"] = {
            **flatten(settings.probe),
            **flatten(settings.augment),
            **without_secrets({"train_data": list(settings.data.train_data)}),
            "where": list(settings.data.train_where),
            "num_samples": self.data.order.clips,
            "steps": step,
            "classes": list(self._classes.names),
        }
        result = {**flat_metrics(self.outcomes), "provenance": record}
        write_details(folder, self.command, result, sets, self.outcomes)

    @abstractmethod
    def _outputs(self, model: Any, data: ValidationSet) -> Embedded:
        """Run the head on a set, with its outputs (clips, classes) as the rows."""

    def _score(self, outputs: Embedded, data: ValidationSet) -> Outcome:
        outcome, config, head = (
            Outcome(data.counts(len(outputs.clips), outputs.problems)),
            self.settings.probe,
            self.probe.head,
        )
        if not can_be_ranked(data.name, outputs.rows):
            return outcome
        classes, chances = Classes(head.config.classes), head.probabilities(outputs.rows)
        if found := outcome.add_classes(data, outputs.clips, classes, outputs.rows, chances):
            targets = as_targets(found.truth.float(), config.lp_loss)
            outcome.metrics |= {
                **self.world.unless_stopped(lambda: found.metrics(config.metrics, data.resamples)),
                "loss": probe_losses(found.scores, targets, config.lp_loss).mean().item(),
            }
        return outcome

    def _optimizers(self, encoder: dict[str, nn.Parameter], steps: int) -> Optimizers:
        """Make an optimizer for the head, and one for the encoder.

        Under `--split-opt` the groups take LAION-CLAP's names, and with them its flags.
        """
        config = self.settings.optim
        new, old = ("new", "pretrained") if config.split_opt else ("head", "encoder")
        rate = self.settings.probe.lp_lr if config.lr_new is None else config.lr_new
        head = dict(self.probe.head.named_parameters(prefix="head"))
        groups = {
            new: Group(head, replace(config.of_group(new), lr=rate)),
            old: Group(encoder, config.of_group(old)),
        }
        return Optimizers(self.probe, groups, steps)

    def _find_classes(self) -> Classes:
        listed, sets = self.settings.evaluation.class_label_path, self.validation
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


class FrozenProbeTask(ProbeTask):
    """Trains and checkpoints the head alone. The model stays in evaluation mode."""

    saves_whole_model = False

    def __init__(
        self, settings: Settings, world: World, load_model: Callable[[], CLAP], copy_model: bool
    ) -> None:
        """Open and check the data.

        Args:
            load_model: gives the frozen model, which the probes of several folds share.
            copy_model: whether `model/` gets a copy of the frozen model, or just its name.
        """
        super().__init__(settings, world)
        self._load_model, self._copy_model = load_model, copy_model
        self._embedder = self.embedder.storing()

    def build_model(self) -> None:
        self.probe = self._add_head(self._load_model().requires_grad_(False).eval())
        self.model = self.probe.head
        if self.settings.shortcuts.cache_frozen and not self.settings.embeds_once:
            require_cacheable(self._frozen, self.data)

    @property
    def _frozen(self) -> Frozen:
        return Frozen(self.probe.model, ["audio"], sees_stripes=False)

    def cache_frozen(self, model: Any, folder: Path) -> None:
        if not self.settings.embeds_once:
            views = self.settings.shortcuts.cache_views or 1
            self.data.stored[0] = store_outputs(
                self._frozen, self.data, self.embedder, views, folder
            )

    def prepare(self) -> None:
        """Embed the training clips, if they give the same features in every epoch."""
        settings, world = self.settings, self.world
        super().prepare()
        if not settings.embeds_once:
            return
        log.info("Embedding %d training clips", self.data.order.clips)
        with Precision(settings.hardware.precision, world.device).autocast():
            embedded = [self._features(source) for source in self.data.sources]
        for source, (clips, _, problems, _) in zip(self.data.sources, embedded, strict=True):
            bad = Omissions(bad=problems, lost=len(problems))
            require_few_bad(source.name, len(clips), bad, settings.data)
            for problem in problems:
                log.warning("left out a training clip: %s", problem)
        self._keep([one.clips for one in embedded], "is usable")
        self._stored = torch.cat([one.rows for one in embedded]).to(world.device)
        self.probe.head.standardise(self._stored)

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        if not self.settings.embeds_once:
            yield from super().batches(steps)
            return
        device, sizes = self.world.device, torch.tensor([*map(len, self._labels)])
        truth = self._targets([clip for some in self._labels for clip in some]).to(device)
        sources = torch.repeat_interleave(sizes).to(device)
        for slots in self.data.order.batches(steps):
            clips = tuple(slot.clip for slot in slots)
            rows = torch.tensor(clips).to(device, non_blocking=True)
            yield Batch(
                audio=self._stored[rows],
                lengths=torch.zeros_like(rows),
                clips=clips,
                sources=sources[rows],
                targets=truth[rows],
            )

    def forward(self, model: Callable[..., Any], batch: Batch, tokens: bool) -> dict[str, Tensor]:
        if self.settings.embeds_once:
            return {"logits": model(batch.audio)}
        with torch.no_grad():
            if (pooled := batch.audio_pooled) is None:
                pooled = self.probe.model.pool_clips(batch.audio, batch.lengths, batch.views)
            features = self.probe.model.audio_projection(pooled).float()
        return {"logits": model(features)}

    def export(self, model: Any, folder: Path, step: int) -> None:
        self._write_details(folder.parent, step)
        named = self.settings.run.pretrained or ""
        # A URL without its token would be of no use.
        source = None if self._copy_model or redacted(named) != named else named
        save_probe(Probe(self.probe.model, model), folder, source)

    def optimizers(self, total_steps: int) -> Optimizers:
        return self._optimizers({}, total_steps)

    def after_update(self) -> None:
        """The head has no limits."""

    def parts(self) -> dict[str, nn.Module]:
        return {"head": self.probe.head}

    def describe(self, folder: Path) -> None:
        describe_probe(self.probe, folder, self.settings.run.pretrained)

    def _outputs(self, model: Any, data: ValidationSet) -> Embedded:
        with inferring(frozen := self.probe.model, gradients=False):
            return self._embedder.clips(frozen, data.source, Probe(frozen, model))

    def _features(self, source: Source) -> Embedded:
        with inferring(model := self.probe.model, gradients=False):
            return self._embedder.projected(model, source, model.audio_projection)


class FineTuningTask(ProbeTask):
    """Trains the head together with the audio tower and its projection."""

    def build_model(self) -> None:
        if self.settings.shortcuts.cache_frozen:
            raise InputError("--cache-frozen needs --lp-freeze")
        self.model = self.probe = self._add_head(starting_model(self.settings.start))
        self.begin_history(self.probe.model)
        for name, parameter in self.probe.model.named_parameters():
            if not name.startswith(("audio_tower.", "audio_projection.")):
                parameter.requires_grad_(False)

    def forward(self, model: Callable[..., Any], batch: Batch, tokens: bool) -> dict[str, Tensor]:
        return {"logits": model(batch.audio, batch.lengths, batch.views, batch.stripes)}

    def export(self, model: Any, folder: Path, step: int) -> None:
        self._write_details(folder.parent, step)
        self.end_history(model.model, folder, step)
        save_probe(model, folder, None)

    def optimizers(self, total_steps: int) -> Optimizers:
        return self._optimizers(
            dict(self.probe.model.named_parameters(prefix="model")), total_steps
        )

    def after_update(self) -> None:
        self.probe.model.clamp_logit_scales()

    def parts(self) -> dict[str, nn.Module]:
        return {"model": self.probe.model, "head": self.probe.head}

    def describe(self, folder: Path) -> None:
        describe_probe(self.probe, folder, None)

    def _outputs(self, model: Any, data: ValidationSet) -> Embedded:
        return data.embedder.clips(model.model, data.source, model)


def _targets(classes: Classes, loss: ProbeLoss, labels: Sequence[Sequence[str]]) -> Tensor:
    return as_targets(classes.multi_hot(labels), loss)
