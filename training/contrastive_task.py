"""Pretraining, as a task. Each rank scores its own pairs against the global batch."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from open_clap.model import CLAP
from open_clap.towers.packing import lay_out
from open_clap.weights.folder import describe
from training.data.batch import Batch
from training.distributed.gather import gather_rows
from training.distributed.sharded import unsharded
from training.distributed.world import World
from training.evaluation.contrastive import metric_keys, score_sets
from training.evaluation.outcome import Outcome, flat_metrics
from training.evaluation.validation_set import ValidationSet
from training.losses.pairs import Embeddings, Pairs
from training.losses.registry import find_loss
from training.losses.teacher import Teacher
from training.optim.groups import module_groups
from training.optim.optimizers import Optimizers
from training.run.flops import ModelFlops
from training.seeding import Use, torch_seed_for
from training.settings.sections import Settings
from training.tuning.freezing import freeze, hold_frozen_statistics
from training.tuning.lora import add_lora


class ContrastiveTask:
    def __init__(
        self,
        model: CLAP,
        settings: Settings,
        world: World,
        steps_per_epoch: int = 1,
        teacher: Teacher | None = None,
    ) -> None:
        """Leave trainable just what the settings train and the loss uses."""
        self.model, self._settings, self._world, self._teacher = model, settings, world, teacher
        self._loss, self._flops = find_loss(settings.loss.loss), ModelFlops(model)
        epochs = settings.tuning.freeze_text_after
        self._text_frozen_from = math.inf if epochs < 0 else epochs * steps_per_epoch
        self.outcomes: dict[str, Outcome] = {}
        self._choose_scalars()
        freeze(model, settings.tuning)
        torch.manual_seed(torch_seed_for(settings.loop.seed, Use.WEIGHTS, 2))
        add_lora(model, settings.tuning)

    def before_step(self, step: int) -> bool:
        if freezing := step >= self._text_frozen_from:
            self.model.text_tower.requires_grad_(False)
            self._text_frozen_from = math.inf
        tuning = self._settings.tuning
        if tuning.freeze_audio or tuning.freeze_audio_layers or tuning.lora_rank:
            hold_frozen_statistics(self.model.audio_tower)
        return freezing

    def inputs(self, batch: Batch) -> tuple[Any, ...]:
        audio = batch.audio, batch.lengths, batch.views, batch.stripes
        return *audio, batch.ids, batch.mask, self._layout(batch)

    def losses(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        config, size, extra = self._settings.loss, len(batch.clips), outputs[3:]
        rows = range(self._world.rank * size, (self._world.rank + 1) * size)
        given: dict[str, Any] = {}
        if self.model.config.clap_mlploss:
            given["transformed"] = self._gathered(*extra)
        elif extra:
            (given["bias"],) = extra
        if self._teacher and batch.teacher:
            given["teacher"] = self._gathered(*self._teacher.embed(batch.teacher))
        if batch.partner_offsets is not None:
            offsets = self._everyones(batch.partner_offsets)
            given["partners"] = offsets + torch.arange(len(offsets), device=offsets.device)
            given["weights"] = self._everyones(batch.weights)
        if config.multi_positive:
            given["identities"] = self._everyones(batch.identities)
        pairs = Pairs(embeddings=self._gathered(*outputs[:3]), rows=rows, **given)
        # Every trainable parameter must get a gradient, also from a loss that has no use for it.
        return self._loss(pairs, config) + 0 * pairs.embeddings.scale[:, 0]

    def optimizers(self, total_steps: int) -> Optimizers:
        return Optimizers(self.model, module_groups(self.model, self._settings.optim), total_steps)

    def after_update(self) -> None:
        self.model.clamp_logit_scales()

    def scalars(self) -> dict[str, float]:
        model = self.model
        logged = {"logit_scale": model.logit_scale_a, "logit_scale_t": model.logit_scale_t}
        scalars = {
            name: unsharded(one.detach()).exp().item()
            for name, one in logged.items()
            if one.requires_grad
        }
        if model.logit_bias is not None and model.logit_bias.requires_grad:
            scalars["logit_bias"] = unsharded(model.logit_bias.detach()).item()
        return scalars | self._chance()

    def flops(self, batch: Batch) -> float | None:
        return self._flops.of_step(batch)

    def evaluate(self, model: Any, sets: Sequence[ValidationSet]) -> dict[str, float]:
        self.outcomes = score_sets(model, sets)
        return flat_metrics(self.outcomes)

    def metric_keys(self, sets: Sequence[ValidationSet]) -> list[str]:
        return metric_keys(sets)

    def parts(self) -> dict[str, nn.Module]:
        return {"model": self.model}

    def describe(self, folder: Path) -> None:
        describe(self.model, folder)

    def _choose_scalars(self) -> None:
        model, config = self.model, self._settings.loss
        model.logit_scale_t.requires_grad_(model.config.clap_mlploss)
        if config.siglip_bias is not None:
            model.set_logit_bias(config.siglip_bias)
        elif config.loss == "siglip" and model.logit_bias is None:
            # The odds that a clip and a caption of the batch are a pair.
            model.set_logit_bias(-math.log(self._settings.loop.global_batch_size or 1))
        if model.logit_bias is not None:
            model.logit_bias.requires_grad_(config.loss == "siglip")

    def _chance(self) -> dict[str, float]:
        """The loss of the best model that cannot tell a batch's pairs apart."""
        size = self._settings.loop.global_batch_size or 2
        of_negatives = {"infonce": 0, "siglip": (1 - size) * math.log(1 - 1 / size)}
        extra = of_negatives.get(self._settings.loss.loss)
        return {} if extra is None else {"chance_loss": math.log(size) + extra}

    def _gathered(self, audio: Tensor, text: Tensor, scale: Tensor) -> Embeddings:
        both = gather_rows(torch.stack([audio, text], dim=1), self._world)
        return Embeddings(both[:, 0], both[:, 1], scale)

    def _everyones(self, rows: Tensor | None) -> Tensor:
        assert rows is not None
        return self._world.gather(rows).flatten(0, 1)

    def _layout(self, batch: Batch) -> Tensor | None:
        model = self.model
        if not (model.text_tower.packs and batch.caption_lengths):
            return None
        most, width = model.config.text_max_length, model.text_tower.row_width
        layout = lay_out(batch.caption_lengths, most, width)
        if layout is None or batch.audio.is_cpu:
            return layout
        return layout.pin_memory().to(batch.audio.device, non_blocking=True)
