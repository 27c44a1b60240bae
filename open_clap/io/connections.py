"""Make one attempt to read a URL, through fsspec, or a command's output. None waits for ever."""

import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from functools import cache, partial
from importlib.util import find_spec
from string import punctuation
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple
from urllib.parse import quote, urljoin

from open_clap.errors import InputError
from open_clap.io.urls import is_url, redacted
from open_clap.messages import first_line

PACKAGES = {"s3": "s3fs", "gs": "gcsfs"}
# Used where those packages are not installed.
COMMANDS = {"s3": "aws s3 cp {} -", "gs": "gsutil cat {}"}
NOT_FOUND = "not found (404)"
BLOCK_BYTES = 1 << 23
# What web servers, S3, Google Cloud and the Hub call a file's version.
VERSION_FIELDS = ("ETag", "etag", "blob_id", "Last-Modified")
TIMEOUT_SECONDS = 60
"""For models' files. Data has `--read-timeout`."""
REDIRECT_STATUSES, MOST_REDIRECTS = (301, 302, 303, 307, 308), 10

_hub_limit = ContextVar("hub_limit", default=(0.0, False))


class RemoteError(Exception):
    """A failed attempt, in words that hold no secret."""

    def __init__(self, reason: str, final: bool = False, retry_after: float = 0) -> None:
        super().__init__(redacted(reason))
        self.final, self.retry_after = final, retry_after


class Connection(NamedTuple):
    read: Callable[[int], bytes]
    """Gives up to so many bytes, and none at the end."""
    start: int = 0
    """Where in the file they begin: at 0 if the server takes no ranges."""
    size: int | None = None
    """Of the whole file."""
    version: str = ""
    """Changes when the file does, as far as the server says."""


def command_of(location: str) -> str | None:
    """Return the shell command that reads a location, or None if fsspec does."""
    if location.startswith("pipe:"):
        return location.removeprefix("pipe:")
    protocol = location.partition(":")[0]
    if protocol not in PACKAGES or find_spec(PACKAGES[protocol]):
        return None
    if not shutil.which(COMMANDS[protocol].split()[0]):
        raise InputError(f"{protocol}:// needs a package: pip install {PACKAGES[protocol]}")
    return COMMANDS[protocol].format(shlex.quote(location))


def connect(location: str, timeout: float, start: int = 0) -> AbstractContextManager[Connection]:
    """Begin to read at the byte `start`, if that can be done. Failures are `RemoteError`s.

    Args:
        timeout: the longest wait for the next bytes.
    """
    if command := command_of(location):
        return _from_command(command, timeout)
    return (_from_server if location.startswith("http") else _from_store)(location, timeout, start)


def can_list(location: str) -> bool:
    return is_url(location) and not location.startswith("http") and not command_of(location)


def list_files(pattern: str, timeout: float) -> list[str]:
    """Return the URLs in a bucket or on the Hub that match a pattern with wildcards."""
    protocol = pattern.partition(":")[0]
    try:
        with opened_store(pattern, timeout) as store:
            names = store.glob(pattern)
    except RemoteError as error:
        raise InputError(f"cannot list {redacted(pattern)}: {error}") from error
    return sorted(f"{protocol}://{name}" for name in names)


def version_of(url: str, timeout: float) -> str | None:
    """Ask for a file's size and tag, as `RemoteFile.version` has them, without reading it."""
    from fsspec.asyn import sync

    async def ask(server: Any) -> tuple[int | None, str]:
        options = {"headers": {"Accept-Encoding": "identity"}, "allow_redirects": True}
        address = server.encode_url(_escaped(url))
        async with (await server.set_session()).head(address, **options) as reply:
            return reply.content_length, _tag_in(reply.headers) if reply.ok else ""

    if command_of(url):
        return None
    with suppress(RemoteError), opened_store(url, timeout) as store:
        if url.startswith("http"):
            size, tag = sync(store.loop, ask, store)
        else:
            size, tag = (about := store.info(url))["size"], _tag_in(about)
        return f"{size} {tag}" if tag else None
    return None


@contextmanager
def opened_store(url: str, timeout: float) -> Iterator[Any]:
    """Yield a URL's fsspec file system, whose failures become `RemoteError`s."""
    protocol = url.partition(":")[0].replace("https", "http")
    with _attempt(url, timeout):
        yield _filesystem(protocol, timeout, os.getpid())


def _tag_in(about: Mapping[str, Any]) -> str:
    return next(filter(None, map(about.get, VERSION_FIELDS)), "")


def _escaped(url: str) -> str:
    return quote(url, safe="%/:=&?~#+!$,;'@()*[]")


@cache
def _filesystem(protocol: str, timeout: float, process: int) -> Any:
    """Make one for each process. A forked one must neither use nor close its parent's."""
    import aiohttp
    import fsspec

    waits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
    options: dict[str, dict[str, Any]] = {
        # A signed URL must go out as it is spelt, and a range counts the file's own bytes.
        "http": {
            "encoded": True,
            "client_kwargs": {"timeout": waits, "trust_env": True, "auto_decompress": False},
        },
        "s3": {"config_kwargs": {"connect_timeout": timeout, "read_timeout": timeout}},
        "file": {"auto_mkdir": True},
        "gs": {"requests_timeout": timeout},
        # Other threads would not see `hub_timeout`.
        "hf": {"max_workers": 1},
    }
    return fsspec.filesystem(
        protocol, skip_instance_cache=True, use_listings_cache=False, **options.get(protocol, {})
    )


