"""Local paths: patterns, and what a file's name says."""

import glob
import os
import re
from pathlib import Path

from open_clap.audio.excerpt import AUDIO_SUFFIXES
from open_clap.errors import InputError
from training.data.source import LOG_MEL_SUFFIX

CLIP_SUFFIXES = {*AUDIO_SUFFIXES, LOG_MEL_SUFFIX}


def expand_braces(pattern: str) -> list[str]:
    from braceexpand import braceexpand

    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError as error:
        raise InputError(f"{pattern} has a brace that is never closed") from error


def expand(location: str) -> list[Path]:
    """The paths that a location stands for: itself, or what its braces and wildcards give."""
    path = Path(location).expanduser().absolute()
    if path.exists():
        return [path]
    paths = []
    for pattern in expand_braces(str(path)):
        wild = re.search(r"[*?[]", pattern) and not Path(pattern).exists()
        paths += sorted(glob.glob(pattern, recursive=True)) if wild else [pattern]  # noqa: PTH207
    if not any(map(os.path.exists, paths)):
        raise InputError(f"{location}: no such file or folder")
    return [Path(one) for one in dict.fromkeys(paths)]


def shards_in(location: str, any_suffix: bool = False) -> list[Path]:
    """The shards that a location names, or that lie right in the folders that it names."""
    shards = []
    for path in expand(location):
        if path.is_dir():
            shards += sorted(tar for tar in path.glob("*.tar") if not tar.name.startswith("."))
        elif any_suffix or path.suffix == ".tar":
            shards.append(path)
    return shards


def split_suffix(name: str) -> tuple[str, str]:
    """The suffix is in lower case. This runs for every row, where `Path` would be slow."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122
    return stem, suffix.lower()


def without_clip_suffix(name: str) -> str:
    stem, suffix = split_suffix(name)
    return stem if suffix in CLIP_SUFFIXES else name


def id_in(name: str) -> str:
    """The id that a file's name or path stands for."""
    return without_clip_suffix(name.replace("\\", "/").rpartition("/")[2]).strip()
