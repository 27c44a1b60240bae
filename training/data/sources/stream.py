"""Train on remote shards: each becomes a clip table as it arrives, a little ahead of need."""

import hashlib
import json
import multiprocessing
import os
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from open_clap.audio.excerpt import Excerpt
from open_clap.audio.frames import read_header
from open_clap.audio.stored import read_log_mel
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from open_clap.io.cache import name_of
from open_clap.io.connections import RemoteError, version_of
from open_clap.io.remote import AbsentError
from open_clap.io.urls import file_name, redacted
from training.data.lanes import LaneOrder
from training.data.order import Clips
from training.data.seeding import Use, random_for
from training.data.source import (
    LOG_MEL_SUFFIX,
    Annotations,
    Item,
    Needs,
    Source,
    Suspects,
    split_suffix,
)
from training.data.sources.cache import READERS_VERSION, counted
from training.data.sources.formats.text import open_text
from training.data.sources.remote import THREADS, in_threads, list_shards
from training.data.sources.shard_cache import DAY, Shard, ShardCache
from training.data.sources.shards import SIZES_FILE, index_tar, parse_sizes
from training.data.sources.sidecars import TextChoice
from training.data.table import ClipRow, ClipTable, TableSource, annotations_of, excerpt_of
from training.data.workers import set_up_worker
from training.settings.data import DataConfig, ReadingConfig

# ---- Remote shards as a source whose clips have indices, like any other's.

SHARD_NAME = r"[^/\s'\"]+?\.(?:tar(?:\.\w+)?|tgz)\b"
TABLES_KEPT, SHARDS_TRIED, STAND_INS = 1024, 3, 100
# Of the clips that are tried in place of an unusable one, this many come from each shard.
TRIES_IN_A_SHARD = 4
SHARDS_ASKED_ABOUT, SECONDS_TO_ASK = 1024, 10
SECONDS = "seconds"


class OutageError(AudioError):
    """A shard did not come, though the server has not said that it is gone."""


