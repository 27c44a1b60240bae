"""Embed a whole set. Ranks take turns at the same batches, however many of them there are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from open_clap.audio.fit import Empty
from open_clap.errors import AudioError
from open_clap.inference import Encode
from open_clap.messages import bar
from open_clap.model import CLAP, Side
from open_clap.outputs import ReadClips, TowerOutputs, Wanted, project_distinct
from training.data.batch import Batch
from training.data.clip_reader import ClipReader
from training.data.loader import EVALUATION_BYTES, MakeBatch, Prefetch, count_workers, load_batches
from training.data.source import Source
from training.distributed.world import World
from training.settings.data import DataConfig

# A larger batch of clips makes a CPU slower.
AT_ONCE, CLIPS_ON_CPU = 64, 8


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
    frozen: Sequence[Side] = ()
    """The towers whose outputs come from the store."""
    outputs: TowerOutputs = field(default_factory=TowerOutputs)

    def storing(self, frozen: Sequence[Side] = ("audio", "text")) -> Self:
        """Make an embedder for one model, whose towers on these sides will not change."""
        return replace(self, frozen=frozen, outputs=TowerOutputs())

    @property
    def clips_at_once(self) -> int:
        return self.batch_size or (CLIPS_ON_CPU if self.world.device.type == "cpu" else AT_ONCE)

    def reader(self, model: CLAP, source: Source) -> ClipReader:
        return ClipReader.create(model, [source], self.loading.read_timeout)

    def clips(self, model: CLAP, source: Source, encode: Encode | None = None) -> Embedded:
        """Run `encode`, by default the model's embedding, on each clip's centre."""
        if not encode and "audio" in self.frozen:
            return self.projected(model, source, partial(model.embed_pooled, "audio"))
        reader, encode, problems = (
            self.reader(model, source),
            encode or model.encode_clips,
            list[str](),
        )
        make_batch = partial(_centre_crops, source, reader)
        plans = self._own_batches(len(source), self.clips_at_once)
        parts = [
            (batch.clips, encode(batch.audio, batch.lengths, batch.views).cpu())
            for batch in self._load(len(source), make_batch, plans, reader.row_bytes, problems)
        ]
        return self._joined(parts, problems)

    def projected(
        self, model: CLAP, source: Source, project: Callable[[Tensor], Tensor]
    ) -> Embedded:
        """Apply a layer to the frozen audio tower's output for each clip's centre."""
        reader = replace(self.reader(model, source), adds_keys=True)
        found = self.pool_audio(
            model,
            len(source),
            lambda clip: Wanted(source.excerpt(clip), ("centre", reader.as_log_mels)),
            partial(_centre_crops, source, reader),
            reader.row_bytes,
        )
        return found._replace(rows=project_distinct(project, found.rows, self.world.device))

    def pool_audio(
        self,
        model: CLAP,
        count: int,
        wanted: Callable[[int], Wanted],
        make_batch: MakeBatch,
        row_bytes: int,
    ) -> Embedded:
        """Get the audio tower's outputs for `count` clips, from the store as far as it has them.

        The loader's workers make the others, with their keys, from lists of their indices.
        """
        batches, problems = self._own_batches(count, self.clips_at_once), list[str]()

        def read(lacking: list[int]) -> Iterator[ReadClips]:
            needed = {*lacking}
            plans = [[clip for clip in some if clip in needed] for some in batches]
            for batch in self._load(count, make_batch, plans, row_bytes, problems):
                yield ReadClips(batch.clips, batch.keys, partial(_pool_rows, model, batch))

        own = self.world.run_on_all_ranks(
            lambda: {clip: wanted(clip) for some in batches for clip in some}
        )
        with self.outputs:
            found = self.outputs.pool_audio(model, own, read)
        kept = ([clip for clip in some if clip in found] for some in batches)
        parts = [(some, torch.cat([found[clip] for clip in some])) for some in kept if some]
        return self._joined(parts, problems)

    def texts(self, model: CLAP, texts: Sequence[str]) -> Tensor:
        """Embed texts as (texts, dim), on the CPU. Repeats are embedded once, so they tie."""
        device = self.world.device
        if "text" in self.frozen:
            pooled = self.pool_text(model, texts)
            return project_distinct(partial(model.embed_pooled, "text"), pooled, device)
        return self._texts(
            texts, lambda some: model.encode_text(*(x.to(device) for x in model.tokenizer(some)))
        )

    def pool_text(self, model: CLAP, texts: Sequence[str]) -> Tensor:
        """Get the text tower's outputs (texts, its dim), from the store as far as it has them."""
        with self.outputs:
            return self._texts(texts, partial(self.outputs.pool_text, model))

    def _texts(self, texts: Sequence[str], encode: Callable[[list[str]], Tensor]) -> Tensor:
        # By length, batches need little padding.
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        parts = [
            (indices, encode([distinct[index] for index in indices]).cpu())
            for indices in self.turns(len(distinct), self.batch_size or AT_ONCE)
        ]
        places = {text: place for place, text in enumerate(distinct)}
        return self._gather(parts)[1][[places[text] for text in texts]]

    def _load(
        self,
        count: int,
        make_batch: MakeBatch,
        plans: Sequence[Sequence[int]],
        row_bytes: int,
        problems: list[str],
    ) -> Iterator[Batch]:
        """Yield the batch of each of this rank's plans that has a usable clip."""
        size, device, filled = self.clips_at_once, self.world.device, [*filter(None, plans)]
        workers = count_workers(self.loading, device) if filled else 0
        prefetch = Prefetch.within(
            EVALUATION_BYTES, size, row_bytes, workers, self.loading.prefetch_factor
        )
        with closing(load_batches(make_batch, filled, prefetch, device)) as batches:
            stoppable = self.world.stoppable(batches, self.world.sync_errors)
            for turn, _ in enumerate(self.turns(count, size)):
                if plans[turn]:
                    problems += (batch := next(stoppable)).problems
                    yield from [batch] * bool(batch.clips)

    def _joined(self, parts: Sequence[tuple[Sequence[int], Tensor]], own: list[str]) -> Embedded:
        problems = sorted(one for some in self.world.gather_objects(own) for one in some)
        return Embedded(*self._gather(parts), problems)

    def _own_batches(self, count: int, size: int) -> list[range]:
        starts = range(0, count, size)[self.world.rank :: self.world.size]
        return [range(start, min(start + size, count)) for start in starts]

    def turns(self, count: int, size: int) -> Iterator[range]:
        """Yield this rank's batches.

        Around each round of them, all ranks act on an error or a request to stop.
        """
        own, rounds = self._own_batches(count, size), range(0, count, size * self.world.size)
        for turn, _ in enumerate(bar(rounds, "batch", None if self.world.is_main else False)):
            self.world.sync_errors()
            yield from own[turn : turn + 1]
        self.world.sync_errors()

    def _gather(self, parts: Sequence[tuple[Sequence[int], Tensor]]) -> tuple[list[int], Tensor]:
        """Join all ranks' indices and rows (batch, dim), in the order of the indices."""
        own = [(indices, rows.numpy()) for indices, rows in parts]
        joined = [part for some in self.world.gather_objects(own) for part in some]
        joined.sort(key=lambda part: part[0][0])
        blocks = [torch.from_numpy(rows) for _, rows in joined] or [torch.zeros(0, 0)]
        return [index for indices, _ in joined for index in indices], torch.cat(blocks)


def _pool_rows(model: CLAP, batch: Batch, rows: list[int]) -> Tensor:
    return model.pool_clips(*batch.audio_of(rows))


def _centre_crops(
    source: Source, reader: ClipReader, indices: Sequence[int], empty: Empty
) -> Batch:
    clips, problems = {}, []
    for index in indices:
        try:
            clips[index] = reader.read(source.item(index))
        except AudioError as error:
            problems.append(str(error))
    audio = reader.stack([*clips.values()], empty)
    return Batch(**audio, clips=tuple(clips), problems=tuple(problems))
