"""The store of computed work: bytes by key, for any number of processes and machines at once.

A process writes segments of its own, each of which appears whole and never changes. Nothing is
locked or mapped while it is read, so it is safe on NFS. A value that fails its checksum is absent.
"""

import hashlib
import logging
import os
import zlib
from contextlib import suppress
from time import monotonic
from typing import Any
from uuid import uuid4

import numpy as np

from open_clap.errors import InputError
from open_clap.io.atomic import new_file, writing_to
from open_clap.io.cache import Cache

log = logging.getLogger(__name__)

KEY_BYTES = 16
# A segment is its values, one of these for each, and their count in 8 bytes.
RECORD = np.dtype([("key", "<u8", 2), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u4")])
# A job that is killed loses a twentieth of its time so far, within these limits.
LEAST_SECONDS, MOST_SECONDS, SHARE_AT_RISK = 0.5, 60, 0.05
MOST_BYTES = 1 << 24


def key_of(*parts: Any) -> bytes:
    """Hash buffers, such as bytes and contiguous arrays, into a key."""
    digest = hashlib.sha256()
    for view in (memoryview(part) for part in parts):
        digest.update(f"{view.format}{view.shape}".encode())
        digest.update(view)
    return digest.digest()[:KEY_BYTES]


class Store:
    """The values that one function has given, which `name` stands for.

    `get` sees the segments that were there at the latest `refresh`, and no later ones. So what a
    job computes does not depend on how far its other ranks have got.
    """

    def __init__(self, cache: Cache, name: str) -> None:
        self._cache, self._name = cache, name
        self._segments: list[str] = []
        self._records, self._owners = np.empty(0, RECORD), np.empty(0, np.uint32)
        self._heads = np.empty(0, np.uint64)
        """The first half of each record's key, by which they are sorted."""
        self._held: set[int] = set()
        self._pending: dict[bytes, bytes] = {}
        self._pending_bytes, self._can_write = 0, True
        self._opened = self._flushed = monotonic()
        self.refresh()

    def get(self, key: bytes) -> bytes | None:
        head = np.uint64(int.from_bytes(key[:8], "little"))
        place = self._heads.searchsorted(head)
        while place < len(self._heads) and self._heads[place] == head:
            _, offset, size, checksum = self._records[place].item()
            value = self._read(int(self._owners[place]), offset, size)
            if value is not None and zlib.crc32(value, zlib.crc32(key)) == checksum:
                return value
            place += 1
        return None

    def put(self, key: bytes, value: bytes) -> None:
        """Keep a value. It is written within a minute while more come, and by `flush`."""
        self._pending[key] = value
        self._pending_bytes += len(value) + RECORD.itemsize
        now = monotonic()
        wait = min(max(SHARE_AT_RISK * (now - self._opened), LEAST_SECONDS), MOST_SECONDS)
        if self._pending_bytes > MOST_BYTES or now - self._flushed > wait:
            self.flush()

    def flush(self) -> None:
        """Write a segment. If that fails, warn once, and go on without keeping anything."""
        pending, size = self._pending, self._pending_bytes
        self._pending, self._pending_bytes, self._flushed = {}, 0, monotonic()
        if not (pending and self._can_write):
            return
        records = np.empty(len(pending), RECORD)
        records["key"] = np.frombuffer(b"".join(pending), "<u8").reshape(-1, 2)
        records["size"] = [*map(len, pending.values())]
        records["offset"] = records["size"].cumsum() - records["size"]
        records["checksum"] = [zlib.crc32(one, zlib.crc32(key)) for key, one in pending.items()]
        folder, segment = self._cache.folder, f"{self._name}-{uuid4().hex}"
        # Held only while it is written, so that a long job too keeps to the limit.
        writer = Cache(folder)
        writer.hold(segment)
        try:
            with writing_to(folder), new_file(folder / segment) as path, path.open("wb") as file:
                file.writelines([*pending.values(), records.tobytes(), len(records).to_bytes(8)])
        except InputError as error:
            self._can_write = False
            log.warning("%s, so these results are not kept for later", error)
        else:
            self._cache.note_added(size)

    def refresh(self) -> None:
        """Write what is pending, and take in the segments that are new."""
        self.flush()
        known, records, owners = {*self._segments}, [self._records], [self._owners]
        for path in sorted(self._cache.folder.glob(f"{self._name}-*")):
            if path.name not in known:
                with suppress(OSError, OverflowError, ValueError), path.open("rb") as file:
                    end = file.seek(-8, os.SEEK_END)
                    count = int.from_bytes(file.read())
                    file.seek(end - count * RECORD.itemsize)
                    records.append(np.frombuffer(file.read(count * RECORD.itemsize), RECORD))
                    owners.append(np.full(len(records[-1]), len(self._segments), np.uint32))
                    self._segments.append(path.name)
        if len(records) > 1:
            joined = np.concatenate(records)
            order = np.argsort(joined["key"][:, 0], kind="stable")
            self._records, self._owners = joined[order], np.concatenate(owners)[order]
            self._heads = self._records["key"][:, 0].copy()

    def _read(self, segment: int, offset: int, size: int) -> bytes | None:
        name = self._segments[segment]
        if segment not in self._held:
            self._held.add(segment)
            self._cache.hold(name)
        with suppress(OSError, OverflowError), (self._cache.folder / name).open("rb", 0) as file:
            # A damaged record may ask for gigabytes.
            if offset + size <= os.fstat(file.fileno()).st_size:
                return os.pread(file.fileno(), size, offset)
        return None


class EmptyStore(Store):
    """Keeps nothing. It stands for a function that is still changing."""

    def __init__(self) -> None:
        pass

    def get(self, key: bytes) -> None:
        return None

    def put(self, key: bytes, value: bytes) -> None:
        pass
