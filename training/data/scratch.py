"""Find a folder on a disk of this very machine."""

import os
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
USUAL_FOLDERS = ("/var/tmp", "/tmp")
# Files in memory would count against a job's, and network file systems are too many to list.
ON_A_DISK = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "jfs", "overlay", "xfs", "zfs"}


def local_scratch() -> Path | None:
    """The first temporary folder that can be written, and is neither in memory nor remote."""
    named = filter(None, map(os.environ.get, ("SLURM_TMPDIR", "TMPDIR")))
    folders = (Path(name) for name in (*named, *USUAL_FOLDERS) if os.access(name, os.W_OK))
    return next(filter(_is_on_a_disk, folders), None)


def _is_on_a_disk(folder: Path) -> bool:
    # Only Linux says, and only there are clusters run.
    if not MOUNTS.exists():
        return True
    mounts = (line.split() for line in os.fsdecode(MOUNTS.read_bytes()).splitlines())
    kinds = {Path(place.replace(r"\040", " ")): kind for _, place, kind, *_ in mounts}
    real = folder.resolve()
    return next((kinds[one] for one in (real, *real.parents) if one in kinds), "") in ON_A_DISK
