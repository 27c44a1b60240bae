"""Read a remote file through breaks and refusals, or keep a whole copy of it."""

import io
import logging
import re
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from open_clap.errors import InputError
from open_clap.io.atomic import partial_path, publish_if_changed, write_text, writing_to
from open_clap.io.cache import Cache, name_of
from open_clap.io.claims import locked
from open_clap.io.connections import NOT_FOUND, Connection, RemoteError, command_of, connect
from open_clap.io.urls import file_name, redacted, require_secrets

log = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = (0.5, 2, 8)
# A server that says when to come back gets more attempts.
ATTEMPTS_WHEN_ASKED, LONGEST_WAIT_SECONDS = 10, 600
CHUNK_BYTES = 1 << 20
VERSION_FILE = ".version"

Result = TypeVar("Result")


class AbsentError(InputError):
    """The server has no such file."""


def wait_to_retry(error: BaseException, failures: int, patience: float = 0) -> bool:
    """Sleep before another attempt, unless that is of no use. `failures` counts this one.

    Args:
        patience: the seconds that are left of the wait for an outage to end.
    """
    final, asked = (error.final, error.retry_after) if isinstance(error, RemoteError) else (0, 0)
    attempts = ATTEMPTS_WHEN_ASKED if asked > 0 else len(RETRY_AFTER_SECONDS)
    if final or (failures > attempts and patience <= 0) or asked > LONGEST_WAIT_SECONDS:
        return False
    time.sleep(max(RETRY_AFTER_SECONDS[:failures][-1], asked))
    return True


class RemoteFile(io.RawIOBase):
    """A URL's bytes, in order. After a break it connects again, and asks for the rest.

    A command may print something else on its next run, so whoever reads one starts over.
    """

    def __init__(self, location: str, timeout: float, patience: float = 0) -> None:
        self._stack = ExitStack()
        require_secrets(location)
        self._location, self._timeout, self._patience = location, timeout, patience
        self._connection: Connection | None = None
        self._position = 0
        self.size: int | None = None
        self.version: str | None = None
        """Its size and the server's tag, once it is connected."""
        self.has_version = False
        """Whether the server has a tag or a time for it. A size alone does not show a change."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        failures, until = 0, time.monotonic() + self._patience
        while True:
            try:
                block = self.connect().read(len(buffer))
                if not block and self._position < (self.size or 0):
                    raise RemoteError("the connection closed early")
            except RemoteError as error:
                self._stack.close()
                self._connection = None
                if command_of(self._location):
                    raise
                if not wait_to_retry(error, failures := failures + 1, until - time.monotonic()):
                    error.final = True
                    raise
            else:
                buffer[: len(block)] = block
                self._position += len(block)
                return len(block)

    def connect(self) -> Connection:
        """Make one attempt to connect at the place that was reached, unless that is done."""
        if self._connection:
            return self._connection
        found = self._stack.enter_context(connect(self._location, self._timeout, self._position))
        version = f"{found.size} {found.version}"
        if self._position and version != self.version:
            raise RemoteError("it changed while it was being read", final=True)
        self.size, self.version, self.has_version = found.size, version, bool(found.version)
        passed = found.start
        while passed < self._position:
            if not (block := found.read(min(self._position - passed, CHUNK_BYTES))):
                raise RemoteError("the connection closed early")
            passed += len(block)
        self._connection = found
        return found

    def close(self) -> None:
        self._stack.close()
        super().close()


def fetch(
    location: str, timeout: float, use: Callable[[RemoteFile], Result], patience: float = 0
) -> Result:
    """Return `use(file)`, and start over if that raises a `RemoteError` that may pass.

    Args:
        patience: the seconds for which an outage is waited for, if the usual retries take less.
    """
    failures, until = 0, time.monotonic() + patience
    while True:
        try:
            with RemoteFile(location, timeout, patience) as file:
                return use(file)
        except RemoteError as error:
            if not wait_to_retry(error, failures := failures + 1, until - time.monotonic()):
                kind = AbsentError if str(error) == NOT_FOUND else InputError
                raise kind(f"cannot read {redacted(location)}: {error}") from error


def download(
    location: str,
    cache: Cache,
    timeout: float,
    since: float,
    check: Callable[[Path, bool], None] | None = None,
) -> Path:
    """Return a copy of a remote file, under its own name in an entry of the cache.

    An earlier copy is used if the server states the same version, or cannot be reached at all.

    Args:
        since: when the job began. What has no version, as a command's output, is fetched again
            unless it was fetched after that.
        check: raises a `RemoteError` for a copy that is not to be kept. It is also told whether
            the copy is known to be whole, as it is if the server stated a size.
    """
    # All of the location counts, since any part of a query may be what names the file.
    own = cache.folder / name_of(location)
    name = re.sub(r"[/\0]", "_", unquote(file_name(location))).lstrip(".")[-200:]
    path, noted = own / (name or "download"), own / VERSION_FILE

    def is_current(failures: int = 1) -> bool:
        if not (version := noted.read_text()) and noted.stat().st_mtime >= since:
            return True
        if command_of(location):
            return False
        try:
            with RemoteFile(location, timeout) as file:
                file.connect()
        except RemoteError as error:
            if error.retry_after > 0 and wait_to_retry(error, failures):
                return is_current(failures + 1)
            # A server that is only busy may well have a newer version.
            if error.final or str(error).startswith("HTTP "):
                return False
            log.warning("using the earlier copy of %s: %s", redacted(location), error)
            return True
        return file.has_version and file.version == version

    def save(file: RemoteFile) -> None:
        with partial_path(path).open("wb") as copy:
            shutil.copyfileobj(file, copy, CHUNK_BYTES)
        if check:
            check(partial_path(path), file.size is not None)
        publish_if_changed(path)
        cache.note_added(path.stat().st_size)
        write_text(noted, (file.has_version and file.version) or "")

    cache.hold(own.name)
    with writing_to(own), locked(own / ".lock"):
        if not (path.exists() and noted.exists() and is_current()):
            try:
                fetch(location, timeout, save)
            finally:
                partial_path(path).unlink(missing_ok=True)
    return path
