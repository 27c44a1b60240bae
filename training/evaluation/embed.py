"""Embed a whole set. Ranks take turns at the same batches, however many of them there are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from open_clap.errors import AudioError
from open_clap.model import CLAP
from training.data.batch import Batch
from training.data.clip_reader import ClipReader
from training.data.loader import load_batches
from training.data.source import Source
from training.distributed.world import World
from training.settings.data import DataConfig


@dataclass(frozen=True)
class Embedder:
    """Every rank must make the same calls, and each gets the whole result."""

    world: World
    batch_size: int
    loading: DataConfig

    def reader(self, model: CLAP, source: Source) -> ClipReader:
        return ClipReader.create(model, [source], self.loading.read_timeout)

    def clips(self, model: CLAP, source: Source) -> tuple[dict[int, Tensor], list[str]]:
        """Return each usable clip's embedding (dim,) by its index, and why the others are not."""
        make_batch = partial(_centre_crops, source, self.reader(model, source))
        plans = self._own_batches(len(source))
        parts = []
        problems: list[str] = []
        for batch in load_batches(make_batch, plans, self.loading, self.world.device):
            problems += batch.problems
            if batch.clips:
                embeddings = model.encode_clips(batch.audio, batch.lengths, batch.views)
                parts.append((batch.clips, embeddings))
        gathered = self.world.gather_objects(problems)
        return self._gather(parts), sorted(problem for some in gathered for problem in some)

    def texts(self, model: CLAP, texts: Sequence[str]) -> dict[str, Tensor]:
        """Return each text's embedding (dim,). Repeats are embedded once, so they tie exactly."""
        # By length, batches need little padding.
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        parts = []
        for indices in self._own_batches(len(distinct)):
            tokens = model.tokenizer([distinct[index] for index in indices])
            parts.append((indices, model.encode_text(*(t.to(self.world.device) for t in tokens))))
        return {distinct[index]: row for index, row in self._gather(parts).items()}

    def _own_batches(self, count: int) -> list[range]:
        starts = range(0, count, self.batch_size)[self.world.rank :: self.world.size]
        return [range(start, min(start + self.batch_size, count)) for start in starts]

    def _gather(self, parts: Sequence[tuple[Sequence[int], Tensor]]) -> dict[int, Tensor]:
        """Join all ranks' indices and embeddings (batch, dim), in the order of the indices."""
        own = [(indices, embeddings.cpu().numpy()) for indices, embeddings in parts]
        rows: dict[int, Tensor] = {}
        for some in self.world.gather_objects(own):
            for indices, embeddings in some:
                rows.update(zip(indices, torch.from_numpy(embeddings), strict=True))
        return {index: rows[index] for index in sorted(rows)}


def _centre_crops(source: Source, reader: ClipReader, indices: range) -> Batch:
    clips, problems = {}, []
    for index in indices:
        try:
            clips[index] = reader.read(source.item(index))
        except AudioError as error:
            problems.append(str(error))
    return Batch(**reader.stack([*clips.values()]), clips=tuple(clips), problems=tuple(problems))
