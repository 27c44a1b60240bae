"""Keep files' embeddings between searches: an SQLite database for each model."""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np

import open_clap
from open_clap.errors import InputError
from open_clap.folders import cache_folder
from open_clap.model import CLAP
from open_clap.weights.base_weights import fingerprint as weights_fingerprint

WAIT_SECONDS, PIECES_IN_A_COMMIT = 60, 32


class EmbeddingCache:
    """Stores the embeddings of files between searches.

    An entry holds for as long as its file keeps its place, size and time of change.
    """

    def __init__(self, database: sqlite3.Connection, paths: Sequence[str]) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, stamp, embedding)")
        database.execute("CREATE TABLE IF NOT EXISTS framed (path PRIMARY KEY, stamp, seconds)")
        database.execute(
            "CREATE TABLE IF NOT EXISTS frames (path, piece, rows, PRIMARY KEY (path, piece))"
        )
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

    def seconds(self, path: str) -> float | None:
        """Return a file's length, if all its frames are stored."""
        query = "SELECT seconds FROM framed WHERE path = ? AND stamp = ?"
        row = self._database.execute(query, self._keys.get(path, (None, None))).fetchone()
        return row[0] if row else None

    def frames(self, path: str) -> Iterator[np.ndarray]:
        """Yield the values of a file's rows, in the pieces that they were stored in."""
        query = "SELECT rows FROM frames WHERE path = ? ORDER BY piece"
        for (rows,) in self._database.execute(query, self._keys[path][:1]):
            yield np.frombuffer(rows, "<f2").astype(np.float32)

    def put_frames(self, path: str, seconds: float, pieces: Iterable[np.ndarray]) -> None:
        """Store a file's rows in float16. They count only once all of them are there."""
        database, (key, stamp), count = self._database, self._keys[path], 0
        with database:
            database.execute("DELETE FROM framed WHERE path = ?", [key])
        rest = iter(pieces)
        # In several commits, so that another search is not locked out for the hour of a file.
        while some := [*islice(rest, PIECES_IN_A_COMMIT)]:
            with database:
                rows = np.concatenate(some).astype("<f2").tobytes()
                database.execute("REPLACE INTO frames VALUES (?, ?, ?)", (key, count, rows))
            count += 1
        with database:
            database.execute("DELETE FROM frames WHERE path = ? AND piece >= ?", (key, count))
            database.execute("REPLACE INTO framed VALUES (?, ?, ?)", (key, stamp, float(seconds)))


@contextmanager
def open_cache(model: str, folder: Path | None, paths: Sequence[str]) -> Iterator[EmbeddingCache]:
    """Open the database of the model with this `fingerprint`, for these files."""
    path = (folder or cache_folder("search")) / f"{model}.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=WAIT_SECONDS)) as database:
            yield EmbeddingCache(database, paths)
    except (OSError, sqlite3.Error) as error:
        raise InputError(
            f"cannot use the cache {path} ({error}): delete it, or choose another --cache"
        ) from error


def fingerprint(model: CLAP) -> str:
    """Hash all that is stored depends on. Under sliding windows, that is the text tower too."""
    about = f"{open_clap.__version__} {model.config} {weights_fingerprint(model.state_dict())}"
    return hashlib.sha256(about.encode()).hexdigest()[:32]
