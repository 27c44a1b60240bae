"""Embed a whole set. Ranks take turns at the same batches, however many of them there are."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from open_clap.audio.arrays import open_audio
from open_clap.audio.fit import CENTRES, Clip, Empty, covering_clips, filled
from open_clap.audio.recording import Recording
from open_clap.audio.stored import fit_log_mel, read_log_mel
from open_clap.errors import AudioError
from open_clap.inference import batched
from open_clap.messages import bar
from open_clap.model import CLAP, Side
from open_clap.outputs import (
    WHOLE,
    Pooled,
    ReadClips,
    TowerOutputs,
    Wanted,
    mean_projections,
    project_distinct,
    read_clips,
)
from open_clap.probe import Probe
from training.data.batch import Batch
from training.data.clip_reader import ClipReader
from training.data.loader import EVALUATION_BYTES, MakeBatch, Prefetch, count_workers, load_batches
from training.data.source import LOG_MEL_SUFFIX, Item, Samples, Source
from training.distributed.world import World
from training.settings.data import DataConfig

T = TypeVar("T")

# A larger batch of clips makes a CPU slower.
AT_ONCE, CLIPS_ON_CPU = 64, 8


class Embedded(NamedTuple):
    clips: list[int]
    """The indices of the usable ones, in order."""
    rows: Tensor
    """(usable clips, dim), on the CPU."""
    problems: list[str]
    """Why each of the others is not."""
    keys: list[bytes]
    """Equal for usable clips that sound the same."""


@dataclass(frozen=True)
class Embedder:
    """Embeds a set, split over the ranks.

    Each must make the same calls, and gets the whole result.
    """

    world: World
    batch_size: int | None
    loading: DataConfig
    outputs: TowerOutputs = field(default_factory=partial(TowerOutputs, frozen=()))

    def storing(self, frozen: Sequence[Side] = ("audio", "text")) -> Self:
        """Make an embedder for one model, whose towers on these sides will not change."""
        return replace(self, outputs=TowerOutputs(frozen=frozen))

    @property
    def clips_at_once(self) -> int:
        return self.batch_size or (CLIPS_ON_CPU if self.world.device.type == "cpu" else AT_ONCE)

    def reader(self, model: CLAP, source: Source) -> ClipReader:
        return ClipReader.create(model, [source], self.loading.read_timeout)

    def clips(self, model: CLAP, source: Source, probe: Probe | None = None) -> Embedded:
        """Embed each clip as `CLAP.embed_audio` does, or else run a probe's head on it."""
        if probe:
            head, projection = probe.head, model.audio_projection
            return self.projected(model, source, lambda pooled: head(projection(pooled).float()))
        found = self.projected(model, source, partial(model.embed_pooled, "audio"))
        return found._replace(rows=F.normalize(found.rows, dim=1))

    def projected(
        self, model: CLAP, source: Source, project: Callable[[Tensor], Tensor]
    ) -> Embedded:
        """Apply a layer to the audio tower's outputs, and average it over a long clip's windows."""
        reader = replace(self.reader(model, source), adds_keys=True)
        is_whole = self.loading.long_clips == "whole"
        how = (WHOLE if is_whole else "centre", reader.as_log_mels)
        found, problems = self.pool_audio(
            model,
            len(source),
            lambda clip: Wanted(source.excerpt(clip), how),
            partial(_read_batch, source, reader, is_whole and not model.config.fusion),
            reader.row_bytes,
            lambda clip: windows_of(source.item_in_turn(clip), reader),
        )
        rows = mean_projections(project, found.values(), self.world.device)
        keys = [one.key for one in found.values()]
        return tie_equal_clips([Embedded([*found], rows, problems, keys)])[0]

    def pool_audio(
        self,
        model: CLAP,
        count: int,
        wanted: Callable[[int], Wanted],
        make_batch: MakeBatch,
        row_bytes: int,
        cut: Callable[[int], Iterable[Clip]] = lambda _: (),
    ) -> tuple[dict[int, Pooled], list[str]]:
        """Get the audio tower's outputs for `count` clips, from the store as far as it has them.

        Args:
            make_batch: makes the others in a loader's worker, from a list of their indices.
            cut: gives the windows of a clip that was `too_long` for a batch.

        Returns:
            The usable clips' outputs, in order; and why the others are not usable.
        """
        world, size = self.world, self.clips_at_once
        batches, problems = self._own_batches(count, size), list[str]()

        def skip(_: int, error: AudioError) -> None:
            problems.append(str(error))

        def read(lacking: set[int]) -> Generator[ReadClips, None, None]:
            plans = [own for some in batches if (own := [one for one in some if one in lacking])]
            workers = count_workers(self.loading, world.device) if plans else 0
            prefetch = Prefetch.within(
                EVALUATION_BYTES, size, row_bytes, workers, self.loading.prefetch_factor
            )
            with closing(load_batches(make_batch, plans, prefetch, world.device)) as loaded:
                for _, batch in zip(self._bar(plans), loaded, strict=False):
                    problems.extend(batch.problems)
                    if batch.clips:
                        yield ReadClips(batch.clips, batch.keys, partial(_pool_rows, model, batch))
                    if batch.too_long:
                        yield from read_clips(model, batch.too_long, cut, skip, size)

        own = world.run_on_all_ranks(lambda: {clip: wanted(clip) for clip in chain(*batches)})
        with self.outputs:
            found = self.outputs.pool_audio(model, own, lambda some: self.in_step(read({*some})))
        sent = {clip: (rows.numpy(), key) for clip, (rows, key) in found.items()}
        joined = sorted(one for some in world.gather_objects(sent) for one in some.items())
        pooled = {clip: Pooled(torch.from_numpy(rows), key) for clip, (rows, key) in joined}
        return pooled, sorted(chain(*world.gather_objects(problems)))

    def texts(self, model: CLAP, texts: Sequence[str]) -> Tensor:
        """Embed texts as (texts, dim), on the CPU. Repeats are embedded once, so they tie."""
        pooled = self.pool_text(model, texts)
        return project_distinct(partial(model.embed_pooled, "text"), pooled, self.world.device)

    def pool_text(self, model: CLAP, texts: Sequence[str]) -> Tensor:
        """Get the text tower's outputs (texts, its dim), from the store as far as it has them."""
        # By length, batches need little padding.
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        batches = [*batched(distinct, self.batch_size or AT_ONCE)]
        own, found = batches[self.world.rank :: self.world.size], dict[str, np.ndarray]()
        with self.outputs:
            for some in self.in_step(some for some in self._bar(own)):
                found.update(zip(some, self.outputs.pool_text(model, some).numpy(), strict=True))
        rows = {
            text: row for some in self.world.gather_objects(found) for text, row in some.items()
        }
        return torch.from_numpy(np.array([rows[text] for text in texts]))

    def in_step(self, work: Generator[T, None, None]) -> Iterator[T]:
        """Yield this rank's pieces of work, of which another rank may have more.

        Before each, all ranks act on an error or a request to stop.
        """
        with closing(work):
            while True:
                piece = None
                with self.world.deferring_errors():
                    piece = self.world.stop.unless_stalled(lambda: next(work, None))
                if not any(self.world.sync_errors(piece is not None)):
                    return
                if piece is not None:
                    yield piece

    def turns(self, count: int, size: int) -> Iterator[range]:
        """Yield this rank's batches of indices, `in_step` with the others."""
        return self.in_step(some for some in self._bar(self._own_batches(count, size)))

    def _own_batches(self, count: int, size: int) -> list[range]:
        starts = range(0, count, size)[self.world.rank :: self.world.size]
        return [range(start, min(start + size, count)) for start in starts]

    def _bar(self, batches: Sequence[T]) -> Iterable[T]:
        return bar(batches, "batch", None if self.world.is_main else False)


