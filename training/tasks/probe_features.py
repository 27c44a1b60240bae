"""A frozen model's features, computed once for each clip."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from open_clap.audio.excerpt import Excerpt
from open_clap.inference import inferring
from open_clap.model import CLAP
from training.data.source import Item, Source, Subset
from training.evaluation.embed import Embedded, Embedder


class Features:
    """Keeps a frozen model's features. Clips are known by their audio, so folds share them."""

    def __init__(self, model: CLAP) -> None:
        self.model = model.requires_grad_(False).eval()
        self._rows: dict[Hashable, Tensor] = {}

    def of(self, source: Source, embedder: Embedder) -> Embedded:
        """Return a source's features, on every rank.

        Clips that were unusable before are tried again.
        """
        keys = [_key(source.item(index)) for index in range(len(source))]
        problems: list[str] = []
        if lacking := [index for index, key in enumerate(keys) if key not in self._rows]:
            model = self.model.to(embedder.world.device)
            with inferring(model, gradients=False):
                new = embedder.clips(model, Subset(source, np.array(lacking)), model.project_clips)
            self._rows |= {
                keys[lacking[i]]: row for i, row in zip(new.clips, new.rows, strict=True)
            }
            problems = new.problems
        clips = [index for index, key in enumerate(keys) if key in self._rows]
        rows = [self._rows[keys[index]] for index in clips]
        empty = torch.zeros(0, self.model.config.embed_dim)
        return Embedded(clips, torch.stack(rows) if rows else empty, problems)


def _key(item: Item) -> Hashable:
    return item.audio if isinstance(item.audio, Excerpt) else item.id
