"""Keep indexes between runs, away from the data, whose folder may be read-only."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from open_clap.atomic import partial_path, publish
from open_clap.errors import InputError
from open_clap.folders import cache_folder
from open_clap.remote.files import download
from training.data.sources.index import Index, read_index
from training.data.sources.locations import local_or_remote, stamp
from training.settings.data import DataConfig

# Smaller tables and folders are quick to read again, which notices every change.
MIN_CLIPS_KEPT = 50_000
MAX_FOLDERS_WATCHED = 20_000
CHECKSUM = ".crc32"
# Raise this when the same files come to be read as other clips or texts.
READERS_VERSION = 2

Watch = Callable[[str | Path], None]
"""Names a file or folder whose change makes the index stale. Call it before reading that."""


@dataclass(frozen=True)
class IndexCache:
    folder: Path
    workers: int = 0
    """Processes that index shards."""
    refresh: bool = False
    """Whether even large tables and folders are read again."""
    timeout: float = 60
    """The longest wait for the next bytes of a download."""

    @classmethod
    def create(cls, config: DataConfig, workers: int, refresh: bool = False) -> Self:
        path = Path(config.index_folder or cache_folder("index")).expanduser().absolute()
        return cls(path, workers, refresh, config.read_timeout)

    def download(self, location: str, check: Callable[[Path, bool], None] | None = None) -> Path:
        return download(location, self.folder / "downloads", self.timeout, check, self.refresh)

    def local(self, location: str) -> Path:
        """Return the path of a file on disk, or of a remote one's copy."""
        place = local_or_remote(location)
        return self.download(place) if isinstance(place, str) else place

    def path(self, key: object, suffix: str) -> Path:
        digest = hashlib.sha256(json.dumps(key, default=str).encode())
        return self.folder / (digest.hexdigest()[:32] + suffix)

    def index(
        self, key: object, build: Callable[[Watch], Index], exact: bool = False, mapped: bool = True
    ) -> Index:
        """The index that `key` names. Of all the processes that ask for it, one builds it.

        Args:
            exact: whether what `build` watches shows every change.
        """
        path = self.path([READERS_VERSION, key], ".arrow")
        before = stamp(path)

        def if_current() -> Index | None:
            if not (kept := _if_readable(path, mapped)):
                return None
            large = kept.clips >= MIN_CLIPS_KEPT and not self.refresh
            trusted = exact or large or stamp(path) != before
            fresh = trusted and all(stamp(one) == then for one, then in kept.notes["watched"])
            return kept if fresh else None

        # First without the lock, under which a job's ranks would check a large index in turn.
        if kept := if_current():
            return kept
        with self.locked(path):
            if kept := if_current():
                return kept
            watched: dict[str, list[int] | None] = {}

            def watch(one: str | Path) -> None:
                if str(one) not in watched and (exact or len(watched) < MAX_FOLDERS_WATCHED):
                    watched[str(one)] = stamp(one)

            build(watch).write(partial_path(path), {"watched": list(watched.items())})
            path.with_suffix(CHECKSUM).write_text(_checksum(partial_path(path)))
            publish(path)
            return read_index(path, mapped)

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """Hold an index's lock. Waiting here, unlike in a collective, has no time limit."""
        from filelock import FileLock

        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                yield
        except OSError as error:
            raise InputError(
                f"cannot write to {self.folder} ({error}): choose another --index-folder"
            ) from error


def _if_readable(path: Path, mapped: bool) -> Index | None:
    """Read an index, or return None if it is damaged.

    A newer release's raises, to be left alone.
    """
    try:
        index, noted = read_index(path, mapped), path.with_suffix(CHECKSUM)
        return index if noted.read_text() == _checksum(path) else None
    except InputError as error:
        raise InputError(f"{error}, or choose another --index-folder") from error
    except (LookupError, OSError, TypeError, ValueError):
        return None


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def counted(items: Iterable | None, name: object, unit: str, total: int | None = None) -> Any:
    """Show a count while something is indexed, once that takes a while."""
    from tqdm import tqdm

    options: dict = {"delay": 5, "mininterval": 1 if os.isatty(2) else 60, "leave": False}
    return tqdm(items, f"Indexing {name}", total, unit=f" {unit}", unit_scale=True, **options)