def tie_equal_clips(sets: Sequence[Embedded]) -> list[Embedded]:
    """Give all clips that sound the same the row of the first, so that they tie exactly.

    In different batches, or from the store, their rows would differ by rounding.
    """
    first: dict[bytes, Tensor] = {}
    rows = [[*map(first.setdefault, one.keys, one.rows)] for one in sets]
    pairs = zip(sets, rows, strict=True)
    return [one._replace(rows=torch.stack(own)) if own else one for one, own in pairs]


def windows_of(item: Item, reader: ClipReader) -> Iterable[Clip]:
    """Open a clip of any length, and give the fewest windows that cover it."""
    framing = reader.front_end
    if isinstance(item.audio, Samples):
        return covering_clips(open_audio(*item.audio, framing), framing)
    if item.suffix != LOG_MEL_SUFFIX:
        recording = Recording.open(item.audio, framing.sample_rate, fmax=framing.fmax)
        return covering_clips(recording, framing)
    log_mel, size = read_log_mel(item.audio, framing), framing.clip_frames
    if framing.data_truncating == "fusion" or not (gaps := (len(log_mel) - 1) // size):
        return [fit_log_mel(log_mel, framing, CENTRES)]
    starts = (gap * (len(log_mel) - size) // gaps for gap in range(gaps + 1))
    return (fit_log_mel(log_mel[start : start + size], framing, CENTRES) for start in starts)


def _pool_rows(model: CLAP, batch: Batch, rows: list[int]) -> Tensor:
    return model.pool_clips(*batch.audio_of(rows))


def _read_batch(
    source: Source, reader: ClipReader, leaves_long: bool, indices: Sequence[int], empty: Empty
) -> Batch:
    """Read one window of each clip. If this `leaves_long` clips out, they are only listed."""
    framing, clips, too_long, problems = reader.front_end, {}, [], []
    # A slightly longer crop shows whether there is more, without decoding all of it.
    seconds = framing.clip_seconds + 2 * framing.hop_samples / framing.sample_rate
    wider = replace(reader, front_end=replace(framing, clip_seconds=seconds, data_filling="pad"))
    for index in indices:
        try:
            item = source.item(index)
            clip = (wider if leaves_long else reader).read(item)
            if not leaves_long:
                clips[index] = clip
            elif clip.length > framing.clip_samples:
                too_long.append(index)
            elif reader.as_log_mels:
                clips[index] = fit_log_mel(clip.audio, framing, CENTRES)
            else:
                clips[index] = filled(clip.audio, framing)
        except AudioError as error:
            problems.append(str(error))
    audio = reader.stack([*clips.values()], empty)
    return Batch(**audio, clips=(*clips,), too_long=(*too_long,), problems=(*problems,))
