"""A folder of clips: beside their captions, in a subfolder for each label, or both."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from open_clap.errors import AudioError, InputError
from open_clap.io.cache import stamp_of_files
from open_clap.io.folders import walk
from training.data.source import tidy_texts
from training.data.sources.cache import IndexCache, Watch, counted
from training.data.sources.sidecars import (
    MAX_SIDECAR_BYTES,
    SIDECAR_SUFFIXES,
    TextChoice,
    clip_suffixes,
    describe,
    key_and_suffix,
)
from training.data.sources.spec import id_in
from training.data.table import ClipRow, ClipTable, Omitted, build_table

log = logging.getLogger(__name__)

SPLIT = r"(?i)train(ing)?|test(ing)?|val(id|idation)?|dev(elopment)?|eval(uation)?"
WRAPPERS = ("audio", "clips", "data", "sounds", "wav", "wavs")

Found = tuple[str, dict[str, str]]
"""A clip's path, and those of its sidecars by suffix."""


def index_folder(root: Path, choice: TextChoice, cache: IndexCache) -> ClipTable:
    root = root.absolute()

    clips = list(counted(_find_clips(root), root, "files"))

    def build(_: Watch) -> ClipTable:
        if not clips:
            raise InputError(
                f"{root} has no audio, .npy, .tar or .parquet files; shards and tables are not "
                "looked for in subfolders"
            )
        captioned = any(sidecars for _, sidecars in clips)
        # Folders that are splits do no harm to a job that reads no labels.
        is_unlabelled = choice.needs.texts and not captioned
        labels = _labels(root, [path for path, _ in clips], not is_unlabelled)
        if is_unlabelled and not any(labels):
            raise InputError(
                f"the clips in {root} have no captions or labels: put a .txt or .json file beside "
                "each, sort them into a subfolder for each label, or give a table"
            )
        # Such a lone subfolder is `audio/` or the like, and no label.
        if is_unlabelled and len(set(labels)) == 1 and (tables := sorted(root.glob("*.csv"))):
            raise InputError(f"the clips in {root} have no captions: give a table, as {tables[0]}")
        if captioned and (len(set(labels)) < 2 or not all(labels)):
            labels = [""] * len(clips)
        pairs = counted(zip(clips, labels, strict=True), root, "clips", len(clips))
        rows = (_row(clip, label, captioned, choice) for clip, label in pairs)
        return build_table(filter(None, rows), choice.needs.columns)

    # Editing a file leaves its folder's time alone, so each must be looked at.
    files = (file for path, sidecars in clips for file in (path, *sidecars.values()))
    return cache.index(["folder", root, choice, stamp_of_files(files)], build)


def _find_clips(root: Path) -> Iterator[Found]:
    for folder, names in walk(root):
        by_key: dict[str, dict[str, str]] = {}
        for name in names:
            key, suffix = key_and_suffix(name)
            by_key.setdefault(key, {})[suffix] = f"{folder}/{name}"
        for files in by_key.values():
            sidecars = {suffix: files[suffix] for suffix in SIDECAR_SUFFIXES if suffix in files}
            yield from ((files[suffix], sidecars) for suffix in clip_suffixes(files))


def _labels(root: Path, paths: list[str], captioned: bool) -> list[str]:
    """Label each clip by its first subfolder that is neither a split nor just a wrapper."""
    folders = [path[len(str(root)) :].lstrip("/").split("/")[:-1] for path in paths]
    depth = 0
    while True:
        labels = ["".join(parts[depth : depth + 1]) for parts in folders]
        names = sorted({*labels})
        are_splits = all(re.fullmatch(SPLIT, name) for name in names)
        if are_splits and len(names) > 1:
            splits = [str(root.joinpath(*folders[0][:depth], name)) for name in names]
            if not captioned:
                raise InputError(f"{root} holds splits: name one, as in {' or '.join(splits)}")
            warn_of_splits(root, names)
        else:
            is_wrapper = names[0] in (root.name, *WRAPPERS) or are_splits
            if len(names) > 1 or not is_wrapper or len(folders[0]) <= depth + 1:
                return labels
        depth += 1


def warn_of_splits(folder: Path | str, names: Iterable[str]) -> None:
    if len(splits := sorted({name for name in names if re.fullmatch(SPLIT, name)})) > 1:
        log.warning("%s holds the splits %s, and all are used as one", folder, ", ".join(splits))


def _row(clip: Found, label: str, captioned: bool, choice: TextChoice) -> ClipRow | Omitted | None:
    path, sidecars = clip
    try:
        labels = tidy_texts([], [label], needed=choice.needs.texts and not captioned)[1]
        row = ClipRow(id_in(path), path, Path(path).stat().st_size, labels=labels)
        if not captioned:
            return row
        return describe(row, {suffix: _read(file) for suffix, file in sidecars.items()}, choice)
    except AudioError as error:
        return Omitted(f"{path}: {error}")
    except OSError as error:
        return Omitted(f"{error.filename}: {error.strerror}")


def _read(path: str) -> bytes:
    """Read a sidecar, up to one byte more than the limit."""
    with Path(path).open("rb") as file:
        return file.read(min(Path(path).stat().st_size, MAX_SIDECAR_BYTES + 1))