@contextmanager
def hub_timeout(seconds: float, *, once: bool = False) -> Iterator[None]:
    """Limit the waits of this thread's requests to the Hub, many of which have no timeout.

    Args:
        once: replace the timeouts that requests do have, and fail with a `RemoteError`. The Hub's
            own errors would be retried five times within each of our attempts.
    """
    from huggingface_hub import get_session

    # The user's own code shares this client, so its settings must stay as they are.
    if not isinstance((client := get_session()).send, partial):
        client.send = partial(_send_to_hub, client.send)  # type: ignore[method-assign]
    token = _hub_limit.set((seconds, once))
    try:
        yield
    finally:
        _hub_limit.reset(token)


def _send_to_hub(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    seconds, once = _hub_limit.get()
    if seconds and (once or not request.extensions.get("timeout", {}).get("read")):
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), seconds)
    with _translated() if once else nullcontext():
        return send(request, **options)


@contextmanager
def _attempt(url: str, timeout: float) -> Iterator[None]:
    """Wrap a call to a store, so that it keeps to the timeout and fails with a `RemoteError`."""
    with _translated(), hub_timeout(timeout, once=True) if url.startswith("hf:") else nullcontext():
        yield


@contextmanager
def _translated() -> Iterator[None]:
    """Turn the errors of every client library into one kind."""
    try:
        yield
    except RemoteError:
        raise
    except FileNotFoundError as error:
        raise RemoteError(NOT_FOUND, final=True) from error
    except TimeoutError as error:
        raise RemoteError("timed out") from error
    except Exception as error:
        status = getattr(error, "status", None) or getattr(error, "code", None)
        status = status or getattr(getattr(error, "response", None), "status_code", None)
        if not isinstance(status, int):
            lasting = isinstance(error, PermissionError | ValueError) or "Credential" in repr(error)
            raise RemoteError(first_line(error) or type(error).__name__, lasting) from error
        wait = _seconds((getattr(error, "headers", None) or {}).get("Retry-After", "0"))
        reason = f"HTTP {status} {getattr(error, 'message', '')}".strip()
        raise RemoteError(reason, status < 500 and status not in (408, 429), wait) from error


def _seconds(retry_after: str) -> float:
    """Read a `Retry-After` header, which is in seconds or a date."""
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


@contextmanager
def _from_server(url: str, timeout: float, start: int) -> Iterator[Connection]:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with _translated():
        file = _follow_redirects(_filesystem("http", timeout, os.getpid()), url, headers)
    reply = file.r

    def read(count: int) -> bytes:
        try:
            with _translated():
                return file.read(count)
        except RemoteError:
            # aiohttp reports a break before it has handed over the bytes that did arrive.
            if rest := reply.content._read_nowait(count):
                return rest
            raise

    with file:
        part = re.match(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", ""))
        first, size = map(int, part.groups()) if part else (0, reply.content_length)
        yield Connection(read, first, size, _tag_in(reply.headers))


def _follow_redirects(server: Any, url: str, headers: dict[str, str]) -> Any:
    """Open a URL, and escape in it and in each redirect only what a request cannot hold.

    aiohttp would either spell a redirect anew, which breaks its signature, or send even its spaces.
    """
    url = _escaped(url)
    for _ in range(1 + MOST_REDIRECTS):
        # With a size, any size, fsspec does not first ask for it in a request of its own.
        file = server.open(url, block_size=0, size=1, headers=headers, allow_redirects=False)
        if file.r.status not in REDIRECT_STATUSES:
            return file
        file.close()
        target = file.r.headers.get("Location", "")
        url = urljoin(url, quote(target, safe=punctuation, errors="surrogateescape"))
    raise RemoteError("too many redirects", final=True)


@contextmanager
def _from_store(url: str, timeout: float, start: int) -> Iterator[Connection]:
    with opened_store(url, timeout) as store:
        file = store.open(url, "rb", block_size=BLOCK_BYTES)
        version = _tag_in(file.details)

    def read(count: int) -> bytes:
        with _attempt(url, timeout):
            return file.read(count)

    with file:
        yield Connection(read, file.seek(start), file.size, version)


@contextmanager
def _from_command(command: str, timeout: float) -> Iterator[Connection]:
    with TemporaryFile() as errors:
        # In a session of its own, so that a whole pipeline can be ended.
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            command, shell=True, stderr=errors, start_new_session=True, **pipes
        ) as process:
            try:
                yield Connection(partial(_read_output, process, errors, timeout))
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)


def _read_output(process: Any, errors: IO[bytes], timeout: float, count: int) -> bytes:
    ready = select.poll()
    ready.register(process.stdout, select.POLLIN)
    try:
        if not ready.poll(1000 * timeout):
            raise RemoteError("timed out")
        if (block := os.read(process.stdout.fileno(), count)) or not process.wait(timeout):
            return block
    except subprocess.TimeoutExpired as error:
        raise RemoteError("timed out") from error
    errors.seek(0)
    said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise RemoteError(f"exit code {process.returncode}: {said}")
