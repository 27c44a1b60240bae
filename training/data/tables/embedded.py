"""Audio that a Parquet file holds itself.

Parquet can only be read a row group at a time, so the clips are copied to one flat file.
"""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from open_clap.atomic import partial_path, publish
from training.data.sources.index import Entry
from training.data.sources.locations import id_in


class Embedded:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self._file: IO[bytes] | None = None
        self._entries: dict[bytes, Entry] = {}

    @property
    def used(self) -> bool:
        return self._file is not None

    def add(self, cell: Any, where: str) -> Entry | None:
        """Keep a cell's audio, if it has any. Rows with the same bytes get the same entry."""
        content, name = (
            (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, "")
        )
        if not isinstance(content, bytes):
            return None
        digest = hashlib.sha256(content).digest()
        if digest not in self._entries:
            file = self._file = self._file or self._stack.enter_context(self._written())
            clip = id_in(name) if name else digest.hex()[:16]
            self._entries[digest] = Entry(
                clip, str(self._path), len(content), file.tell(), name or where
            )
            file.write(content)
        return self._entries[digest]

    @contextmanager
    def _written(self) -> Iterator[IO[bytes]]:
        try:
            with partial_path(self._path).open("wb") as file:
                yield file
            publish(self._path)
        finally:
            partial_path(self._path).unlink(missing_ok=True)
