"""The rule for outputs: a command replaces only what it wrote itself, one job at a time.

A file is known for a command's own by its content. Folders that are written whole, such as models
and exports, must be new: see `new_folder`.
"""

import errno
import fcntl
import hashlib
import logging
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from open_clap.errors import InputError
from open_clap.io.atomic import naming_write_errors, new_file, partial_path
from open_clap.io.cache import Cache, cache_folder, name_of
from open_clap.io.folders import mount_of

log = logging.getLogger(__name__)

# ---- Which files a command may replace.

PICTURE_MARK = "drawn by open_clap"
GLANCE_BYTES = 1 << 16


class Kind(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    mark: str
    """A pattern that is found in the `_signature` of such a file."""


EVENTS = Kind(
    "a table of detected events",
    (".tsv", ".csv"),
    r"\Afilename([,\t])onset\1offset\1event_label\1score\n(.*(\d\.\d{4}|\1{4})\n)*.*\Z",
)
PLOT = Kind("a plot of detected events", (".png", ".svg", ".pdf"), PICTURE_MARK)
SCORES = Kind("a table of CLAP scores", (".csv", ".parquet"), r"\A\W*audio\b.*\bclap_score\b")
LABELS = Kind(
    "a table of predicted labels",
    (".csv", ".parquet"),
    r'\A(\ufeff"audio",("\w+",)*"label","score"\r?\n|audio (\w+ )*label score\Z)',
)
SCORES_PAGE = Kind("a page of CLAP scores", (".html",), r"\A(.*\n){4}<title>CLAP scores of ")
EMBEDDINGS = Kind(
    "a file of embeddings",
    (".npz", ".parquet"),
    r"\A((id|path|text|start|offset)s? )+embeddings?( model)?\Z",
)
REPORT = Kind("a report on runs", (".html",), r"img-src data:; media-src data:\">\n<title>")
RESULT = Kind("an evaluation's result", (".json",), r'(?m)^  "(provenance|baseline)": ')
RESULT_TABLE = Kind(
    "an evaluation's table",
    (".csv",),
    r'\A\ufeff"(direction","audio|audio","labels","correct|class","(clips|events)|checkpoint","step'
    r'|model","class|filename","onset","offset","event_label","score)"',
)
SIZES = Kind("a list of shards' sizes", (".json",), r'\A\{(\s*"[^"]+\.t[^"]+": \d+,?)+')
CONFUSION = Kind("a confusion matrix", (".png",), "Matplotlib version")


def claim(given: str | Path, kind: Kind, setting: str = "--output") -> Path:
    """Refuse a file that a command may not or cannot write. Call this before the work."""
    path = Path(given).expanduser()
    if path.suffix.lower() not in kind.suffixes or path.is_dir():
        endings = " or ".join(kind.suffixes)
        raise InputError(f"{setting} must be a file whose name ends in {endings}, got {path}")
    with naming_write_errors(f"cannot write {path}"):
        if path.exists() and path.stat().st_size:
            advice = f"move it away, or choose another {setting}"
            if not re.search(kind.mark, _signature(path)):
                raise InputError(f"{path} exists and is not {kind.name}: {advice}")
            if (receipt := _receipt(path)).exists() and receipt.read_text() != _digest(path):
                raise InputError(f"{path} was changed after open_clap wrote it: {advice}")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path(path).touch()
        partial_path(path).unlink()
    return path


@contextmanager
def replacing(path: Path, kind: Kind) -> Iterator[Path]:
    """Yield a file to write, which takes the place of `path` if `claim` still allows that."""
    with new_file(claim(path, kind)) as partial:
        yield partial
        # Until the new file has its place, either one may be there.
        with suppress(OSError):
            _receipt(path).unlink()
    # A table that a person has corrected looks like ours, but is their work.
    if path.suffix.lower() in (".csv", ".tsv"):
        with suppress(OSError):
            (receipt := _receipt(path)).parent.mkdir(parents=True, exist_ok=True)
            Cache(receipt.parent).note_added(receipt.write_text(_digest(path)))


def _signature(path: Path) -> str:
    """Return the names of a binary file's arrays or columns, or else the ends of the file."""
    if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as arrays:
            return " ".join(name.removesuffix(".npy") for name in arrays.namelist())
    if path.suffix.lower() == ".parquet":
        from pyarrow.parquet import read_schema

        with suppress(ValueError):
            return " ".join(read_schema(path).names)
    with path.open("rb") as file:
        found = file.read(GLANCE_BYTES)
        # These say last what they are.
        if path.suffix.lower() in (".json", ".pdf"):
            found += file.read()
    return found.decode(errors="ignore")


def _receipt(path: Path) -> Path:
    return cache_folder("written") / name_of(path.resolve())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# ---- Keep two jobs from writing one thing, also on a file system that has no locks.

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# With these options of Lustre and NFS, a lock holds on just one node.
LOCAL_LOCKS = {"localflock", "nolock", "local_lock=all", "local_lock=flock", "local_lock=posix"}
LEASE_SECONDS, RENEWAL_SECONDS = 60, 1


@contextmanager
def locked(
    path: Path, busy: str | None = None, lock: Callable[[Any, int], Any] | None = None
) -> Iterator[None]:
    """Hold a lock file, until this block or its process ends.

    Args:
        busy: what to say in an `InputError` if another job has it. By default, this waits.
        lock: `fcntl.flock` by default, which also keeps out other threads. With `fcntl.lockf`,
            child processes do not keep the lock when their parent is killed.
    """
    with _holding(path, busy, lock or fcntl.flock):
        yield


@contextmanager
def locked_and_removed(path: Path) -> Iterator[None]:
    """Wait for a lock file and hold it, then delete it: for locks that are too many to keep."""
    while True:
        with _holding(path, None, fcntl.flock) as file:
            # One that its last holder deleted keeps nobody out.
            if not os.fstat(file.fileno()).st_nlink:
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


@contextmanager
def _holding(path: Path, busy: str | None, lock: Callable[[Any, int], Any]) -> Iterator[IO[str]]:
    with ExitStack() as stack:
        with naming_write_errors(f"cannot write to {path.parent}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a"))
            needs_lease = not LOCAL_LOCKS.isdisjoint(mount_of(path).options)
            try:
                lock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
                stack.callback(lock, file, fcntl.LOCK_UN)
            except OSError as error:
                if busy and error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(busy) from None
                if not (needs_lease := error.errno in NO_LOCKS):
                    raise
            if needs_lease:
                stack.enter_context(_lease(path.with_name(f"{path.name}.lease"), busy))
        yield file


def _lease(path: Path, busy: str | None) -> Any:
    """Take a file that its holder keeps touching. One that is left untouched is a dead job's."""
    from filelock import SoftFileLease, Timeout

    seen = set[int]()

    def is_held() -> bool:
        with suppress(OSError), path.open() as file:
            seen.add(os.fstat(file.fileno()).st_mtime_ns)
        return bool(busy) and len(seen) > 1

    def end_if_taken(loss: Any) -> None:
        if loss.reason == "owner-changed":
            log.error("another job took %s while this one was paused, so this one ends", path)
            os._exit(2)

    lease = SoftFileLease(
        path,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=RENEWAL_SECONDS,
        on_compromise=end_if_taken,
    )
    try:
        return lease.acquire(2 * LEASE_SECONDS if busy else -1, cancel_check=is_held)
    except Timeout:
        raise InputError(busy) from None
