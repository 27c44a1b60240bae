"""Shards behind URLs or commands: list them, download them, or stream them."""

import hashlib
import io
import re
import tarfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from typing import IO, NamedTuple

from torch.utils.data import get_worker_info

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import AudioError, InputError
from open_clap.io.connections import RemoteError, can_list, list_files
from open_clap.io.remote import CHUNK_BYTES, AbsentError, RemoteFile, fetch, wait_to_retry
from open_clap.io.urls import file_name, is_folder, redacted, within
from training.data.seeding import Use, random_for
from training.data.source import LOG_MEL_SUFFIX, Item, Source, Suspects
from training.data.sources.cache import IndexCache, counted
from training.data.sources.shards import (
    SIZES_FILE,
    Sample,
    clip_of,
    members,
    parse_sizes,
    sidecars_of,
)
from training.data.sources.sidecars import TextChoice, clip_suffixes, describe
from training.data.sources.spec import SHARD_SUFFIXES, expand_braces
from training.data.table import ClipRow, annotations_of
from training.settings.data import DataConfig

# ---- List the shards or tables at a remote location, and download shards.


def download_shards(location: str, cache: IndexCache) -> list[Path]:
    """Download remote shards to the cache.

    For all but training, every clip must be read exactly once, so the shards are kept.
    """
    urls = [url for url, _ in list_shards(location, cache.timeout, sized=False)]
    return [cache.download(url, _require_tar) for url in counted(urls, "downloads", "shards")]


def _require_tar(path: Path, is_whole: bool) -> None:
    """Refuse an error page, or a shard that was cut off on its way here."""
    try:
        with path.open("rb") as file:
            # Damage within one that is whole is the shard's own, and the index names it.
            for _ in members(file, streamed=True):
                if is_whole:
                    break
    except (EOFError, OSError, tarfile.TarError) as error:
        raise RemoteError(f"what came is not a whole tar file ({error})") from error


def expand_remote(location: str, timeout: float) -> list[str]:
    """List what a location's braces stand for and, in a bucket or on the Hub, its wildcards."""
    urls = expand_braces(location)
    if not can_list(location) or "*" not in location:
        return urls
    if not (found := [url for pattern in urls for url in list_files(pattern, timeout)]):
        raise InputError(f"{redacted(location)} matches no file")
    return found


def list_shards(
    location: str, timeout: float, sized: bool, one_folder: bool = False
) -> list[tuple[str, int]]:
    """List a location's remote shards, each with its number of clips, or 0 if that is not known.

    Each folder has a `sizes.json` of its own. A location that ends in a slash stands for the shards
    that this file lists. With `one_folder`, only the first folder's is read.
    """
    urls, shown = expand_remote(location, timeout), redacted(location)
    if is_folder(location):
        urls = urls[:1] if one_folder else urls
        return [shard for url in urls for shard in _shards_in_folder(url, timeout, sized)]
    if not sized:
        return [(url, 0) for url in urls]
    advice, shards = "give --train-num-samples", []
    read_sizes = cache(partial(_read_sizes, timeout=timeout))
    for url in urls:
        try:
            sizes = read_sizes(listing := _beside(urls[0] if one_folder else url, SIZES_FILE))
        except InputError as error:
            raise InputError(f"{error}; without a {SIZES_FILE}, {advice}") from error
        if file_name(url) not in sizes:
            raise InputError(f"{redacted(listing)} does not list the shards of {shown}: {advice}")
        shards.append((url, sizes[file_name(url)]))
    return shards


def _shards_in_folder(folder: str, timeout: float, sized: bool) -> list[tuple[str, int]]:
    advice = "give --train-num-samples" if can_list(folder) else "name its shards"
    try:
        sizes = _read_sizes(listing := within(folder, SIZES_FILE), timeout)
    except InputError as error:
        if isinstance(error, AbsentError) and not sized and can_list(folder):
            listed = list_files(within(folder, "*"), timeout)
            if shards := [(one, 0) for one in listed if one.endswith(SHARD_SUFFIXES)]:
                return shards
            raise InputError(f"{redacted(folder)} holds no shards or tables") from error
        raise InputError(f"{error}; without a {SIZES_FILE}, {advice}") from error
    # A name from that file must not become part of a command or a query.
    syntax = r"[^\w.,+=@%:-]" if folder.startswith("pipe:") else r"[?#\s]"
    if odd := [name for name in sizes if re.search(syntax, name)]:
        raise InputError(
            f"{redacted(listing)} lists {odd[0]!r}, which is not a plain name for a shard"
        )
    shards = [(_beside(listing, name, SIZES_FILE), size) for name, size in sizes.items()]
    if not shards or not all(file_name(url) in sizes for url, _ in shards):
        raise InputError(
            f"{redacted(listing)} does not list the shards of {redacted(folder)}: {advice}"
        )
    return shards


