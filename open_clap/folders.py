"""Go through a user's folders."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from open_clap.errors import InputError


def _refuse(error: OSError) -> None:
    raise InputError(f"cannot read the folder {error.filename}: {error.strerror}")


def walk(
    root: str | Path, unreadable: Callable[[OSError], None] = _refuse
) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder and its files in a fixed order, through links, without hidden ones."""
    seen = set()
    for folder, folders, names in os.walk(root, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield folder, sorted(name for name in names if not is_hidden(name))


def is_hidden(name: str) -> bool:
    """Whether a name is a hidden file's, such as the `._take.wav` that macOS leaves."""
    return name.startswith(".") or name in ("__MACOSX", "lost+found")
