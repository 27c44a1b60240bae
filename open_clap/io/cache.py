"""Cache folders that keep to a limit, and the one way to tell that a file has changed.

A job holds each entry that it uses, and pruning passes over those, so it never changes a run.
"""

import fcntl
import hashlib
import os
import shutil
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from open_clap.errors import InputError

LIMIT_VARIABLE, DEFAULT_GB = "OPEN_CLAP_CACHE_GB", 50
LEASES, LOCK, PRUNED = ".leases", ".lock", ".pruned"
SECONDS_BETWEEN_PRUNINGS, SHARE_BETWEEN_PRUNINGS = 600, 0.02
EVERYTHING = "*"


class Stamp(NamedTuple):
    """What a file system says of a file. Any change to the file changes this."""

    size: int
    modified: int
    changed: int
    """In nanoseconds, like `modified`. A copy that keeps its times still has a new one."""
    inode: int

    @property
    def is_settled(self) -> bool:
        """Whether its clock has moved on. Until then, the file could change again unseen."""
        tick = 0.02 if self.changed % 10**9 else 2
        return abs(time.time() - self.changed / 1e9) > tick


def stamp(path: Any) -> Stamp | None:
    """Return a file's or a folder's stamp, or None if it is gone."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino % 2**63)


def stamp_of_files(paths: Iterable[Any]) -> str:
    """Hash where files are, and their stamps."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(ascii([path, stamp(path)]).encode())
    return digest.hexdigest()


def name_of(*key: object) -> str:
    """Hash all that an entry depends on into its name."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "open_clap").expanduser()


def cache_folder(name: str, given: str | Path | None = None) -> Path:
    """Return a cache's usual folder, or its subfolder in one that the user has `given`.

    Pruning deletes whatever lies in it, so it is never the user's folder itself.
    """
    own = Path(given, f"open_clap-{name}").expanduser() if given else cache_root() / name
    return own.absolute()


class Cache:
    """A folder of entries. An entry is all the files and folders that are alike up to a dot."""

    def __init__(self, folder: Path) -> None:
        """Nothing is written yet. What this object holds is held for as long as it lives."""
        self.folder, self._added = folder, 0
        self._lease: Path | None = None
        self._held: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_cache, (self.folder,)

    @property
    def limit(self) -> int:
        """In bytes."""
        text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_GB)
        with suppress(OverflowError, ValueError):
            if (limit := int(float(text) * 1e9)) >= 0:
                return limit
        raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, got {text!r}")

    def hold(self, *names: str) -> None:
        """Keep entries from being pruned, and mark them as just used. Do this before using them."""
        if not (self._lease and self._lease.exists()):
            self._lease, self._held = None, set()
        if not (new := {*names} - self._held):
            return
        # Where nothing can be written, this user prunes nothing either.
        with suppress(OSError), self._locked():
            self._lease = self._lease or self._new_lease()
            with self._lease.open("a") as file:
                file.writelines(f"{_entry_of(name)}\n" for name in new)
            self._held |= new
            for name in new:
                with suppress(OSError):
                    os.utime(self.folder / name)

    def note_added(self, size: int) -> None:
        """Count bytes that were just written, and keep to the limit if it is time to look."""
        self._added += size
        latest, limit = stamp(self.folder / PRUNED), self.limit
        is_due = not latest or time.time() - latest.modified / 1e9 > SECONDS_BETWEEN_PRUNINGS
        if is_due or self._added > SHARE_BETWEEN_PRUNINGS * limit:
            self._added = 0
            with suppress(OSError):
                self.prune(limit)

    def size(self) -> int:
        return sum(size for _, size, _ in self._entries().values())

    def prune(self, limit: int) -> None:
        """Delete entries that no job holds, least recently used first, down to `limit` bytes."""
        entries = self._entries()
        excess = sum(size for _, size, _ in entries.values()) - limit
        with self._locked():
            (self.folder / PRUNED).touch()
            held = self._held_by_all()
            for name, (_, size, paths) in sorted(entries.items(), key=lambda pair: pair[1][0]):
                if (excess > 0 or not limit) and held.isdisjoint([name, EVERYTHING]):
                    excess -= size
                    for path in paths:
                        _remove(path)

    def _entries(self) -> dict[str, tuple[int, int, list[Path]]]:
        """List each entry's time of last use, its bytes and its paths."""
        paths = defaultdict(list)
        for path in self.folder.glob("*"):
            if path.name not in (LEASES, LOCK, PRUNED):
                paths[_entry_of(path.name)].append(path)
        return {
            name: (max(map(_modified, some)), sum(map(_bytes_in, some)), some)
            for name, some in paths.items()
        }

    def _new_lease(self) -> Path:
        """Make the file that lists what is held. Its lock ends with this object, or its process."""
        (self.folder / LEASES).mkdir(exist_ok=True)
        path = self.folder / LEASES / uuid4().hex
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return path

    def _held_by_all(self) -> set[str]:
        held: set[str] = set()
        for lease in (self.folder / LEASES).glob("*"):
            with lease.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    held.update(file.read().splitlines())
                else:
                    lease.unlink()
        return held

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / LOCK).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


@cache
def shared_cache(folder: Path) -> Cache:
    """Return the cache of a folder whose entries are to be held until this process ends."""
    return Cache(folder)


@dataclass
class Usage:
    bytes: int


@contextmanager
def counted_bytes(root: Path) -> Iterator[Usage]:
    """Lock a cache on a node's own disk, and yield its count of bytes to read and change."""
    descriptor = os.open(root / "open_clap-usage", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield (usage := Usage(int.from_bytes(os.pread(descriptor, 8, 0))))
        os.pwrite(descriptor, max(usage.bytes, 0).to_bytes(8), 0)
    finally:
        os.close(descriptor)


def _entry_of(name: str) -> str:
    return name.lstrip(".").partition(".")[0]


def _modified(path: Path) -> int:
    return found.modified if (found := stamp(path)) else 0


def _bytes_in(path: Path) -> int:
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    files = (one for one in (path, *inside) if not (one.is_symlink() or one.is_dir()))
    return sum(found.size for found in map(stamp, files) if found)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
