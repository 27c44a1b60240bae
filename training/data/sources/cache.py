"""Keep clip tables between runs, away from the data, whose folder may be read-only."""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any, Self

from open_clap.errors import InputError
from open_clap.io.atomic import partial_path, publish, write_text
from open_clap.io.cache import Cache, cache_folder, name_of, shared_cache, stamp
from open_clap.io.claims import locked
from open_clap.io.remote import download
from training.data.sources.spec import local_or_remote
from training.data.table import ClipTable, read_table
from training.settings.data import DataConfig

# Smaller tables and folders are quick to read again, which notices every change.
MIN_CLIPS_KEPT = 50_000
MAX_FOLDERS_WATCHED, FILES_SAMPLED = 20_000, 1000
# Raise this when the same files come to be read as other clips, or the table's columns change.
READERS_VERSION = 4

Watch = Callable[[str | Path], None]
"""Names a file or folder whose change makes the table stale. Call it before reading that."""


@dataclass(frozen=True)
class IndexCache:
    """Holds clip tables, and the files that they point into: downloads, and unpacked audio."""

    folder: Path
    workers: int = 0
    """Processes that index shards."""
    refresh: bool = False
    """Whether even large tables and folders are read again."""
    timeout: float = 60
    """The longest wait for the next bytes of a download."""
    since: float = field(default_factory=time.time)
    """When the job began."""

    @classmethod
    def create(cls, config: DataConfig, workers: int, refresh: bool = False) -> Self:
        return cls(
            cache_folder("index", config.index_folder), workers, refresh, config.read_timeout
        )

    @property
    def entries(self) -> Cache:
        return shared_cache(self.folder)

    def download(self, location: str, check: Callable[[Path, bool], None] | None = None) -> Path:
        return download(location, self.entries, self.timeout, self.since, check)

    def local(self, location: str) -> Path:
        """Return the path of a file on disk, or of a remote one's copy."""
        place = local_or_remote(location)
        return self.download(place) if isinstance(place, str) else place

    def entry(self, *key: object) -> Path:
        """Return the place of an entry, which is not pruned while this process lives."""
        self.entries.hold(name := name_of(READERS_VERSION, *key))
        return self.folder / name

    def index(
        self,
        key: object,
        build: Callable[[Watch], ClipTable],
        least_kept: int | None = None,
        mapped: bool = True,
    ) -> ClipTable:
        """Return the table that `key` names. Of all the processes that ask for it, one builds it.

        Args:
            least_kept: a table of fewer clips is built again by each job. Give 0 if what `build`
                watches shows every change.
        """
        note = self.entry(key).with_suffix(".json")
        before, least = stamp(note), MIN_CLIPS_KEPT if least_kept is None else least_kept

        def if_current() -> ClipTable | None:
            with suppress(LookupError, OSError, TypeError, ValueError):
                about = json.loads(note.read_bytes())
                is_kept = not least or (about["clips"] >= least and not self.refresh)
                if is_kept or stamp(note) != before:
                    return self._if_fresh(about, mapped)
            return None

        # First without the lock, under which a job's ranks would check a large table in turn.
        if (kept := if_current()) is not None:
            return kept
        with self.locked(note):
            if (kept := if_current()) is not None:
                return kept
            watched: dict[str, object] = {}

            def watch(one: str | Path) -> None:
                has_room = not least or len(watched) < MAX_FOLDERS_WATCHED or self._entry_of(one)
                if str(one) not in watched and has_room:
                    watched[str(one)] = stamp(one)

            table = build(watch)
            path, checksum = self._publish(table, partial_path(note.with_suffix(".arrow")))
            about = {"table": path.name, "checksum": checksum, "clips": len(table)}
            write_text(note, json.dumps({**about, "watched": watched}))
            self.entries.hold(*filter(None, map(self._entry_of, watched)))
            self.entries.note_added(path.stat().st_size)
            return read_table(path, mapped)

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """Hold an entry's lock. Waiting here, unlike in a collective, has no time limit."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(path.with_suffix(".lock")):
                yield
        except OSError as error:
            raise InputError(
                f"cannot write to {self.folder} ({error}): choose another --index-folder"
            ) from error

    def _publish(self, table: ClipTable, written: Path) -> tuple[Path, str]:
        """Name a table's file by its content, so that one which another job has mapped stays."""
        table.write(written)
        checksum = _checksum(written)
        path = self.entry(table.fingerprint, checksum).with_suffix(".arrow")
        with self.locked(path):
            if path.exists() and _checksum(path) == checksum:
                written.unlink()
            else:
                written.replace(partial_path(path))
                publish(path)
        return path, checksum

    def _if_fresh(self, about: dict[str, Any], mapped: bool) -> ClipTable | None:
        path, watched = self.folder / about["table"], about["watched"]
        self.entries.hold(path.name, *filter(None, map(self._entry_of, watched)))
        if any(stamp(one) != (then and tuple(then)) for one, then in watched.items()):
            return None
        if _checksum(path) != about["checksum"]:
            return None
        table = read_table(path, mapped)
        return table if _has_its_files(table) else None

    def _entry_of(self, path: str | Path) -> str:
        """Name the entry that a file lies in; empty if it is not in this cache."""
        folder = f"{self.folder}/"
        return str(path)[len(folder) :].partition("/")[0] if str(path).startswith(folder) else ""


def _has_its_files(table: ClipTable) -> bool:
    """Look whether files spread over a table still have their sizes. All would take too long."""
    clips = range(0, len(table), ceil(len(table) / FILES_SAMPLED) or 1)
    loose = (table.row(clip) for clip in clips if not table.arrow["offset"][clip].is_valid)
    return all((now := stamp(row.file)) and now.size == row.size for row in loose)


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        return f"{checksum:08x}-{file.tell()}"


def counted(items: Iterable | None, name: object, unit: str, total: int | None = None) -> Any:
    """Show a count while something is indexed, once that takes a while."""
    from tqdm import tqdm

    options: dict = {"delay": 5, "mininterval": 1 if os.isatty(2) else 60, "leave": False}
    return tqdm(items, f"Indexing {name}", total, unit=f" {unit}", unit_scale=True, **options)
