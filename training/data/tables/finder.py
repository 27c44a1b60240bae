"""Find the audio that a row names: by its path, or by its id among files or in shards."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

from open_clap.errors import AudioError
from open_clap.folders import walk
from training.data.sources.cache import IndexCache, Watch
from training.data.sources.index import Entry
from training.data.sources.locations import (
    CLIP_SUFFIXES,
    id_in,
    shards_in,
    split_suffix,
    without_clip_suffix,
)
from training.data.sources.shards import index_shards


class Finder:
    """Finds the audio that a table's rows name. Its entries have no texts yet."""

    def __init__(self, root: Path, cache: IndexCache, watch: Watch) -> None:
        self.root, self._cache, self._watch = root, cache, watch
        self._prefix = f"{root}/"

    def by_path(self, name: str) -> Entry | None:
        for spelling in _spellings(name):
            if spelling.startswith("~/"):
                spelling = str(Path(spelling).expanduser())
            path = spelling if spelling.startswith("/") else self._prefix + spelling
            path = path.replace("/./", "/").replace("//", "/")
            try:
                return Entry(id_in(path), path, os.stat(path).st_size)  # noqa: PTH116
            except PermissionError as error:
                raise AudioError(f"cannot reach {path}: {error.strerror}") from error
            except (OSError, ValueError):
                # A hole may be filled later. Other folders go unwatched: runs may be written there.
                self._watch(path.rpartition("/")[0])
        return None

    def by_id(self, name: str) -> Entry | None:
        """Find a file by its id. Of several, take the one whose path ends most like the name."""
        found = self._entries.get(normalize("NFC", id_in(name)), [])
        tail = "/" + name.replace("\\", "/").removeprefix("./")
        if "/" in tail[1:]:
            stem = without_clip_suffix(tail.strip())
            found = [e for e in found if e.member or split_suffix(e.file)[0].endswith(stem)]
        found = [one for one in found if f"/{one.member or one.file}".endswith(tail)] or found
        if len(found) > 1:
            first, second = (f"{one.file} {one.member}".strip() for one in found[:2])
            raise AudioError(f"{name} could be {first} or {second}: narrow --audio-root")
        if found and not found[0].member:
            return self.by_path(found[0].file)
        return found[0] if found else None

    @cached_property
    def _entries(self) -> dict[str, list[Entry]]:
        entries: dict[str, list[Entry]] = {}
        for entry in list(self._files()) or self._members():
            for name in {entry.id, id_in(entry.member or entry.file)}:
                entries.setdefault(normalize("NFC", name), []).append(entry)
        return entries

    def _files(self) -> Iterator[Entry]:
        for folder, names in walk(self.root) if self.root.is_dir() else ():
            self._watch(folder)
            for name in names:
                if split_suffix(name)[1] in CLIP_SUFFIXES:
                    yield Entry(id_in(name), f"{folder}/{name}", 0)

    def _members(self) -> Iterator[Entry]:
        if shards := shards_in(str(self.root)):
            for shard in shards:
                self._watch(shard)
            yield from index_shards(shards, None, self._cache, audio_only=True).entries()


def _spellings(name: str) -> Iterator[str]:
    """List the ways in which a path may be meant.

    As written first, since a name can really hold a backslash or begin with a space.
    """
    yield name
    tidy = name.strip().replace("\\", "/")
    # macOS stores an accent as a letter and a mark.
    others = [
        tidy,
        name.replace("\\", "/"),
        f" {tidy}",
        normalize("NFC", tidy),
        normalize("NFD", tidy),
    ]
    yield from (other for other in dict.fromkeys(others) if other != name)