def _read_sizes(url: str, timeout: float) -> dict[str, int]:
    return parse_sizes(fetch(url, timeout, lambda file: file.readall()), redacted(url))


def _beside(location: str, name: str, own: str = "") -> str:
    """Spell the same URL or command, for another file in the folder of the one that it reads."""
    if not (own := own or file_name(location)):
        raise InputError(f"{redacted(location)} names no .tar file")
    path, mark, query = location.partition("?")
    if own in path:
        return name.join(path.rsplit(own, 1)) + mark + query
    return name.join(location.rsplit(own, 1))


# ---- Shards behind URLs or commands. They have no index, so each loader process streams its own.

SHARD_NAME = r"[^/\s'\"]+?\.(?:tar(?:\.\w+)?|tgz)\b"
BUFFER_CLIPS = 500
SHARDS_TRIED_AT_START = 3


class Arrival(NamedTuple):
    item: Item
    front_end: str


class LostShard(NamedTuple):
    """The rest of a shard, which retries did not bring."""

    reason: str
    url: str
    delivered: int


class Stream(Source):
    """Remote shards, read in turn as they arrive.

    `item` ignores its index, and gives the next clip. It never runs dry: shards repeat.
    """

    is_streamed = True

    def __init__(
        self, name: str, location: str, clips: int | None, choice: TextChoice, config: DataConfig
    ) -> None:
        self.name, self._choice, self._config = name, choice, config
        listed = list_shards(
            location, config.read_timeout, not clips, config.reading.literal_reading
        )
        self._shards = [url for url, _ in listed]
        self._sizes = {url: size or -(-(clips or 0) // len(listed)) for url, size in listed}
        self._clips = clips or sum(self._sizes.values())
        self._lost: dict[str, LostShard] = {}
        self._unwanted: Callable[[Item], bool] | None = None
        self._place = (0, 0, 0, 1)
        self._items: Iterator[Arrival | LostShard | AudioError] | None = None
        self._look_at_first_clip()

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        # A name takes in the query that leads up to it, but no token, which may be renewed.
        names = ["".join(re.findall(SHARD_NAME, redacted(url))[-1:]) for url in self._shards]
        return hashlib.sha256(f"{names}{len(self)}".encode()).hexdigest()

    def __len__(self) -> int:
        return self._clips

    def require_index(self, needed_by: str) -> None:
        raise InputError(f"{needed_by} needs clips on disk, but {self.name} is streamed")

    def share(self, proportion: float, seed: int) -> Source:
        """Keep that share of the shards, and at least one."""
        order = random_for(seed, Use.SUBSET).permutation(len(self._shards))
        kept = [self._shards[i] for i in sorted(order[: max(int(proportion * len(order)), 1)])]
        share = sum(map(self._sizes.__getitem__, kept)) / sum(self._sizes.values())
        self._shards, self._clips = kept, max(round(share * self._clips), 1)
        return self

    def without(self, unwanted: Callable[[Item], bool], suspects: Suspects) -> Source:
        self._unwanted = unwanted
        return self

    def begin(self, seed: int, step: int, rank: int, ranks: int) -> None:
        """Set the place from which this rank reads.

        Call before the workers start. Each step to start from has an order of its own.
        """
        self._place, self._items = (seed, step, rank, ranks), None

    def item(self, index: int) -> Item:
        self._items = self._items or self._shuffled()
        found = next(self._items)
        if isinstance(found, Arrival):
            if found.front_end not in ("", *self.front_ends):
                raise InputError(f"the log-mels in {self.name} come from different front ends")
            if found.item.suffix == LOG_MEL_SUFFIX and not self.has_log_mels:
                raise InputError(f"{self.name} mixes audio and log-mels: give them as two sources")
            return found.item
        if isinstance(found, LostShard):
            self._count(found)
            raise AudioError(found.reason)
        raise found

    def _count(self, shard: LostShard) -> None:
        self._lost[shard.url] = shard
        if self._config.too_many_bad(self._lost_clips(), len(self)):
            # Another reader may have had the earlier ones since.
            lost = self._lost.items()
            self._lost = {url: one for url, one in lost if one is shard or self._still_lost(one)}
        if self._config.too_many_bad(clips := self._lost_clips(), len(self)):
            reasons = "".join(f"\n  {one.reason}" for one in self._lost.values())
            raise InputError(
                f"{clips} of the {len(self)} clips in {self.name} are lost, more than "
                f"--max-bad-fraction {self._config.max_bad_fraction}:{reasons}"
            )

    def _lost_clips(self) -> int:
        return sum(max(self._sizes[url] - one.delivered, 1) for url, one in self._lost.items())

    def _still_lost(self, shard: LostShard) -> bool:
        with closing(self._read(shard.url)) as found:
            return any(isinstance(one, LostShard) for one in islice(found, shard.delivered + 1))

    def _look_at_first_clip(self) -> None:
        """Read one clip now, so that a wrong address or front end stops the run at its start."""
        reasons = []
        for url in self._shards[:SHARDS_TRIED_AT_START]:
            with closing(self._read(url)) as found:
                for one in found:
                    if isinstance(one, Arrival):
                        self.has_log_mels = one.item.suffix == LOG_MEL_SUFFIX
                        self.front_ends = [one.front_end] if one.front_end else []
                        return
                    reasons.append(one.reason if isinstance(one, LostShard) else str(one))
        raise InputError(f"{self.name} gives no usable clip: {[*reasons, 'it is empty'][0]}")

    def _shuffled(self) -> Iterator[Arrival | LostShard | AudioError]:
        seed, step, rank, ranks = self._place
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        reader, readers = rank * workers + number, ranks * workers
        random = random_for(seed, Use.STREAM, step, 0, reader)
        for round_number in count(1):
            order = random_for(seed, Use.STREAM, step, round_number).permutation(len(self._shards))
            buffer: list[Arrival | LostShard | AudioError] = []
            empty = True
            for found in self._share([self._shards[at] for at in order], reader, readers):
                if self._unwanted and isinstance(found, Arrival) and self._unwanted(found.item):
                    continue
                empty = False
                buffer.append(found)
                if len(buffer) > BUFFER_CLIPS:
                    yield buffer.pop(random.randint(len(buffer)))
            yield from (buffer[at] for at in random.permutation(len(buffer)))
            if empty:
                yield AudioError(f"{self.name}: has too few clips for {readers} loader processes")

    def _share(
        self, shards: Sequence[str], reader: int, readers: int
    ) -> Iterator[Arrival | LostShard | AudioError]:
        """Yield one reader's share of the clips.

        Whole shards if there are enough. Otherwise, readers of one take its clips in turns.
        """
        if len(shards) >= readers:
            for url in shards[reader::readers]:
                yield from self._read(url)
        else:
            turn, shard = divmod(reader, len(shards))
            turns = len(range(shard, readers, len(shards)))
            yield from islice(self._read(shards[shard]), turn, None, turns)

    def _read(self, url: str) -> Generator[Arrival | LostShard | AudioError, None, None]:
        """Yield a shard's clips.

        After a failure, open it again and read on from where it broke off.
        """
        delivered, failures, shown = 0, 0, redacted(url)
        while True:
            try:
                with RemoteFile(url, self._config.read_timeout) as file:
                    samples = _samples(io.BufferedReader(file, CHUNK_BYTES))
                    for sample in islice(samples, delivered, None):
                        delivered, failures = delivered + 1, 0
                        yield _arrival(sample, shown, self._choice)
                return
            except (EOFError, OSError, RemoteError, tarfile.TarError) as error:
                failures += 1
                if not wait_to_retry(error, failures):
                    reason = f"{shown}: gave up after {delivered} clips ({error})"
                    yield LostShard(reason, url, delivered)
                    return


def _samples(file: IO[bytes]) -> Iterator[Sample]:
    """Group a shard's members into samples.

    A sample that is not whole when the next begins waits for the rest of its members.
    """
    waiting: dict[str, Sample] = {}
    previous = ""
    for member in members(file, streamed=True):
        last = waiting.get(previous, {})
        is_new = member.key != previous or member.suffix in last
        if is_new and clip_suffixes(last) and sidecars_of(last):
            yield waiting.pop(previous)
        waiting.setdefault(previous := member.key, {})[member.suffix] = member
    yield from waiting.values()


def _arrival(sample: Sample, shard: str, choice: TextChoice) -> Arrival | AudioError:
    try:
        clip = clip_of(sample)
        if not (row := describe(ClipRow(clip.id, "", 0), sidecars_of(sample), choice)):
            raise AudioError("has no caption or label")
    except AudioError as error:
        return AudioError(f"{shard}: {next(iter(sample.values())).key}: {error}")
    audio = Excerpt(file=clip.content or b"", name=f"{shard}: {clip.name}")
    return Arrival(Item(row.id, audio, clip.name, annotations_of(row)), row.front_end)
