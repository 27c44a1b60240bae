"""Find the audio that a row names, holds itself, or has a command make."""

import hashlib
import operator
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import IO, Any
from unicodedata import normalize
from urllib.parse import unquote

import numpy as np

from open_clap.audio.encode import encode_losslessly
from open_clap.audio.frames import MIN_RATE
from open_clap.errors import AudioError, InputError
from open_clap.io.atomic import partial_path, publish_if_changed
from open_clap.io.connections import RemoteError
from open_clap.io.folders import walk
from open_clap.io.remote import AbsentError, RemoteFile
from open_clap.io.urls import is_url, within
from training.data.source import Needs, split_suffix
from training.data.sources.cache import IndexCache, Watch
from training.data.sources.formats.toolkits import Command
from training.data.sources.remote import download_shards
from training.data.sources.shards import index_shards
from training.data.sources.sidecars import TextChoice
from training.data.sources.spec import (
    CLIP_SUFFIXES,
    RARER_SUFFIXES,
    id_in,
    shards_in,
    without_clip_suffix,
)
from training.data.table import ClipRow

# ---- Find the audio that a row names: by its path, or by its id among files or in shards.

SHARDS_REMEMBERED = 256
IN_SHARD = "#"
"""Joins a shard's path and a member's name."""
ABSOLUTE = r"[/\\]|[A-Za-z]:[/\\]"
# How Label Studio names a file that it serves. It puts a code before the name of an upload.
LABEL_STUDIO = r"/data/(?:local-files/\?d=|upload/\d+/)((?:[0-9a-f]{8}-)?(.+))"
AUDIO_ALONE = TextChoice(needs=Needs(texts=False))


