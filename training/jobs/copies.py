"""Find the clips of a source that repeat earlier ones, or those of another source."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from open_clap.audio.decode import resample
from open_clap.audio.recording import Recording, read_ahead
from open_clap.errors import AudioError, InputError
from open_clap.io.atomic import new_file
from open_clap.search.copies import (
    GRAIN_BYTES,
    PEAK,
    RATE,
    Fingerprint,
    Originals,
    fingerprint,
    sort_hashes,
)
from training.data.source import Samples, Source
from training.distributed.world import World
from training.jobs.blocks import Blocks

AT_ONCE = 2048


class Match(NamedTuple):
    clip: int
    offset: float | None = None
    """The seconds into that clip at which its copy begins, if that is known."""


# ---- By their fingerprints, in linear time.


class Fingerprints:
    """Those of a source's usable clips, mapped from disk. Every rank makes the same calls."""

    def __init__(self, blocks: Blocks, source: Source, name: str) -> None:
        def read(clip: int) -> Fingerprint:
            if isinstance(audio := source.item_in_turn(clip).audio, Samples):
                return fingerprint(Recording.in_memory(resample(*audio, RATE)))
            return fingerprint(Recording.open(audio, RATE))

        def work(block: range) -> tuple[dict[str, Any], list[str]]:
            found, problems = {}, []
            for clip, get in zip(block, read_ahead(read, block, blocks.world.device), strict=True):
                try:
                    found[clip] = get()
                except AudioError as error:
                    problems.append(str(error))
            prints, as_bytes = found.values(), pa.large_list(pa.uint8())
            return {
                "clip": pa.array(found, pa.int64()),
                "digest": pa.array([one.digest for one in prints], pa.binary()),
                "peaks": pa.array([one.peaks.view(np.uint8) for one in prints], as_bytes),
                "grain": pa.array([one.grain.ravel() for one in prints], as_bytes),
                "reliable": pa.array([one.num_reliable for one in prints], pa.int64()),
            }, problems

        self._world, self._keys = blocks.world, blocks.folder / f"{name}-keys.npy"
        self._table, problems = blocks.map(source, f"{name}-prints", work)
        if len(problems) == len(source):
            raise InputError(f"no clip of {source.name} is usable; {problems[0]}")
        self._clips = self._table["clip"].to_numpy()

    def __getitem__(self, row: int) -> Fingerprint:
        table = self._table
        peaks, grain = (table[name][row].values.to_numpy() for name in ("peaks", "grain"))
        digest, reliable = (table[name][row].as_py() for name in ("digest", "reliable"))
        return Fingerprint(digest, peaks.view(PEAK), grain.reshape(-1, 2, GRAIN_BYTES), reliable)

    def copies_of(self, others: "Fingerprints") -> dict[int, Match]:
        """Map clips to those of `others` that they repeat; among themselves, to earlier ones."""
        world, originals, count = self._world, others._as_originals(), len(self._clips)
        digests = others._table["digest"].combine_chunks()
        same = pc.index_in(self._table["digest"], digests).fill_null(len(digests)).to_numpy()
        found: dict[int, Match] = {}
        for first in range(0, count, AT_ONCE * world.size):
            for row in range(first, count)[world.rank : AT_ONCE * world.size : world.size]:
                before = row if others is self else len(digests)
                copy = (same[row], 0.0) if same[row] < before else originals.find(self[row], before)
                if copy:
                    found[int(self._clips[row])] = Match(int(others._clips[copy[0]]), copy[1])
            world.sync_errors()
        return {clip: match for some in world.gather_objects(found) for clip, match in some.items()}

    def _as_originals(self) -> Originals:
        peaks, grains = (
            pc.list_value_length(self._table[x]).to_numpy() for x in ("peaks", "grain")
        )
        starts = np.append(0, grains.cumsum() // (2 * GRAIN_BYTES))

        def write() -> None:
            each = (self[row].peaks for row in range(len(peaks)))
            with new_file(self._keys) as path, path.open("wb") as file:
                np.save(file, sort_hashes(each, peaks.sum() // PEAK.itemsize, starts))

        self._world.on_main(write)
        return Originals(self.__getitem__, starts, np.asarray(np.load(self._keys, "r")))


# ---- By their embeddings, for clips that have no samples or need only sound alike.


def nearest(
    clips: np.ndarray, others: np.ndarray | None, least: float, world: World
) -> dict[int, int]:
    """Map each clip to its nearest other one, if their cosine is at least `least`.

    Called on every rank. All pairs are compared, a block at a time.

    Args:
        clips: (clips, dim), each row of unit length.
        others: like `clips`. With None, each clip is compared with those before it.
    """
    found: dict[int, int] = {}
    among, turn = clips if others is None else others, AT_ONCE * world.size
    for first in range(world.rank * AT_ONCE, -(-len(clips) // turn) * turn, turn):
        own = torch.from_numpy(clips[first : first + AT_ONCE]).to(world.device)
        best, places = own.new_full([len(own)], -1), own.new_zeros(len(own), dtype=torch.long)
        for start in range(
            0, (first + 1 if others is None else len(among)) if len(own) else 0, AT_ONCE
        ):
            with torch.autocast(world.device.type, enabled=False):
                cosines = own @ torch.from_numpy(among[start : start + AT_ONCE]).to(world.device).T
            if others is None and start == first:
                cosines.masked_fill_(torch.ones_like(cosines, dtype=torch.bool).triu(), -1)
            values, columns = cosines.max(1)
            places, best = torch.where(values > best, start + columns, places), best.maximum(values)
        rows = (best >= least).nonzero()[:, 0]
        found |= zip((first + rows).tolist(), places[rows].tolist(), strict=True)
        world.sync_errors()
    return {clip: other for some in world.gather_objects(found) for clip, other in some.items()}
