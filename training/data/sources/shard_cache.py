"""Keep remote shards on a node's own disk, within a limit, for all of its ranks and workers.

A shard is one file: the plain tar, then its clip table, then a footer. Any of them can be deleted
at any time, and is then fetched again. A file's time says how long it is to stay.
"""

import fcntl
import hashlib
import io
import os
import shutil
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, Self

from open_clap.errors import InputError
from open_clap.io.atomic import naming_write_errors
from open_clap.io.cache import cache_folder, cache_root, counted_bytes, name_of
from open_clap.io.claims import locked_and_removed
from open_clap.io.connections import RemoteError, version_of
from open_clap.io.folders import local_scratch
from open_clap.io.remote import CHUNK_BYTES, RemoteFile, fetch
from open_clap.io.urls import redacted
from training.data.sources.formats.compressed import CutOffError, DamageError, decompressed
from training.data.table import ClipTable, read_table
from training.settings.data import DataConfig

FOLDER_VARIABLE = "OPEN_CLAP_DOWNLOAD_CACHE"
# The tar's bytes, the checksum of all before the footer, the server's version, and when that held.
FOOTER = struct.Struct("<QI8sd")
NO_VERSION = bytes(8)
DAY = 24 * 3600

Index = Callable[[Path, bool], ClipTable]
"""Makes the table of a tar file, which is known to have arrived whole or is not."""


class Shard(NamedTuple):
    table: ClipTable
    checksum: int
    version: bytes


class NoRoomError(Exception):
    """All of the cache is taken by downloads that are under way."""


def shard_cache_root(given: str | None) -> Path:
    if named := given or os.environ.get(FOLDER_VARIABLE):
        return cache_folder("shards", named)
    scratch = local_scratch()
    return (
        scratch / f"open_clap-shards-{os.getuid()}"
        if scratch
        else cache_root().with_name("open_clap-shards")
    )


