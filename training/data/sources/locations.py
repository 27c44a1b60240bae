"""Local paths: patterns, what a file's name says, and whether it has changed."""

import glob
import os
import re
from pathlib import Path

from open_clap.audio.excerpt import AUDIO_SUFFIXES
from open_clap.credentials import redacted
from open_clap.errors import InputError
from open_clap.folders import is_hidden
from training.data.source import LOG_MEL_SUFFIX, split_suffix
from training.data.spec import REMOTE, split_pattern

CLIP_SUFFIXES = {*AUDIO_SUFFIXES, LOG_MEL_SUFFIX}
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def expand_braces(pattern: str) -> list[str]:
    from braceexpand import braceexpand

    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError as error:
        raise InputError(f"{redacted(pattern)} has a brace that is never closed") from error


def expand(location: str) -> list[Path]:
    """The paths that a location stands for: itself, or what its braces and wildcards give."""
    path = Path(location).expanduser().absolute()
    if path.exists():
        return [path]
    paths, (folder, rest) = [], split_pattern(path)
    for one in expand_braces(rest):
        root, pattern = split_pattern(folder / one)
        wild = re.search(r"[*?[]", pattern)
        found = glob.glob(pattern, root_dir=root, recursive=True) if wild else [pattern]  # noqa: PTH207
        paths += [root / name for name in sorted(found)]
    if not any(map(os.path.exists, paths)):
        raise InputError(f"{location}: no such file or folder")
    return list(dict.fromkeys(paths))


def local_or_remote(location: str) -> Path | str:
    """Return a path, made absolute, or else the URL or command as it is."""
    return location if re.match(REMOTE, location) else Path(location).expanduser().absolute()


def shards_in(location: str, any_suffix: bool = False) -> list[Path]:
    """The shards that a location names, or that lie right in the folders that it names."""
    shards = []
    for path in expand(location):
        if path.is_dir():
            shards += sorted(path.glob("[!.]*.tar")) or _compressed_shards(path)
        elif any_suffix or path.name.endswith(SHARD_SUFFIXES):
            shards.append(path)
    return shards


def _compressed_shards(folder: Path) -> list[Path]:
    """List a folder's compressed shards. Beside other data, they are its archives."""
    names = sorted(path.name for path in folder.iterdir() if not is_hidden(path.name))
    shards = [folder / name for name in names if name.endswith(SHARD_SUFFIXES)]
    others = (*CLIP_SUFFIXES, ".parquet", ".arrow", ".scp")
    if shards and any(split_suffix(n)[1] in others or (folder / n).is_dir() for n in names):
        return []
    return shards


def without_clip_suffix(name: str) -> str:
    stem, suffix = split_suffix(name)
    return stem if suffix in CLIP_SUFFIXES else name


def id_in(name: str) -> str:
    """The id that a file's name or path stands for."""
    return without_clip_suffix(name.replace("\\", "/").rpartition("/")[2]).strip()
