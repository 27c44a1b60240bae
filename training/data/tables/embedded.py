"""Audio that a table holds itself, or has a command make.

Parquet can only be read a row group at a time, so the clips are copied to one flat file.
"""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from open_clap.atomic import partial_path, publish_if_changed
from open_clap.audio.encode import encode_losslessly
from open_clap.audio.frames import MIN_RATE
from open_clap.errors import AudioError
from open_clap.remote.connections import RemoteError
from open_clap.remote.files import RemoteFile
from training.data.sources.locations import id_in
from training.data.table import ClipRow
from training.data.tables.speech import Command

MAX_CHANNELS = 8


class Embedded:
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