@dataclass(frozen=True)
class ShardCache:
    folder: Path
    limit: int
    """In bytes."""
    timeout: float = 60
    since: float = 0
    """When the job began. A shard from before then is checked against the server."""

    @classmethod
    def create(cls, config: DataConfig) -> Self:
        limit = min(int(config.download_cache_gb * 1e9), 2**63)
        return cls(shard_cache_root(config.download_cache), limit, config.read_timeout, time.time())

    def path_of(self, url: str, reading: object) -> Path:
        return self.folder / f"{name_of(url, reading)}.shard"

    def open(self, url: str, path: Path, index: Index, patience: float = 0) -> Shard:
        """Return a shard's table. Of all the processes that ask for it, one fetches it.

        Args:
            patience: the seconds for which an outage is waited for, beyond the usual retries.
        """
        with naming_write_errors(f"cannot keep shards in {self.folder} (see --download-cache)"):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.folder.stat().st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            # With a lock that shards share, a download that stalls would hold up others.
            with locked_and_removed(self.folder / "locks" / path.stem):
                while not (found := self._current(url, path)):
                    try:
                        save = partial(self._save, url, path, index)
                        return fetch(url, self.timeout, save, patience)
                    except NoRoomError:
                        time.sleep(0.05 + int.from_bytes(os.urandom(1)) / 1000)
                return found

    def read(self, path: Path, shard: Shard, offset: int, size: int) -> bytes | None:
        """Read a clip, unless that copy of its shard is gone."""
        with suppress(OSError, struct.error), path.open("rb", buffering=0) as file:
            if _footer(file)[1] == shard.checksum:
                os.utime(file.fileno())
                return os.pread(file.fileno(), size, offset)
        return None

    def mark(self, path: Path, seconds: float) -> None:
        """Date a shard ahead to keep it, or back to have it deleted first."""
        with suppress(OSError):
            os.utime(path, (time.time() + seconds,) * 2)

    def size(self) -> int:
        return sum(size for _, size, _ in self._files())

    def prune(self) -> None:
        """Delete all that no job has read in the last minute."""
        with counted_bytes(self.folder) as usage:
            usage.bytes = self._evict(0, time.time() - 60)

    def _current(self, url: str, path: Path) -> Shard | None:
        with suppress(OSError, ValueError, struct.error), path.open("r+b", buffering=0) as file:
            tar_bytes, checksum, version, checked = _footer(file)
            end = file.seek(-FOOTER.size, os.SEEK_END)
            if checked < self.since:
                if version == NO_VERSION or version != _short(version_of(url, self.timeout)):
                    return None
                if _checksum(file, end) != checksum:
                    return None
                os.pwrite(
                    file.fileno(), FOOTER.pack(tar_bytes, checksum, version, time.time()), end
                )
            table = read_table(os.pread(file.fileno(), end - tar_bytes, tar_bytes))
            return Shard(table, checksum, version)
        return None

    def _save(self, url: str, path: Path, index: Index, remote: RemoteFile) -> Shard:
        unfinished, reserved, checksum = path.with_suffix(".partial"), 0, 0

        def reserve(size: int) -> None:
            nonlocal reserved
            if size > reserved:
                self._reserve(file, size - reserved, url)
                reserved = size

        def write(block: bytes) -> None:
            nonlocal checksum
            reserve(file.tell() + len(block))
            file.write(block)
            checksum = zlib.crc32(block, checksum)

        # Under the folder's lock, or it could be taken for what a killed job has left.
        with counted_bytes(self.folder):
            path.unlink(missing_ok=True)
            file = unfinished.open("w+b")
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            source = decompressed(io.BufferedReader(remote, CHUNK_BYTES), redacted(url), self.limit)
            reserve(remote.size or 0)
            try:
                for block in iter(partial(source.read1, CHUNK_BYTES), b""):
                    write(block)
            except DamageError as error:
                if remote.size is None:
                    raise RemoteError(f"what came is not a whole file ({error})") from error
                # Only what comes before a cut is sound.
                if not isinstance(error, CutOffError):
                    raise RemoteError(str(error), final=True) from error
            tar_bytes = file.truncate()
            table, reserved = index(unfinished, remote.size is not None), tar_bytes
            table.write(stored := io.BytesIO())
            write(stored.getvalue())
            version = _short(remote.version if remote.has_version else None)
            reserve(file.tell() + FOOTER.size)
            file.write(FOOTER.pack(tar_bytes, checksum, version, time.time()))
            file.flush()
            # Or a count that is under way could miss it under both names.
            with counted_bytes(self.folder):
                unfinished.replace(path)
            return Shard(table, checksum, version)
        finally:
            unfinished.unlink(missing_ok=True)
            file.close()

    def _reserve(self, file: IO[bytes], more: int, url: str) -> None:
        """Make a file longer, at the cost of the shards that were used longest ago."""
        size = os.fstat(file.fileno()).st_size + more
        # The count is too high once files are deleted in other ways, and is then made anew.
        with counted_bytes(self.folder) as usage:
            # Checkpoints may go to the same disk.
            limit = min(self.limit, (usage.bytes + shutil.disk_usage(self.folder).free) // 2)
            if size > limit:
                raise InputError(
                    f"{redacted(url)} does not fit in {limit / 1e9:.3g} GB: raise "
                    "--download-cache-gb, or name a larger disk with --download-cache"
                )
            if usage.bytes + more > limit:
                usage.bytes = self._evict(limit - more)
            if usage.bytes + more > limit:
                raise NoRoomError
            usage.bytes += more
            os.ftruncate(file.fileno(), size)

    def _evict(self, limit: int, before: float = float("inf")) -> int:
        """Delete shards, oldest first, down to `limit` bytes. Return the bytes that are left."""
        files = sorted(self._files())
        total = sum(size for _, size, _ in files)
        for used, size, path in files:
            if total <= limit or used > before:
                break
            with suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                total -= size
        return total

    def _files(self) -> list[tuple[float, int, Path]]:
        found = []
        for path in self.folder.glob("*.*"):
            with suppress(FileNotFoundError):
                found.append(((status := path.stat()).st_mtime, status.st_size, path))
        return found


def _footer(file: IO[bytes]) -> tuple[int, int, bytes, float]:
    end = os.fstat(file.fileno()).st_size - FOOTER.size
    return FOOTER.unpack(os.pread(file.fileno(), FOOTER.size, end))


def _checksum(file: IO[bytes], end: int) -> int:
    checksum = 0
    for at in range(0, end, CHUNK_BYTES):
        checksum = zlib.crc32(os.pread(file.fileno(), min(CHUNK_BYTES, end - at), at), checksum)
    return checksum


def _short(version: str | None) -> bytes:
    return hashlib.sha256(version.encode()).digest()[:8] if version else NO_VERSION
