"""Write files and folders so that a crash leaves the old state or the new one, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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


def write_text(path: Path, text: str) -> None:
    partial_path(path).write_text(text, encoding="utf-8")
    publish(path)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Create a folder if need be, and make a failure to write there a message that names it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}") from error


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
        partial.mkdir(parents=True)
        yield partial
        publish(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
