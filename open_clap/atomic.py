"""Write files and folders so that a crash leaves the old state or the new one, never a part."""

import os
from pathlib import Path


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


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
