"""Write files and folders so that a crash leaves the old state or the new one, never a part."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from open_clap.errors import InputError


def partial_path(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    """Flush the file or folder at `partial_path(path)` to disk, then give it its real name."""
    partial = partial_path(path)
    for written in [*partial.rglob("*"), partial]:
        _flush(written)
    partial.replace(path)
    _flush(path.parent)


def publish_if_changed(path: Path) -> None:
    """`publish` a file, unless it has come out the same: other jobs may be reading the old one."""
    filecmp.clear_cache()
    if not (path.exists() and filecmp.cmp(path, partial_path(path), shallow=False)):
        publish(path)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a file to write, which takes the place of `path` if all goes well."""
    try:
        with naming_write_errors(f"cannot write {path}"):
            yield partial_path(path)
            publish(path)
    finally:
        with suppress(OSError):
            partial_path(path).unlink()


def write_text(path: Path, text: str) -> None:
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Create a folder if need be, and make a failure to write there a message that names it."""
    with naming_write_errors(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        yield


@contextmanager
def naming_write_errors(what: str) -> Iterator[None]:
    """Turn the system's refusal to write into an `InputError`, whichever library reports it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if not (reason := system_error(error)):
            raise
        raise InputError(f"{what}: {reason}") from error


def system_error(error: BaseException | None) -> str | None:
    """Find the system's error within a library's, since that is the one that says what to do."""
    while error:
        if isinstance(error, OSError):
            return error.strerror or str(error)
        # As safetensors and tokenizers, which are written in Rust, spell it.
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            return os.strerror(int(number[1]))
        error = None if error.__suppress_context__ and not error.__cause__ else error.__context__
    return None


def require_new(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"cannot write {folder}: it exists and is not an empty folder")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` if all goes well. Nothing is overwritten."""
    path = path.expanduser().resolve()
    require_new(path)
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with naming_write_errors(f"cannot write {path}"):
            partial.mkdir(parents=True)
            yield partial
            publish(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
