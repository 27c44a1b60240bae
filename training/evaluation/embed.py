"""Embed a whole set. Ranks take turns at the same batches, however many of them there are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from open_clap.audio.fit import Empty
from open_clap.errors import AudioError
from open_clap.inference import Encode
from open_clap.model import CLAP
from open_clap.progress import bar
from training.data.batch import Batch
from training.data.clip_reader import ClipReader
from training.data.loader import EVALUATION_BYTES, MakeBatch, Prefetch, count_workers, load_batches
from training.data.source import Source
from training.distributed.world import World
from training.settings.data import DataConfig

# A larger batch of clips makes a CPU slower.
AT_ONCE, CLIPS_ON_CPU = 64, 8

EncodeText = Callable[[Tensor, Tensor], Tensor]
"""From a batch's ids and mask to a row for each text."""


class Embedded(NamedTuple):
    clips: list[int]
    """The indices of the usable ones, in order."""
    rows: Tensor
    """(usable clips, dim), on the CPU."""
    problems: list[str]
    """Why each of the others is not."""


@dataclass(frozen=True)
class Embedder:
    """Embeds a set, split over the ranks.

    Each must make the same calls, and gets the whole result.
    """

    world: World
    batch_size: int | None
    loading: DataConfig

    @property
    def clips_at_once(self) -> int:
        return self.batch_size or (CLIPS_ON_CPU if self.world.device.type == "cpu" else AT_ONCE)

    def reader(self, model: CLAP, source: Source) -> ClipReader:
        return ClipReader.create(model, [source], self.loading.read_timeout)

    def clips(self, model: CLAP, source: Source, encode: Encode | None = None) -> Embedded:
        """Run `encode`, by default the model's embedding, on each clip's centre."""
        reader, encode = self.reader(model, source), encode or model.encode_clips
        return self.run(
            len(source),
            partial(_centre_crops, source, reader),
            reader.row_bytes,
            lambda batch: encode(batch.audio, batch.lengths, batch.views),
        )

    def run(
        self, count: int, make_batch: MakeBatch, row_bytes: int, encode: Callable[[Batch], Tensor]
    ) -> Embedded:
        """Encode `count` clips, which the loader's workers make from ranges of their indices."""
        size, device = self.clips_at_once, self.world.device
        plans, workers = self._own_batches(count, size), count_workers(self.loading, device)
        prefetch = Prefetch.within(
            EVALUATION_BYTES, size, row_bytes, workers, self.loading.prefetch_factor
        )
        parts = []
        problems: list[str] = []
        with closing(load_batches(make_batch, plans, prefetch, device)) as batches:
            guarded = self.world.guarded(batches, self.world.agree)
            for _ in self.turns(count, size):
                batch = next(guarded)
                problems += batch.problems
                if batch.clips:
                    parts.append((batch.clips, encode(batch).cpu()))
        gathered = self.world.gather_objects(problems)
        return Embedded(*self._gather(parts), sorted(one for some in gathered for one in some))

    def texts(self, model: CLAP, texts: Sequence[str], encode: EncodeText | None = None) -> Tensor:
        """Embed texts as (texts, dim), on the CPU.

        Repeats are embedded once, so they tie exactly.
        """
        # By length, batches need little padding.
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        parts = []
        for indices in self.turns(len(distinct), self.batch_size or AT_ONCE):
            tokens = model.tokenizer([distinct[index] for index in indices])
            rows = (encode or model.encode_text)(
                *(tensor.to(self.world.device) for tensor in tokens)
            )
            parts.append((indices, rows.cpu()))
        places = {text: place for place, text in enumerate(distinct)}
        return self._gather(parts)[1][[places[text] for text in texts]]

    def _own_batches(self, count: int, size: int) -> list[range]:
        starts = range(0, count, size)[self.world.rank :: self.world.size]
        return [range(start, min(start + size, count)) for start in starts]

    def turns(self, count: int, size: int) -> Iterator[range]:
        """Yield this rank's batches.

        Around each round of them, all ranks act on an error or a request to stop.
        """
        own, rounds = self._own_batches(count, size), range(0, count, size * self.world.size)
        for turn, _ in enumerate(bar(rounds, "batch", None if self.world.is_main else False)):
            self.world.agree()
            yield from own[turn : turn + 1]
        self.world.agree()

    def _gather(self, parts: Sequence[tuple[Sequence[int], Tensor]]) -> tuple[list[int], Tensor]:
        """Join all ranks' indices and rows (batch, dim), in the order of the indices."""
        own = [(indices, rows.numpy()) for indices, rows in parts]
        joined = [part for some in self.world.gather_objects(own) for part in some]
        joined.sort(key=lambda part: part[0][0])
        blocks = [torch.from_numpy(rows) for _, rows in joined] or [torch.zeros(0, 0)]
        return [index for indices, _ in joined for index in indices], torch.cat(blocks)


def _centre_crops(source: Source, reader: ClipReader, indices: range, empty: Empty) -> Batch:
    clips, problems = {}, []
    for index in indices:
        try:
            clips[index] = reader.read(source.item(index))
        except AudioError as error:
            problems.append(str(error))
    audio = reader.stack([*clips.values()], empty)
    return Batch(**audio, clips=tuple(clips), problems=tuple(problems))
