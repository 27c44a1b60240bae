"""The loss terms whose targets come from a model: a teacher, or the moving average."""

from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.model import CLAP
from training.data.batch import Batch
from training.distributed.parallel import unsharded
from training.losses.pairs import Pairs
from training.optim.precision import Precision
from training.settings.methods import LossConfig

CONTRAST_SCALE = 20


def match_audio(pairs: Pairs, config: LossConfig, contrast: float = 0.2) -> Tensor:
    """One minus the cosine between a clip's embedding and the teacher's (Paissan et al., 2024).

    With a weight of `contrast`, the embedding must also pick out the teacher's from the batch, as
    that itself would (Yang et al., 2024). Without this, a student is slow to leave their mean.
    """
    return _match(pairs.embeddings.audio, pairs.teacher_audio, pairs, contrast)


def match_text(pairs: Pairs, config: LossConfig, contrast: float = 0.0) -> Tensor:
    """The same for each caption. Of a translation, the teacher has read the original."""
    return _match(pairs.embeddings.text, pairs.teacher_text, pairs, contrast)


def _match(own: Tensor, taught: Tensor | None, pairs: Pairs, contrast: float) -> Tensor:
    assert taught is not None

    def score(rows: slice, _: slice) -> Tensor:
        logits, targets = (CONTRAST_SCALE * one[rows] @ taught.T for one in (own, taught))
        return F.cross_entropy(logits, targets.softmax(1), reduction="none")

    distance = 1 - (own[pairs.own] * taught[pairs.own]).sum(1)
    return distance + contrast * pairs.in_tiles(score) if contrast else distance


class AveragedTower:
    """Runs a plain copy of a model's audio tower with the moving average's weights."""

    def __init__(self, model: CLAP, precision: Precision) -> None:
        """Call this before the model is compiled or sharded."""
        self._model, self._precision = model, precision
        self._tower = deepcopy(model.audio_tower).eval().to(precision.device)

    @torch.no_grad()
    def tokens(self, batch: Batch, averages: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the `ema_tokens` and `ema_mask` of `Pairs`. Called on every rank."""
        # What is frozen has no average. It is the model's own, also after a checkpoint is loaded.
        tensors = {**dict(self._model.named_buffers()), **self._frozen(averages), **averages}
        weights = {
            name.removeprefix("audio_tower."): unsharded(one)
            for name, one in tensors.items()
            if name.startswith("audio_tower.")
        }
        with self._precision.autocast():
            given = self._model.audio_input(batch.audio, batch.lengths, batch.views, None)
            output = torch.func.functional_call(self._tower, weights, (given,))
        return {"ema_tokens": output.tokens.float(), "ema_mask": output.mask}

    def _frozen(self, averages: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: one for name, one in self._model.named_parameters() if name not in averages}
