"""What is trained: the part of a run that the loop knows nothing about."""

from typing import Protocol

import torch
from torch import Tensor, nn

from open_clap.losses import info_nce
from open_clap.model import CLAP
from training.data.batch import Batch
from training.distributed.gather import gather_rows
from training.distributed.parallel import replicate
from training.distributed.world import World
from training.evaluation.validation_set import ValidationSet


class Task(Protocol):
    @property
    def model(self) -> nn.Module:
        """The module that is optimized and saved."""

    def losses(self, batch: Batch) -> Tensor:
        """(batch,), for this rank's samples; the mean over all ranks' is the loss."""

    def after_update(self) -> None:
        """Bring the weights back within their limits."""

    def scalars(self) -> dict[str, float]:
        """Values to log beside the loss."""

    def evaluate(self, data: ValidationSet) -> dict[str, float]:
        """Metrics, the same on every rank."""


class ContrastiveTask:
    """Pretraining with InfoNCE. Each rank scores its own pairs against the global batch."""

    def __init__(self, model: CLAP, world: World) -> None:
        # InfoNCE has one scale.
        model.logit_scale_t.requires_grad_(False)
        self.model = model
        self._world = world
        self._replica = replicate(model, world)

    def losses(self, batch: Batch) -> Tensor:
        audio, text, scale = self._replica(
            batch.audio, batch.lengths, batch.views, batch.stripes, batch.ids, batch.mask
        )
        pairs = gather_rows(torch.stack([audio, text], dim=1), self._world)
        first = self._world.rank * len(audio)
        return info_nce(pairs[:, 0], pairs[:, 1], scale, rows=range(first, first + len(audio)))

    def after_update(self) -> None:
        self.model.clamp_logit_scales()

    def scalars(self) -> dict[str, float]:
        return {"logit_scale": self.model.logit_scale_a.detach().exp().item()}

    def evaluate(self, data: ValidationSet) -> dict[str, float]:
        return data.score(self.model)
