"""List the shards at a remote location, and download them."""

import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from open_clap.atomic import partial_path, publish
from open_clap.errors import InputError
from training.data.sources.cache import IndexCache, counted
from training.data.sources.locations import expand_braces
from training.data.sources.remote import (
    FAILURES,
    file_name,
    open_remote,
    shown,
    sibling,
    wait_to_retry,
)
from training.data.sources.shards import SIZES_FILE, parse_sizes

Result = TypeVar("Result")


def download_shards(location: str, cache: IndexCache, timeout: float) -> list[Path]:
    """Download remote shards to the cache.

    For all but training, every clip must be read exactly once, so the shards are kept.
    """
    paths = []
    for url in counted(list_shards(location, timeout, sized=False)[0], "downloads", "shards"):
        paths.append(path := cache.path(["download", shown(url)], ".tar"))
        with cache.locked(path):
            if not path.exists():
                _fetch(url, timeout, partial(_save, path=path))
    return paths


def _save(file: IO[bytes], path: Path) -> None:
    with partial_path(path).open("wb") as copy:
        shutil.copyfileobj(file, copy)
    if getattr(file, "length", 0):
        raise OSError("the connection closed early")
    publish(path)


def _fetch(url: str, timeout: float, use: Callable[[IO[bytes]], Result]) -> Result:
    failures = 0
    while True:
        try:
            with open_remote(url, timeout) as file:
                return use(file)
        except FAILURES as error:
            if not wait_to_retry(error, failures := failures + 1):
                raise InputError(f"cannot read {shown(url)}: {error}") from error


def list_shards(location: str, timeout: float, sized: bool) -> tuple[list[str], dict[str, int]]:
    """List a location's remote shards, with their sizes where those are known.

    A location that ends in a slash is a folder, whose shards its `sizes.json` lists.
    """
    shards, sizes, is_folder = expand_braces(location), dict[str, int](), location.endswith("/")
    if not sized and not is_folder:
        return shards, sizes
    advice = "name its shards" if is_folder else "give --train-num-samples"
    try:
        if not (url := sibling(shards[0], SIZES_FILE)):
            raise InputError(f"{shown(location)} names no .tar file")
        sizes = parse_sizes(_fetch(url, timeout, lambda file: file.read()), shown(url))
    except InputError as error:
        raise InputError(f"{error}; without a {SIZES_FILE}, {advice}") from error
    # A name from that file must not become part of a command or a query.
    syntax = r"[^\w.,+=@%:-]" if location.startswith("pipe:") else r"[?#\s]"
    if is_folder and (odd := [name for name in sizes if re.search(syntax, name)]):
        raise InputError(f"{shown(url)} lists {odd[0]!r}, which is not a plain name for a shard")
    shards = [location + name for name in sizes] if is_folder else shards
    if not shards or not all(file_name(url) in sizes for url in shards):
        raise InputError(f"{shown(url)} does not list the shards of {shown(location)}: {advice}")
    return shards, sizes
