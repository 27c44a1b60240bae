"""What is trained: the part of a run that the loop knows nothing about."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from open_clap.losses import info_nce
from open_clap.model import CLAP
from open_clap.towers.packing import lay_out
from open_clap.weights.folder import describe
from training.data.batch import Batch
from training.distributed.gather import gather_rows
from training.distributed.sharded import unsharded
from training.distributed.world import World
from training.evaluation.contrastive import metric_keys, score_sets
from training.evaluation.outcome import flat_metrics
from training.evaluation.validation_set import ValidationSet
from training.optim.groups import module_groups
from training.optim.optimizers import Optimizers
from training.run.flops import ModelFlops
from training.settings.sections import OptimConfig


class Task(Protocol):
    @property
    def model(self) -> nn.Module:
        """The module that is optimized. Each of its outputs has a row for each sample."""

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        """The arguments of the model's forward pass."""

    def losses(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """(batch,), for this rank's samples; the mean over all ranks' is the loss."""

    def optimizers(self, total_steps: int) -> Optimizers: ...

    def after_update(self) -> None:
        """Bring the weights back within their limits."""

    def scalars(self) -> dict[str, float]:
        """Values to log beside the loss. Called on every rank."""

    def flops(self, batch: Batch) -> float | None:
        """The arithmetic of a step on this rank's batch, if it is known."""

    def evaluate(self, model: Any, sets: Sequence[ValidationSet]) -> dict[str, float]:
        """The metrics of the whole model, by `<set>/<metric>`, the same on every rank."""

    def metric_keys(self, sets: Sequence[ValidationSet]) -> list[str]:
        """Those of its keys that a checkpoint can be chosen by."""

    def parts(self) -> dict[str, nn.Module]:
        """The modules that a checkpoint holds, by their names there."""

    def describe(self, folder: Path) -> None:
        """Write the files that it takes, besides the weights, to load a checkpoint as a model."""


class ContrastiveTask:
    """Pretraining with InfoNCE. Each rank scores its own pairs against the global batch."""

    def __init__(self, model: CLAP, config: OptimConfig, world: World) -> None:
        # InfoNCE has one scale.
        model.logit_scale_t.requires_grad_(False)
        self.model = model
        self._config, self._world = config, world
        self._flops = ModelFlops(model)

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        audio = batch.audio, batch.lengths, batch.views, batch.stripes
        return *audio, batch.ids, batch.mask, self._layout(batch)

    def losses(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        audio, text, scale = outputs
        pairs = gather_rows(torch.stack([audio, text], dim=1), self._world)
        first = self._world.rank * len(audio)
        return info_nce(pairs[:, 0], pairs[:, 1], scale, rows=range(first, first + len(audio)))

    def optimizers(self, total_steps: int) -> Optimizers:
        groups = module_groups(self.model, self._config.split_opt)
        return Optimizers(groups, self._config, total_steps)

    def after_update(self) -> None:
        self.model.clamp_logit_scales()

    def scalars(self) -> dict[str, float]:
        return {"logit_scale": unsharded(self.model.logit_scale_a.detach()).exp().item()}

    def flops(self, batch: Batch) -> float | None:
        return self._flops.of_step(batch)

    def evaluate(self, model: Any, sets: Sequence[ValidationSet]) -> dict[str, float]:
        return flat_metrics(score_sets(model, sets))

    def metric_keys(self, sets: Sequence[ValidationSet]) -> list[str]:
        return metric_keys(sets)

    def parts(self) -> dict[str, nn.Module]:
        return {"model": self.model}

    def describe(self, folder: Path) -> None:
        describe(self.model, folder)

    def _layout(self, batch: Batch) -> Tensor | None:
        model = self.model
        if not (model.text_tower.packs and batch.caption_lengths):
            return None
        layout = lay_out(batch.caption_lengths, model.config.text_max_length)
        if layout is None or batch.audio.is_cpu:
            return layout
        return layout.pin_memory().to(batch.audio.device, non_blocking=True)
