"""Shards behind URLs or commands: list them, and download them."""

import re
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from open_clap.errors import InputError
from open_clap.io.connections import RemoteError, can_list, list_files
from open_clap.io.remote import AbsentError, fetch
from open_clap.io.urls import file_name, is_folder, redacted, within
from training.data.sources.cache import IndexCache, counted
from training.data.sources.formats.compressed import DamageError, open_decompressed
from training.data.sources.shards import (
    SIZES_FILE,
    StrictHeader,
    parse_sizes,
)
from training.data.sources.spec import SHARD_SUFFIXES, expand_braces

THREADS = 16
COUNT = "open-clap sizes counts the clips, for --shard-sizes; --train-num-samples takes a guess"

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(fetch: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Future[Result]]:
    """Start to fetch items well before each is yielded, since a request mostly waits."""
    pool, pending = ThreadPoolExecutor(THREADS), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(fetch, item))
            if len(pending) > 4 * THREADS:
                yield pending.popleft()
        yield from pending
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def download_shards(location: str, cache: IndexCache) -> list[Path]:
    """Download remote shards to the cache.

    For all but training, every clip must be read exactly once, so the shards are kept.
    """
    urls = [url for url, _ in list_shards(location, cache.timeout, sized=False)]
    copies = in_threads(partial(cache.download, check=_require_tar), urls)
    return [copy.result() for copy in counted(copies, "downloads", "shards", len(urls))]


def _require_tar(path: Path, is_whole: bool) -> None:
    """Refuse an error page, or a shard that was cut off on its way here."""
    try:
        with (
            open_decompressed(path) as file,
            tarfile.open(None, "r|", file, tarinfo=StrictHeader) as tar,
        ):
            # Damage within one that is whole is the shard's own, and the index names it.
            for _ in tar:
                if is_whole:
                    break
    except (DamageError, EOFError, OSError, tarfile.TarError) as error:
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
    advice, shards = COUNT, []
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
    advice = COUNT if can_list(folder) else "name its shards"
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
