"""List the shards or tables at a remote location, and download shards."""

import re
import tarfile
from pathlib import Path

from open_clap.credentials import redacted
from open_clap.errors import InputError
from open_clap.remote.connections import RemoteError, can_list, list_files
from open_clap.remote.files import AbsentError, fetch
from open_clap.remote.urls import file_name, is_folder, within
from training.data.sources.cache import IndexCache, counted
from training.data.sources.locations import SHARD_SUFFIXES, expand_braces
from training.data.sources.shards import SIZES_FILE, parse_sizes
from training.data.sources.tar_members import members


def download_shards(location: str, cache: IndexCache) -> list[Path]:
    """Download remote shards to the cache.

    For all but training, every clip must be read exactly once, so the shards are kept.
    """
    urls = list_shards(location, cache.timeout, sized=False)[0]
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


def list_shards(location: str, timeout: float, sized: bool) -> tuple[list[str], dict[str, int]]:
    """List a location's remote shards, with their sizes where those are known.

    A location that ends in a slash is a folder, whose shards its `sizes.json` lists.
    """
    shards, folder, shown = (
        expand_remote(location, timeout),
        is_folder(location),
        redacted(location),
    )
    if not sized and not folder:
        return shards, {}
    advice = "name its shards" if folder and not can_list(location) else "give --train-num-samples"
    try:
        url = within(shards[0], SIZES_FILE) if folder else _beside(shards[0], SIZES_FILE)
        sizes = parse_sizes(fetch(url, timeout, lambda file: file.readall()), redacted(url))
    except InputError as error:
        if isinstance(error, AbsentError) and not sized and can_list(location):
            listed = list_files(within(location, "*"), timeout)
            if shards := [one for one in listed if one.endswith(SHARD_SUFFIXES)]:
                return shards, {}
            raise InputError(f"{shown} holds no shards or tables") from error
        raise InputError(f"{error}; without a {SIZES_FILE}, {advice}") from error
    # A name from that file must not become part of a command or a query.
    syntax = r"[^\w.,+=@%:-]" if location.startswith("pipe:") else r"[?#\s]"
    if folder and (odd := [name for name in sizes if re.search(syntax, name)]):
        raise InputError(f"{redacted(url)} lists {odd[0]!r}, which is not a plain name for a shard")
    shards = [_beside(url, name, SIZES_FILE) for name in sizes] if folder else shards
    if not shards or not all(file_name(one) in sizes for one in shards):
        raise InputError(f"{redacted(url)} does not list the shards of {shown}: {advice}")
    return shards, sizes


def _beside(location: str, name: str, own: str = "") -> str:
    """Spell the same URL or command, for another file in the folder of the one that it reads."""
    if not (own := own or file_name(location)):
        raise InputError(f"{redacted(location)} names no .tar file")
    path, mark, query = location.partition("?")
    if own in path:
        return name.join(path.rsplit(own, 1)) + mark + query
    return name.join(location.rsplit(own, 1))