class Finder:
    """Finds the audio that a table's rows name. Its entries have no texts yet."""

    def __init__(self, root: Path | str, cache: IndexCache, watch: Watch) -> None:
        """`root` is a folder or shards, on disk or, as text, behind a URL."""
        self.root, self._cache, self._watch = root, cache, watch
        self._prefix = f"{root}/"
        self._claims: dict[str, str] = {}
        """The path on another machine that each file was taken for."""
        self._downloaded = lru_cache(SHARDS_REMEMBERED)(self._download)
        self._listing = threading.Lock()
        self._in_shard = lru_cache(SHARDS_REMEMBERED)(self._list_shard)

    def by_path(self, name: str) -> ClipRow | None:
        if "://" in name and is_url(name.strip()):
            return self._downloaded(name.strip())
        if isinstance(self.root, str):
            return self._downloaded(within(self.root, name.strip().replace("\\", "/")))
        shard, in_shard, member = name.partition(f".tar{IN_SHARD}")
        if in_shard and (found := self._in_shard(f"{shard}.tar").get(member)):
            if len(found) > 1:
                raise AudioError(f"{shard}.tar has more than one {member}")
            return found[0]
        return self._on_disk(name) or next(filter(None, map(self._on_disk, _spellings(name))), None)

    def by_id(self, name: str, fits: Callable[[str], bool] | None = None) -> ClipRow | None:
        """Find a file by its id. Of several, take the one whose path ends most like the name.

        Args:
            fits: says whether a file with that id may be the one.
        """
        with self._listing:
            found = self._entries.get(normalize("NFC", id_in(name)), [])
        found = [one for one in found if not fits or one.member or fits(one.file)]
        tail = "/" + name.strip().replace("\\", "/").removeprefix("./")
        stem = normalize("NFC", without_clip_suffix(tail))
        if is_foreign := bool(re.match(ABSOLUTE, name.strip())):
            fitting = [e for e in found if e.member or stem.endswith(self._below_root(e))]
            longest = max((len(self._below_root(e)) for e in fitting), default=0)
            found = [e for e in fitting if e.member or len(self._below_root(e)) == longest]
        elif "/" in tail[1:]:
            found = [e for e in found if e.member or self._stem(e).endswith(stem)]
        found = [one for one in found if f"/{one.member or one.file}".endswith(tail)] or found
        found = [one for one in found if tail.endswith(split_suffix(one.file)[1])] or found
        found = [one for one in found if split_suffix(one.file)[1] not in RARER_SUFFIXES] or found
        if len(found) > 1:
            first, second = (f"{one.file} {one.member}".strip() for one in found[:2])
            raise AudioError(f"{name} could be {first} or {second}: narrow --audio-root")
        if not found or found[0].member:
            return next(iter(found), None)
        if is_foreign and (other := self._claims.setdefault(found[0].file, stem)) != stem:
            raise InputError(
                f"{other[1:]} and {stem[1:]} would both be {found[0].file}: give --audio-root the "
                "folder that holds both"
            )
        return self._on_disk(found[0].file)

    def _on_disk(self, name: str) -> ClipRow | None:
        if name.startswith("~/"):
            name = str(Path(name).expanduser())
        path = name if name.startswith("/") else self._prefix + name
        path = path.replace("/./", "/").replace("//", "/")
        try:
            return ClipRow(id_in(path), path, os.stat(path).st_size)  # noqa: PTH116
        except PermissionError as error:
            raise AudioError(f"cannot reach {path}: {error.strerror}") from error
        except (OSError, ValueError):
            # A hole may be filled later. Other folders go unwatched: runs may be written there.
            self._watch(path.rpartition("/")[0])
        return None

    def _list_shard(self, name: str) -> dict[str, list[ClipRow]]:
        members: dict[str, list[ClipRow]] = {}
        if shard := self._on_disk(name):
            self._watch(shard.file)
            for entry in index_shards([Path(shard.file)], AUDIO_ALONE, self._cache):
                members.setdefault(entry.member, []).append(entry)
        return members

    def _download(self, url: str) -> ClipRow | None:
        try:
            path = self._cache.download(url)
        except AbsentError:
            return None
        self._watch(path)
        return ClipRow(id_in(path.name), str(path), path.stat().st_size)

    def _stem(self, entry: ClipRow) -> str:
        return normalize("NFC", split_suffix(entry.file)[0])

    def _below_root(self, entry: ClipRow) -> str:
        return self._stem(entry).removeprefix(normalize("NFC", str(self.root)))

    @cached_property
    def _entries(self) -> dict[str, list[ClipRow]]:
        entries: dict[str, list[ClipRow]] = {}
        for entry in list(self._files()) or self._members():
            for name in {entry.id, id_in(entry.member or entry.file)}:
                entries.setdefault(normalize("NFC", name), []).append(entry)
        return entries

    def _files(self) -> Iterator[ClipRow]:
        for folder, names in walk(self.root) if os.path.isdir(self.root) else ():  # noqa: PTH112
            self._watch(folder)
            for name in names:
                if split_suffix(name)[1] in CLIP_SUFFIXES:
                    yield ClipRow(id_in(name), f"{folder}/{name}", 0)

    def _members(self) -> Iterator[ClipRow]:
        root, cache = self.root, self._cache
        if (
            shards := download_shards(root, cache)
            if isinstance(root, str)
            else shards_in(str(root))
        ):
            for shard in shards:
                self._watch(shard)
            yield from index_shards(shards, AUDIO_ALONE, cache)


def _spellings(name: str) -> Iterator[str]:
    """List the other ways in which a path may be meant.

    They come second, since a name can really hold a backslash or begin with a space.
    """
    tidy = name.strip().replace("\\", "/")
    # macOS stores an accent as a letter and a mark.
    others = [
        tidy,
        name.replace("\\", "/"),
        f" {tidy}",
        normalize("NFC", tidy),
        normalize("NFD", tidy),
    ]
    if served := re.fullmatch(LABEL_STUDIO, tidy):
        others += [unquote(served[1]), unquote(served[2])]
    yield from (other for other in dict.fromkeys(others) if other != name)


