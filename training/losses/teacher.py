"""A frozen model whose similarities are soft targets. It has its own front end and tokenizer."""

import torch
from torch import Tensor

from open_clap.model import CLAP
from training.data.batch import Batch
from training.optim.precision import Precision


class Teacher:
    def __init__(self, model: CLAP, precision: Precision, micro_batch_size: int | None) -> None:
        self.model = model.requires_grad_(False).eval().to(precision.device)
        self._precision, self._micro_batch_size = precision, micro_batch_size

    @torch.no_grad()
    def embed(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return both sides' embeddings (batch, dim), and the scale (batch, 1)."""
        model, audio, text = self.model, [], []
        with self._precision.autocast():
            for part in batch.split(self._micro_batch_size):
                assert part.ids is not None and part.mask is not None
                embedded = model.encode_clips(part.audio, part.lengths, part.views)
                audio.append(model.audio_for_scoring(embedded))
                text.append(model.text_for_scoring(model.encode_text(part.ids, part.mask)))
        scale = model.logit_scale_a.exp().expand(len(batch.clips), 1)
        return torch.cat(audio), torch.cat(text), scale
