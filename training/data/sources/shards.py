"""WebDataset shards on disk. Each is read once, for its captions and the offsets of its clips."""

import os
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from open_clap.audio.excerpt import AUDIO_SUFFIXES
from open_clap.errors import AudioError, InputError
from open_clap.io.atomic import new_file
from open_clap.io.cache import stamp
from open_clap.io.folders import is_hidden
from open_clap.io.formats import parse_json, require_known_format
from training.data.source import split_suffix
from training.data.sources.cache import IndexCache, Watch, counted
from training.data.sources.formats.compressed import (
    CutOffError,
    DamageError,
    is_compressed,
    open_decompressed,
)
from training.data.sources.sidecars import (
    CAPTION_KEYS,
    CLASS_SUFFIX,
    LABEL_KEYS,
    MAX_SIDECAR_BYTES,
    TextChoice,
    clip_suffixes,
    describe,
    key_and_suffix,
)
from training.data.sources.spec import CLIP_SUFFIXES, RARER_SUFFIXES, id_in, shards_in
from training.data.table import ClipRow, ClipTable, Omitted, build_table, joined
from training.data.workers import in_workers

# ---- `pack.json`: the format of a folder of shards, and the job that wrote it.

FORMAT_VERSION = 1
PLAN_FILE = "pack.json"


def read_plan(folder: Path) -> dict[str, Any] | None:
    """Read a folder's `pack.json`. Return None for shards that another program wrote."""
    path = folder / PLAN_FILE
    if not path.exists():
        return None
    try:
        plan = parse_json(path.read_bytes())
        require_known_format(plan["format_version"], FORMAT_VERSION, path)
    except InputError:
        raise
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not as training.pack wrote it: {error!r}") from error
    return plan


# ---- Go through a tar file, and notice when it ends too soon.

# WebDataset's other spellings, and what each is read as.
OTHER_SIDECARS = {
    **dict.fromkeys((".cls", ".class", ".label"), CLASS_SUFFIX),
    **dict.fromkeys((".text", ".caption", ".transcript"), ".txt"),
}


class Member(NamedTuple):
    name: str
    key: str
    suffix: str
    offset: int
    size: int
    content: bytes | None
    is_link: bool = False

    @property
    def id(self) -> str:
        return id_in(self.key + self.suffix)


class StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        """Raise for a cut or damaged header, which tarfile takes for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from error


def members(file: IO[bytes]) -> Iterator[Member]:
    """Yield the sidecars, and the clips without their content.

    A key is a name up to its suffix, so that ids may hold dots. But where neighbours are one
    sample by WebDataset's rule, as `0.audio.wav` and `0.caption.txt` are, they share its key.

    Raises:
        tarfile.ReadError: at the place where the archive is cut off or damaged.
    """
    run: list[Member] = []
    try:
        for member in _stored(file):
            if run and _key_and_field(member)[0] != _key_and_field(run[0])[0]:
                yield from _as_one_sample(run)
                run = []
            # A second clip begins another sample, with those of the sidecars that are its own.
            elif _is_clip(member) and any(map(_is_clip, run)):
                clips = {one.key for one in run if _is_clip(one)}
                own = [one for one in run if one.key == member.key and one.key not in clips]
                yield from (one for one in run if one not in own)
                run = own
            run.append(member)
    except Exception:
        yield from _as_one_sample(run)
        raise
    yield from _as_one_sample(run)


def _stored(file: IO[bytes]) -> Iterator[Member]:
    earlier: dict[str, tarfile.TarInfo] = {}
    with tarfile.open(fileobj=file, mode="r:", tarinfo=StrictHeader) as archive:
        while (header := archive.next()) is not None:
            name, is_link = header.name, header.islnk() or header.issym()
            # A file's second name is stored as a link to its first. One that cannot be followed
            # is an empty file, which is named as bad.
            if is_link:
                folder = Path(name).parent if header.issym() else ""
                header = earlier.get(os.path.normpath(Path(folder, header.linkname)), header)
            if header.isreg():
                earlier[os.path.normpath(name)] = header
            key, suffix = key_and_suffix(name)
            suffix = suffix or OTHER_SIDECARS.get(split_suffix(name)[1], "")
            if not (header.isreg() or is_link) or not suffix or is_hidden(name.rpartition("/")[2]):
                continue
            content = None
            if header.isreg() and suffix not in CLIP_SUFFIXES:
                data = archive.extractfile(header)
                assert data
                content = data.read(min(MAX_SIDECAR_BYTES + 1, header.size))
            yield Member(name, key, suffix, header.offset_data, header.size, content, is_link)


def _is_clip(member: Member) -> bool:
    return member.suffix in AUDIO_SUFFIXES


def _key_and_field(member: Member) -> tuple[str, str]:
    """Split `0.caption` into WebDataset's key and the field's name. In `take.2`, 2 is no name."""
    if "." in member.key:
        from webdataset.tariterators import base_plus_ext

        key, field = base_plus_ext(member.key)
        if field and field.isidentifier():
            return key, field.lower()
    return member.key, ""


def _as_one_sample(run: list[Member]) -> list[Member]:
    """Give the members around one clip the same key, and keep the best one of each kind."""
    clips = [*filter(_is_clip, run)] or [one for one in run if one.suffix in CLIP_SUFFIXES]
    if len(clips) != 1 or all(one.key == clips[0].key for one in run):
        return run
    key, by_suffix = _key_and_field(clips[0])[0], {clips[0].suffix: clips[0]}
    ranks: dict[str, int] = {}
    for member in (one for one in run if one.suffix not in CLIP_SUFFIXES):
        field = _key_and_field(member)[1].rstrip("_0123456789")
        suffix = CLASS_SUFFIX if field in LABEL_KEYS and member.suffix == ".txt" else member.suffix
        rank = 2 if member.key == clips[0].key else int(field in ("", *CAPTION_KEYS, *LABEL_KEYS))
        if rank > ranks.get(suffix, -1):
            by_suffix[suffix], ranks[suffix] = member._replace(suffix=suffix), rank
        elif rank == ranks[suffix] == 1 and suffix != ".json":
            both = b"\n".join([by_suffix[suffix].content or b"", member.content or b""])
            by_suffix[suffix] = by_suffix[suffix]._replace(content=both)
    return [member._replace(key=key) for member in by_suffix.values()]


# ---- WebDataset shards on disk. Each is read once, for its captions and the offsets of its clips.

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
        return index_tar(plain, shard, stated, choice)[0]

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


def index_tar(
    plain: Path, name: object, stated: int | None, choice: TextChoice
) -> tuple[ClipTable, str | None]:
    """Make the table of a shard that is said to have `stated` clips. Also say why it ends early."""
    samples, damage = _samples(plain, choice.reading.literal_reading)

    def entries() -> Iterator[ClipRow | Omitted]:
        usable = 0
        for sample in samples:
            try:
                clip = clip_of(sample)
                entry = ClipRow(clip.id, str(plain), clip.size, clip.offset, clip.name)
                yield from filter(None, [describe(entry, sidecars_of(sample), choice)])
                usable += 1
            except AudioError as error:
                yield Omitted(f"{name}: {next(iter(sample.values())).key}: {error}")
        if damage:
            lost = max((stated or 0) - len(samples), 1)
            of = f" of {stated}" if stated else ""
            yield Omitted(
                f"{name}: is cut off or damaged after {usable}{of} clips ({damage})", lost
            )

    return build_table(entries(), choice.needs.columns, merge=False), damage


def _samples(shard: Path, literal: bool) -> tuple[list[Sample], str | None]:
    """Pair the members in whatever order they come. Also return why the shard ends early."""
    samples: list[Sample] = []
    latest: dict[str, Sample] = {}
    try:
        size = shard.stat().st_size
        with shard.open("rb") as file:
            for member in members(file):
                if literal and (member.is_link or member.suffix in RARER_SUFFIXES):
                    continue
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