class Origins:
    """Tells apart the recordings that label files name alike, by the folders that they came from.

    `labels/north/1.txt` is about `audio/north/1.wav`, and never about `audio/south/1.wav` if other
    labels come from a folder named `south`.
    """

    def __init__(self, origins: Iterable[str], root: Path | str | None) -> None:
        """Each origin is a recording's path as a table gives it, or else a label file's own."""
        folders = {_folders(origin) for origin in origins}
        self._tails = {some[:depth] for some in folders for depth in range(len(some) + 1)}
        self._root, ends = root, _folders(f"{root}/")
        self._is_narrowed = any(some[-len(ends) :] == ends for some in folders)

    def find(self, finder: Finder, name: str, origin: str) -> ClipRow | None:
        if self._is_recording(origin) and not self._is_outside(origin):
            return finder.by_path(origin)
        own = _folders(origin)

        def fits(file: str) -> bool:
            folders = _folders(file)
            shared = len([*takewhile(bool, map(operator.eq, folders, own))])
            return shared == len(folders) or folders[: shared + 1] not in self._tails

        def is_close(file: str) -> bool:
            return fits(file) and _folders(file)[:1] == own[:1]

        return finder.by_id(name, is_close) or finder.by_id(name, fits)

    def is_passed_over(self, origin: str) -> bool:
        """Whether `--audio-root` picks other recordings of the table, so this one is not absent."""
        return self._is_narrowed and self._is_recording(origin) and self._is_outside(origin)

    def _is_recording(self, origin: str) -> bool:
        is_audio = origin.startswith("/") and split_suffix(origin)[1] in CLIP_SUFFIXES
        return is_audio and os.path.isfile(origin)  # noqa: PTH113

    def _is_outside(self, origin: str) -> bool:
        return bool(self._root) and not origin.startswith(f"{self._root}/")


def _folders(path: str) -> tuple[str, ...]:
    """List the folders of a file's path, the nearest first."""
    return tuple(re.split(r"[/\\]+", path)[-2::-1])


# ---- Audio that a table holds itself, or has a command make.
# Parquet can only be read a row group at a time, so the clips are copied to one flat file.

MAX_CHANNELS = 8


class EmbeddedAudio:
    def __init__(self, path: Path, stack: ExitStack, run_commands: bool, timeout: float) -> None:
        self._path, self._stack = path, stack
        self._run_commands, self._timeout = run_commands, timeout
        self._file: IO[bytes] | None = None
        self._entries: dict[bytes | Command, ClipRow] = {}

    @property
    def used(self) -> bool:
        return self._file is not None

    def add(self, cell: Any, where: str) -> ClipRow | None:
        """Keep a cell's audio, if it has any. Rows with the same bytes get the same entry."""
        if isinstance(cell, Command):
            if cell not in self._entries:
                self._entries[cell] = self._kept(self._output(cell), "", where)
            return self._entries[cell]
        content, name = cell, ""
        if isinstance(cell, dict):
            content, name = cell.get("bytes"), cell.get("path") or ""
            if cell.get("array") is not None:
                suffix, content = _encoded(cell["array"], cell.get("sampling_rate"))
                name = name and id_in(name) + suffix
        return self._kept(content, name, where) if isinstance(content, bytes) else None

    def _kept(self, content: bytes, name: str, where: str) -> ClipRow:
        digest = hashlib.sha256(content).digest()
        if digest not in self._entries:
            file = self._file = self._file or self._stack.enter_context(self._written())
            clip = id_in(name) if name else digest.hex()[:16]
            self._entries[digest] = ClipRow(
                clip, str(self._path), len(content), file.tell(), name or where
            )
            file.write(content)
        return self._entries[digest]

    def _output(self, command: Command) -> bytes:
        if not self._run_commands:
            raise AudioError("gets its audio from a shell command, which needs --run-commands")
        try:
            with RemoteFile(f"pipe:{command.text}", self._timeout) as file:
                return file.readall()
        except RemoteError as error:
            raise AudioError(f"has a command that failed: {error}") from error

    @contextmanager
    def _written(self) -> Iterator[IO[bytes]]:
        try:
            self._path.parent.mkdir(exist_ok=True)
            with partial_path(self._path).open("wb") as file:
                yield file
            publish_if_changed(self._path)
        finally:
            partial_path(self._path).unlink(missing_ok=True)


def _encoded(array: Any, rate: Any) -> tuple[str, bytes]:
    """Make a file of the samples that `datasets` leaves in a cell once it has decoded it."""
    try:
        samples, rate = np.atleast_2d(np.asarray(array, np.float32)), int(float(rate))
    except (TypeError, ValueError) as error:
        raise AudioError("has an array or a sampling_rate that is not numbers") from error
    samples = samples.T if len(samples) <= MAX_CHANNELS else samples
    if samples.ndim > 2 or not samples.size or samples.shape[1] > MAX_CHANNELS or rate < MIN_RATE:
        raise AudioError(f"has an array of the shape {samples.shape} at {rate} Hz")
    return encode_losslessly(samples, rate)
