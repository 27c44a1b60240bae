"""Keep files' embeddings between searches: an SQLite database for each model."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

import open_clap
from open_clap.errors import InputError
from open_clap.folders import cache_folder
from open_clap.model import CLAP

WAIT_SECONDS = 60


class EmbeddingCache:
    """Stores the embeddings of files between searches.

    An entry holds for as long as its file keeps its place, size and time of change.
    """

    def __init__(self, database: sqlite3.Connection, paths: Sequence[str]) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, stamp, embedding)")
        # Taken before any file is read, so that a change meanwhile is noticed next time.
        self._keys = {}
        for path in paths:
            with suppress(OSError):
                status = Path(path).stat()
                stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                self._keys[path] = os.fsencode(Path(path).resolve()), stamp

    def get(self, path: str) -> np.ndarray | None:
        query = "SELECT embedding FROM files WHERE path = ? AND stamp = ?"
        row = self._database.execute(query, self._keys.get(path, (None, None))).fetchone()
        return np.frombuffer(row[0], "<f4") if row else None

    def put(self, path: str, embedding: np.ndarray) -> None:
        """Commit an embedding at once, so that an interrupted search keeps its work."""
        with self._database:
            values = (*self._keys[path], embedding.astype("<f4").tobytes())
            self._database.execute("REPLACE INTO files VALUES (?, ?, ?)", values)


@contextmanager
def open_cache(model: CLAP, folder: Path | None, paths: Sequence[str]) -> Iterator[EmbeddingCache]:
    path = (folder or cache_folder("search")) / f"{_fingerprint(model)}.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=WAIT_SECONDS)) as database:
            yield EmbeddingCache(database, paths)
    except (OSError, sqlite3.Error) as error:
        raise InputError(
            f"cannot use the cache {path} ({error}): delete it, or choose another --cache"
        ) from error


def _fingerprint(model: CLAP) -> str:
    """Hash all that an audio embedding depends on."""
    digest = hashlib.sha256(f"{open_clap.__version__} {model.config}".encode())
    for part in (model.audio_tower, model.audio_projection):
        for tensor in part.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
