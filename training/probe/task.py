"""The probe's loss, optimizers and metrics, over a model that is frozen or fine-tuned."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from open_clap.config import ProbeLoss
from open_clap.probe import Head, Probe
from open_clap.weights.probe_folder import describe_probe
from training.data.batch import Batch
from training.data.classes import Classes
from training.evaluation.embed import Embedded
from training.evaluation.outcome import Outcome, can_be_ranked, flat_metrics
from training.evaluation.validation_set import ValidationSet
from training.optim.groups import Group
from training.optim.optimizers import Optimizers
from training.probe.features import Features
from training.settings.sections import Settings


def probe_losses(outputs: Tensor, targets: Tensor, loss: ProbeLoss) -> Tensor:
    """(batch,), from (batch, classes) of each. Targets may be soft."""
    if loss == "ce":
        return F.cross_entropy(outputs, targets, reduction="none")
    of_each = F.mse_loss if loss == "mse" else F.binary_cross_entropy_with_logits
    return of_each(outputs, targets, reduction="none").mean(1)


def as_targets(truth: Tensor, loss: ProbeLoss) -> Tensor:
    """Under `ce`, a clip's labels share a weight of 1."""
    return truth / truth.sum(1, keepdim=True) if loss == "ce" else truth


class ProbeTask(ABC):
    model: nn.Module

    def __init__(self, probe: Probe, settings: Settings) -> None:
        self.probe, self._settings = probe, settings
        self.outcomes: dict[str, Outcome] = {}
        """Of the latest evaluation."""

    def before_step(self, step: int) -> bool:
        return False

    def losses(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        assert batch.targets is not None
        return probe_losses(outputs[0], batch.targets, self._settings.probe.lp_loss)

    def scalars(self) -> dict[str, float]:
        classes = len(self.probe.classes)
        return {"chance_loss": math.log(classes)} if self._settings.probe.lp_loss == "ce" else {}

    def flops(self, batch: Batch) -> float | None:
        return None

    def metric_keys(self, sets: Sequence[ValidationSet]) -> list[str]:
        names = (*self._settings.probe.metrics, "loss")
        return [f"{data.name}/{name}" for data in sets for name in names]

    def evaluate(self, model: Any, sets: Sequence[ValidationSet]) -> dict[str, float]:
        self.outcomes = {data.name: self._score(self._outputs(model, data), data) for data in sets}
        return flat_metrics(self.outcomes)

    @abstractmethod
    def _outputs(self, model: Any, data: ValidationSet) -> Embedded:
        """With the head's outputs (clips, classes) as the rows."""

    def _score(self, outputs: Embedded, data: ValidationSet) -> Outcome:
        outcome, config, head = Outcome(data.counts(outputs)), self._settings.probe, self.probe.head
        if not can_be_ranked(data.name, outputs.rows):
            return outcome
        classes, chances = Classes(head.config.classes), head.probabilities(outputs.rows)
        if found := outcome.add_classes(data, outputs.clips, classes, outputs.rows, chances):
            targets = as_targets(found.truth.float(), config.lp_loss)
            outcome.metrics |= {
                **found.metrics(config.metrics, data.resamples),
                "loss": probe_losses(found.scores, targets, config.lp_loss).mean().item(),
            }
        return outcome

    def _optimizers(self, encoder: dict[str, nn.Parameter], steps: int) -> Optimizers:
        """Under `--split-opt` the groups take LAION-CLAP's names, and with them its flags."""
        config = self._settings.optim
        new, old = ("new", "pretrained") if config.split_opt else ("head", "encoder")
        rate = self._settings.probe.lp_lr if config.lr_new is None else config.lr_new
        head = dict(self.probe.head.named_parameters(prefix="head"))
        groups = {
            new: Group(head, replace(config.of_group(new), lr=rate)),
            old: Group(encoder, config.of_group(old)),
        }
        return Optimizers(self.probe, groups, steps)


class FrozenProbeTask(ProbeTask):
    """The head alone is trained and checkpointed. The model stays in evaluation mode."""

    def __init__(self, features: Features, head: Head, settings: Settings) -> None:
        super().__init__(Probe(features.model, head), settings)
        self.model, self._features = head, features

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        if self._settings.embeds_once:
            return (batch.audio,)
        with torch.no_grad():
            return (self.probe.model.project_clips(batch.audio, batch.lengths, batch.views),)

    def optimizers(self, total_steps: int) -> Optimizers:
        return self._optimizers({}, total_steps)

    def after_update(self) -> None:
        """The head has no limits."""

    def parts(self) -> dict[str, nn.Module]:
        return {"head": self.probe.head}

    def describe(self, folder: Path) -> None:
        describe_probe(self.probe, folder, self._settings.run.pretrained)

    def _outputs(self, model: Any, data: ValidationSet) -> Embedded:
        features = self._features.of(data.source, data.embedder)
        # Equal features are scored once, so that they tie exactly.
        distinct, places = features.rows.unique(dim=0, return_inverse=True)
        return features._replace(rows=model(distinct.to(data.embedder.world.device)).cpu()[places])


class FineTuningTask(ProbeTask):
    def __init__(self, probe: Probe, settings: Settings) -> None:
        super().__init__(probe, settings)
        for name, parameter in probe.model.named_parameters():
            if not name.startswith(("audio_tower.", "audio_projection.")):
                parameter.requires_grad_(False)
        self.model = probe

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        return batch.audio, batch.lengths, batch.views, batch.stripes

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
