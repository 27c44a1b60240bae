"""WebDataset shards on disk. Each is read once, for its captions and the offsets of its clips."""

import os
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from open_clap.atomic import new_file
from open_clap.errors import AudioError, InputError
from open_clap.formats import parse_json
from open_clap.io.cache import stamp
from training.data.packing.plan import read_plan
from training.data.sources.cache import IndexCache, Watch, counted
from training.data.sources.compressed import (
    CutOffError,
    DamageError,
    is_compressed,
    open_decompressed,
)
from training.data.sources.locations import shards_in
from training.data.sources.sidecars import TextChoice, clip_suffixes, describe
from training.data.sources.tar_members import Member, members
from training.data.table import ClipRow, ClipTable, Omitted, build_table, joined
from training.data.workers import in_workers

SIZES_FILE = "sizes.json"

Sample = dict[str, Member]
"""The members under one key, by suffix."""


def index_shards(shards: Sequence[Path], choice: TextChoice, cache: IndexCache) -> ClipTable:
    folders = list(dict.fromkeys(shard.parent for shard in shards))
    sizes = {folder: _sizes(folder) for folder in folders}

    def build(watch: Watch) -> ClipTable:
        for path in [*shards, *(folder / SIZES_FILE for folder in folders)]:
            watch(path)
        plans = [(shard, sizes[shard.parent].get(shard.name)) for shard in shards]
        index_one = partial(_index_shard, choice=choice, cache=cache)
        parts = in_workers(index_one, plans, cache.workers if len(plans) > 1 else 0)
        lost = [
            Omitted(f"{folder / name}: is listed in {SIZES_FILE}, but absent", count)
            for folder in folders
            for name, count in sizes[folder].items()
            if not (folder / name).exists()
            and folder / name not in shards
            and _all_of(folder, shards)
        ]
        index = joined(list(counted(parts, folders[0], "shards", len(plans))), lost)
        for copy in filter(Path.exists, (_unpacked_path(shard, cache) for shard in shards)):
            watch(copy)
        return index

    return cache.index(["shards", shards, choice], build, least_kept=0)


def parse_sizes(content: bytes, name: object) -> dict[str, int]:
    try:
        return {Path(shard).name: int(count) for shard, count in parse_json(content).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{name} must map each shard's name to its number of clips") from error


def clip_of(sample: Sample) -> Member:
    if not (suffixes := clip_suffixes(sample)):
        raise AudioError("has no audio")
    return sample[suffixes[0]]


def sidecars_of(sample: Sample) -> dict[str, bytes]:
    return {s: member.content or b"" for s, member in sample.items() if not clip_suffixes([s])}


def _sizes(folder: Path) -> dict[str, int]:
    path, packed_by_us = folder / SIZES_FILE, read_plan(folder)
    if path.is_file():
        return parse_sizes(path.read_bytes(), path)
    if packed_by_us:
        raise InputError(f"{folder} is only partly packed: run the same training.pack again")
    return {}


def _all_of(folder: Path, shards: Sequence[Path]) -> bool:
    """A pattern that picks some shards of a folder does not miss the others."""
    return {*shards_in(str(folder))} <= {*shards}


def _index_shard(plan: tuple[Path, int | None], choice: TextChoice, cache: IndexCache) -> ClipTable:
    def build(watch: Watch) -> ClipTable:
        shard, stated = plan
        watch(shard)
        try:
            watch(plain := _unpacked(shard, cache))
        except DamageError as error:
            return build_table([Omitted(str(error), stated or 1)])
        return build_table(_entries(shard, plain, stated, choice), choice.needs.columns)

    # Kept one by one too, so that an interrupted start and a new shard cost little.
    return cache.index(["shard", plan, choice], build, least_kept=0, mapped=False)


def _unpacked(shard: Path, cache: IndexCache) -> Path:
    """Return the shard or, as compressed clips cannot be addressed, a plain copy of it."""
    if not os.access(shard, os.R_OK) or not shard.is_file() or not is_compressed(shard):
        return shard
    copy = _unpacked_path(shard, cache)
    with cache.locked(copy.parent):
        if not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            with (
                new_file(copy) as partial,
                open_decompressed(shard) as file,
                partial.open("wb") as plain,
                suppress(CutOffError),
            ):
                plain.writelines(iter(file.read1, b""))
            cache.entries.note_added(copy.stat().st_size)
    return copy


def _unpacked_path(shard: Path, cache: IndexCache) -> Path:
    return cache.entry("unpacked", shard, stamp(shard)) / f"{shard.name.partition('.tar')[0]}.tar"


def _entries(
    shard: Path, plain: Path, stated: int | None, choice: TextChoice
) -> Iterator[ClipRow | Omitted]:
    samples, damage = _samples(plain)
    usable = 0
    for sample in samples:
        try:
            clip = clip_of(sample)
            entry = ClipRow(clip.id, str(plain), clip.size, clip.offset, clip.name)
            yield from filter(None, [describe(entry, sidecars_of(sample), choice)])
            usable += 1
        except AudioError as error:
            yield Omitted(f"{shard}: {next(iter(sample.values())).key}: {error}")
    if damage:
        lost = max((stated or 0) - len(samples), 1)
        of = f" of {stated}" if stated else ""
        yield Omitted(f"{shard}: is cut off or damaged after {usable}{of} clips ({damage})", lost)


def _samples(shard: Path) -> tuple[list[Sample], str | None]:
    """Pair the members in whatever order they come. Also return why the shard ends early."""
    samples: list[Sample] = []
    latest: dict[str, Sample] = {}
    try:
        size = shard.stat().st_size
        with shard.open("rb") as file:
            for member in members(file, streamed=False):
                if member.offset + member.size > size:
                    raise tarfile.ReadError(f"{member.name} is incomplete")
                if member.key not in latest or member.suffix in latest[member.key]:
                    samples.append({})
                    latest[member.key] = samples[-1]
                latest[member.key][member.suffix] = member
    except (OSError, tarfile.TarError) as error:
        # Half a sample at the cut is part of the same loss.
        whole = samples if samples and len(samples[-1]) > 1 else samples[:-1]
        return whole, getattr(error, "strerror", None) or str(error)
    return samples, None