class Stream(Source):
    """Remote shards. A clip's index is its place in them, by the sizes that are stated for them."""

    is_streamed = True
    bytes_per_clip = 0.0

    def __init__(self, name: str, location: str, choice: TextChoice, config: DataConfig) -> None:
        """List the shards and fetch the first, so that a mistake stops the run at its start."""
        self.name, self._choice, self._config = name, choice, config
        clips, literal = choice.reading.train_num_samples, choice.reading.literal_reading
        listed = _list_with_sizes(location, choice.reading, config.read_timeout)
        self.urls, self._sizes_are_exact = [url for url, _ in listed], not (clips or literal)
        self.cache = ShardCache.create(config)
        self._reading = name_of(READERS_VERSION, choice, config.group_by_length)
        self._unwanted: Callable[[Item], bool] | None = None
        self._opened: OrderedDict[str, Shard] = OrderedDict()
        self._contents: dict[str, object] = {}
        self.sizes = np.array([size for _, size in listed])
        first, self.first = self._first_table()
        self._are_guessed = not self.sizes.any()
        if clips and self._are_guessed:
            # Most writers fill every shard but the last.
            rest = clips - len(self.first) * (len(listed) - 1)
            self.sizes[:] = len(self.first)
            self.sizes[-1] = rest if 0 < rest < len(self.first) else len(self.first)
        self._set_sizes(self.sizes, clips or self.sizes.sum())
        with suppress(OSError):
            self.bytes_per_clip = self.path_of(first).stat().st_size / max(self.sizes[first], 1)
        # Refuses a column that is asked for and absent.
        TableSource(name, self.first, choice.needs.columns)
        row = self.first.row(0)
        self.has_log_mels = split_suffix(row.member)[1] == LOG_MEL_SUFFIX
        self.has_events = self.first.arrow["events"].null_count < len(self.first)
        self.front_ends = [row.front_end] if row.front_end else []

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        # A name takes in the query that leads up to it, but no token, which may be renewed.
        names = ["".join(re.findall(SHARD_NAME, redacted(url))[-1:]) for url in self.urls]
        return hashlib.sha256(f"{names}{len(self)}".encode()).hexdigest()

    def versions(self) -> list[str]:
        """Ask the server for the versions of shards all over the source. Unknown ones are empty."""
        urls = self.urls[:: -(-len(self.urls) // SHARDS_ASKED_ABOUT)]
        pool, timeout = ThreadPoolExecutor(2 * THREADS), min(self.cache.timeout, SECONDS_TO_ASK)
        answers = [pool.submit(version_of, url, timeout) for url in urls]
        done, _ = wait(answers, SECONDS_TO_ASK)
        pool.shutdown(cancel_futures=True)
        return [(one in done and one.result()) or "" for one in answers]

    def __len__(self) -> int:
        return int(self._ends[-1])

    def require_index(self, needed_by: str) -> None:
        raise InputError(
            f"{needed_by} needs all the clips at once, but {self.name} is remote: copy it to a disk"
        )

    def share(self, proportion: float, seed: int) -> Source:
        """Keep that share of the shards, and at least one."""
        order = random_for(seed, Use.SUBSET).permutation(len(self.urls))
        kept = np.sort(order[: max(int(proportion * len(order)), 1)])
        share = len(kept) / len(order) if self._are_guessed else self.sizes[kept].sum() / len(self)
        self.urls = [self.urls[shard] for shard in kept]
        self._set_sizes(self.sizes[kept], max(round(share * len(self)), 1))
        return self

    def without(self, unwanted: Callable[[Item], bool], suspects: Suspects) -> Source:
        """Which clips are unwanted is known only as they arrive, so others take their places."""
        self._unwanted = unwanted
        return self

    def some_annotations(self) -> Iterable[Annotations]:
        return map(annotations_of, self.first)

    def item(self, index: int) -> Item:
        return self.draw(index, random_for(0, Use.STREAM, index), None)

    def draw(self, index: int, random: RandomState, reader: Any) -> Item:
        shard = int(self.shards_of(index))
        place, table = index - self._ends[shard] + self.sizes[shard], self._open(shard).table
        if not self._sizes_are_exact:
            count = len(table) + table.omissions().lost
            place = int((place + random.rand()) * count / self.sizes[shard])
        if place >= len(table):
            reasons = [one.reason for one in table.omitted for _ in range(one.lost)]
            short = f"{redacted(self.urls[shard])}: has fewer clips than {SIZES_FILE} says"
            raise AudioError(next(islice(reasons, place - len(table), None), short))
        item = self._item(shard, place)
        for attempt in range(STAND_INS):
            if not (self._unwanted and self._unwanted(item)):
                return item
            item = self._item(*self._another(shard, attempt, random))
        raise InputError(f"--exclude leaves hardly a clip of {self.name}")

    def stand_in(self, index: int, attempt: int, random: RandomState) -> int:
        """Choose another clip in the same shard or, if that fails, in one that is fixed for it."""
        shard, place = self._another(int(self.shards_of(index)), attempt, random)
        return int(self._ends[shard] - self.sizes[shard] + place % self.sizes[shard])

    def seconds_of(self, clips: Clips) -> NDArray[np.float32]:
        """Return clips' lengths. One whose length is unknown counts as long."""
        shards, seconds = self.shards_of(clips), np.full(len(clips), np.inf, np.float32)
        for shard in np.unique(shards).tolist():
            with suppress(AudioError):
                known = np.append(self._open(shard).table.arrow[SECONDS], np.inf)
                places = clips[shards == shard] - self._ends[shard] + self.sizes[shard]
                seconds[shards == shard] = known.take(places, mode="clip")
        return seconds

    @property
    def shard_bytes(self) -> float:
        return self.bytes_per_clip * self.sizes.mean()

    def shards_of(self, clips: Any) -> Any:
        return np.searchsorted(self._ends, clips, "right")

    def path_of(self, shard: int) -> Path:
        return self.cache.path_of(self.urls[shard], self._reading)

    def fetch(self, shard: int, patience: float = 0) -> Shard:
        url, stated = self.urls[shard], int(self.sizes[shard]) or None
        index = partial(_index, url, stated, self._choice, self._config.group_by_length)
        return self.cache.open(url, self.path_of(shard), index, patience)

    def _set_sizes(self, sizes: Clips, clips: int) -> None:
        """Take the sizes, scaled to so many clips in all."""
        ends = np.cumsum(sizes)
        self._ends = ends if ends[-1] == clips else np.round(ends / ends[-1] * clips).astype(int)
        self.sizes = np.diff(self._ends, prepend=0)

    def _first_table(self) -> tuple[int, ClipTable]:
        reasons = []
        for shard in range(min(SHARDS_TRIED, len(self.urls))):
            try:
                if len(table := self.fetch(shard).table):
                    return shard, table
                reasons += [one.reason for one in table.omitted]
            except InputError as error:
                if not isinstance(error.__cause__, RemoteError):
                    raise
                reasons.append(str(error))
        raise InputError(f"{self.name} gives no usable clip: {[*reasons, 'it is empty'][0]}")

    def _open(self, shard: int) -> Shard:
        """Return a shard's table, or raise an `AudioError` if the shard is lost."""
        if (url := self.urls[shard]) in self._opened:
            self._opened.move_to_end(url)
            return self._opened[url]
        note = self.path_of(shard).with_suffix(".lost")
        with suppress(OSError, ValueError):
            reason, is_absent, began, until = json.loads(note.read_bytes())
            if began > self.cache.since and time.time() < until:
                raise (AudioError if is_absent else OutageError)(reason)
        began = time.time()
        try:
            found = self.fetch(shard, self.cache.timeout)
        except InputError as error:
            if not isinstance(error.__cause__, RemoteError):
                raise
            # The node's other workers are spared the wait, for ten times as long as it took.
            is_absent, until = isinstance(error, AbsentError), 11 * time.time() - 10 * began
            with suppress(OSError):
                note.write_text(json.dumps([str(error), is_absent, began, until + 0.5]))
            raise (AudioError if is_absent else OutageError)(str(error)) from error
        self._require_unchanged(shard, found)
        self._opened[url] = found
        if len(self._opened) > TABLES_KEPT:
            self._opened.popitem(last=False)
        return found

    def _require_unchanged(self, shard: int, found: Shard) -> None:
        url, count = self.urls[shard], len(found.table)
        if self._sizes_are_exact and count > self.sizes[shard]:
            raise InputError(
                f"{redacted(url)} has {count} clips, and {SIZES_FILE} says {self.sizes[shard]}: "
                "the shard was replaced, or that file is out of date. open-clap sizes writes it"
            )
        # A command may print the same clips with other times in their headers.
        content = found.table.fingerprint, any(found.version) and found.checksum
        if self._contents.setdefault(url, content) != content:
            raise InputError(f"{redacted(url)} was replaced during the run")

    def _item(self, shard: int, place: int) -> Item:
        url = self.urls[shard]
        while True:
            found = self._open(shard)
            row = found.table.row(place)._replace(file=redacted(url))
            read = self.cache.read(self.path_of(shard), found, row.offset or 0, row.size)
            if read is not None:
                break
            del self._opened[url]
        if row.front_end not in ("", *self.front_ends):
            raise InputError(f"the log-mels in {self.name} come from different front ends")
        if split_suffix(row.member)[1] == LOG_MEL_SUFFIX and not self.has_log_mels:
            raise InputError(f"{self.name} mixes audio and log-mels: give them as two sources")
        audio = replace(excerpt_of(row), file=read, place=None)
        cells = found.table.texts_in(place, self._choice.needs.columns)
        return Item(row.id, audio, row.member, annotations_of(row), cells)

    def _another(self, shard: int, attempt: int, random: RandomState) -> tuple[int, int]:
        """Pick a usable row near a shard. That costs at most one more download for each lost."""
        others = random_for(0, Use.STREAM, shard, 0).randint(len(self.urls), size=STAND_INS)
        outages, reason = set[int](), f"no shard of {self.name} has a usable clip"
        for other in [shard, *others.tolist()][attempt // TRIES_IN_A_SHARD :]:
            try:
                if self.sizes[other] and (count := len(self._open(other).table)):
                    return other, random.randint(count)
            except AudioError as error:
                reason = str(error)
                if isinstance(error, OutageError):
                    outages.add(other)
            if len(outages) >= SHARDS_TRIED:
                break
        raise InputError(f"{self.name} gives no more clips: {reason}")


def _list_with_sizes(
    location: str, reading: ReadingConfig, timeout: float
) -> list[tuple[str, int]]:
    """List the shards with their sizes. Those may be 0 if `--train-num-samples` is given."""
    if path := reading.shard_sizes:
        with open_text(Path(path).expanduser()) as file:
            sizes = parse_sizes(file.read().encode(), path)
        urls = [url for url, _ in list_shards(location, timeout, sized=False)]
        if lacking := [url for url in urls if file_name(url) not in sizes]:
            raise InputError(f"{path} does not list {redacted(lacking[0])}")
        return [(url, sizes[file_name(url)]) for url in urls]
    listing = partial(list_shards, location, timeout, one_folder=reading.literal_reading)
    return listing(sized=not reading.train_num_samples)


def count_clips(location: str, config: DataConfig) -> dict[str, int]:
    """Fetch each of a folder's remote shards, and return what its `sizes.json` would say."""
    urls = [url for url, _ in list_shards(location, config.read_timeout, sized=False)]
    if len({*map(file_name, urls)} - {""}) < len(urls):
        raise InputError("the shards' names repeat, or are not known: count one folder at a time")
    cache, choice = ShardCache.create(config), TextChoice(needs=Needs(texts=False))

    def count(url: str) -> int:
        index = partial(_index, url, None, choice, False)
        return len(cache.open(url, cache.path_of(url, choice), index, cache.timeout).table)

    counts = counted(in_threads(count, urls), redacted(location), "shards", len(urls))
    return {file_name(url): one.result() for url, one in zip(urls, counts, strict=True)}


def _index(
    url: str, stated: int | None, choice: TextChoice, timed: bool, path: Path, is_whole: bool
) -> ClipTable:
    """Make a shard's table; if `timed`, with each clip's length."""
    table, damage = index_tar(path, redacted(url), stated, choice)
    # Damage within one that is whole is the shard's own, and its table names that.
    if damage and not (is_whole and len(table)):
        raise RemoteError(f"what came is not a whole tar file ({damage})")
    if not timed:
        return table
    seconds = np.array([*map(_seconds, table)], np.float32)
    return replace(table, arrow=table.arrow.append_column(SECONDS, [seconds]))


def _seconds(row: ClipRow) -> float:
    audio: Excerpt = excerpt_of(row)
    with suppress(AudioError, LookupError, TypeError, ValueError):
        if split_suffix(row.member)[1] != LOG_MEL_SUFFIX:
            return read_header(audio).seconds or np.inf
        made = vars(FrontEndConfig()) | json.loads(row.front_end or "{}")
        values = read_log_mel(audio, None).numel()
        return values / made["mels"] * made["hop_samples"] / made["sample_rate"]
    return np.inf


# ---- Fetch a rank's shards before its workers ask for them. They fetch any that are still missing.

# Beyond the life of a shard, for the batches that the workers are ahead.
STEPS_AHEAD = 64
SECONDS_HELD = 5


@contextmanager
def fetching_ahead(
    order: LaneOrder,
    streams: Mapping[int, Stream],
    steps: range,
    rank: int,
    ranks: int,
    room: float,
) -> Iterator[Any]:
    """Yield a shared number, whose `value` is to be set to each step as it is reached.

    Args:
        streams: by the index of each one's first clip.
        room: the bytes of the cache that this rank may fill with shards that it still needs.
    """
    reached = multiprocessing.RawValue("q", steps.start)
    # Clips that are sorted by length are needed anywhere among the steps that are sorted together.
    slack = order.steps_at_once if order.seconds_of else 1
    steps = range(steps.start - steps.start % order.steps_per_epoch % slack, steps.stop)
    plan = replace(order, seconds_of=None), steps, rank, ranks
    process = multiprocessing.Process(
        target=_fetch_ahead, args=(plan, streams, slack, room, reached), daemon=True
    )
    process.start()
    try:
        yield reached
    finally:
        process.kill()
        process.join()


def _fetch_ahead(
    plan: tuple[LaneOrder, range, int, int],
    streams: Mapping[int, Stream],
    slack: int,
    room: float,
    reached: Any,
) -> None:
    set_up_worker(0)
    order, steps, rank, ranks = plan
    batches, pool = order.batches(steps, rank, ranks), ThreadPoolExecutor(THREADS)
    parent, scanned, marked = os.getppid(), steps.start, 0.0
    # The shards that are to come, in the order of their first use, each with the step of its last.
    needed: dict[tuple[Stream, int], int] = {}
    held: dict[tuple[Stream, int], Future[None]] = {}
    sizes: dict[tuple[Stream, int], int] = {}

    def fetch(stream: Stream, shard: int) -> None:
        stream.fetch(shard)
        stream.cache.mark(path := stream.path_of(shard), SECONDS_HELD)
        sizes[stream, shard] = size = path.stat().st_size
        stream.bytes_per_clip += (size / stream.sizes[shard] - stream.bytes_per_clip) / 4

    while os.getppid() == parent:
        horizon = min(reached.value + 2 * order.steps_in_a_shard + slack + STEPS_AHEAD, steps.stop)
        for slots in islice(batches, max(horizon - scanned, 0)):
            clips = np.array([one.clip for slot in slots for one in (slot, slot.partner) if one])
            for first, stream in streams.items():
                own = clips[(clips >= first) & (clips < first + len(stream))] - first
                needed |= {(stream, one): scanned for one in stream.shards_of(own).tolist()}
            scanned += 1
        for stream, shard in [one for one, last in needed.items() if last + slack <= reached.value]:
            del needed[stream, shard]
            held.pop((stream, shard), None)
            sizes.pop((stream, shard), None)
            stream.cache.mark(stream.path_of(shard), -DAY)
        taken = 0.0
        for stream, shard in needed:
            taken += sizes.get((stream, shard)) or stream.sizes[shard] * stream.bytes_per_clip
            if taken > room:
                break
            if (stream, shard) not in held:
                held[stream, shard] = pool.submit(fetch, stream, shard)
        if time.monotonic() > marked + SECONDS_HELD / 2:
            marked = time.monotonic()
            for stream, shard in held:
                stream.cache.mark(stream.path_of(shard), SECONDS_HELD)
        before = reached.value
        for _ in range(100):
            time.sleep(0.005)
            if reached.value != before:
                break
    os._exit(0)
