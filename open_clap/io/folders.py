"""Go through a user's folders, and find one on this machine's own disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from open_clap.errors import InputError

# ---- Go through a user's folders.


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


# ---- Find a folder on a disk of this very machine.

MOUNTS = Path("/proc/self/mounts")
USUAL_FOLDERS = ("/var/tmp", "/tmp")
# Files in memory would count against a job's, and network file systems are too many to list.
ON_A_DISK = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "jfs", "overlay", "xfs", "zfs"}


def local_scratch() -> Path | None:
    """The first temporary folder that can be written, and is neither in memory nor remote."""
    named = filter(None, map(os.environ.get, ("SLURM_TMPDIR", "TMPDIR")))
    folders = (Path(name) for name in (*named, *USUAL_FOLDERS) if os.access(name, os.W_OK))
    # Only Linux says what is mounted, and only there are clusters run.
    return next((one for one in folders if mount_of(one).kind in (*ON_A_DISK, None)), None)


class Mount(NamedTuple):
    kind: str | None = None
    options: Sequence[str] = ()


def mount_of(path: Path) -> Mount:
    """Describe the file system that a path is on, as far as the system says."""
    if not MOUNTS.exists():
        return Mount()
    lines = (line.split() for line in os.fsdecode(MOUNTS.read_bytes()).splitlines())
    mounts = {
        Path(place.replace(r"\040", " ")): Mount(kind, options.split(","))
        for _, place, kind, options, *_ in lines
    }
    real = path.resolve()
    return next((mounts[one] for one in (real, *real.parents) if one in mounts), Mount(""))
