"""Read from a URL or from a command's output, never waiting for ever."""

import io
import os
import re
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from tempfile import TemporaryFile
from typing import IO, Any
from urllib.error import HTTPError
from urllib.request import urlopen

COMMANDS = {"s3://": "aws s3 cp {} -", "gs://": "gsutil cat {}"}
RETRY_AFTER_SECONDS = (0.5, 2, 8)
FAILURES = (OSError, HTTPException)
"""What reading raises."""


@contextmanager
def open_remote(url: str, timeout: float) -> Iterator[IO[bytes]]:
    """Open a URL or a command's output. `timeout` is the longest wait for the next bytes."""
    if url.startswith("http"):
        try:
            response = urlopen(url, timeout=timeout)
        except ValueError as error:
            raise OSError(str(error)) from error
        with response:
            yield response
        return
    template = COMMANDS.get(url[:5])
    command = template.format(shlex.quote(url)) if template else url.removeprefix("pipe:")
    with TemporaryFile() as errors:
        # In a session of its own, so that a whole pipeline can be ended.
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            command, shell=True, stderr=errors, start_new_session=True, **pipes
        ) as process:
            try:
                yield io.BufferedReader(_Output(process, errors, timeout))
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)


def wait_to_retry(error: Exception, failures: int) -> bool:
    """Sleep before another attempt, unless that is of no use. `failures` counts this one."""
    refused = isinstance(error, HTTPError) and error.code < 500 and error.code not in (408, 429)
    if refused or failures > len(RETRY_AFTER_SECONDS):
        return False
    time.sleep(RETRY_AFTER_SECONDS[failures - 1])
    return True


def file_name(url: str) -> str:
    """The shard's name in a URL or a command."""
    names = re.findall(r"[^/\s'\"]+?\.(?:tar(?:\.\w+)?|tgz)\b", url)
    return names[-1] if names else ""


def sibling(url: str, name: str) -> str | None:
    """The same URL or command, for another file in the shard's folder."""
    if url.endswith("/"):
        return url + name
    return name.join(url.rsplit(file_name(url), 1)) if file_name(url) else None


def shown(url: str) -> str:
    """Spell a URL for a message, without its query, which often holds a secret."""
    return re.sub(r"\?[^\s'\"]*", "", url)


class _Output(io.RawIOBase):
    def __init__(self, process: Any, errors: IO[bytes], timeout: float) -> None:
        self._process, self._errors, self._timeout = process, errors, timeout
        self._ready = select.poll()
        self._ready.register(process.stdout, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            if not self._ready.poll(1000 * self._timeout):
                raise TimeoutError("timed out")
            count = os.readv(self._process.stdout.fileno(), [buffer])
            if count or not self._process.wait(self._timeout):
                return count
        except subprocess.TimeoutExpired as error:
            raise TimeoutError("timed out") from error
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(f"exit code {self._process.returncode}: {said}")
