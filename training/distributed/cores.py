"""A rank's share of the host: its cores, and glibc's freed memory."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

# ---- What Linux says about CPU cores beyond this process's own affinity. Imports no torch.

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def cgroup_cores() -> float | None:
    """Return the tightest CPU quota on this process, in cores, as `docker --cpus` sets one."""
    try:
        lines = OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return None
    quotas = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            root, files = CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A parent's quota holds too, and a container may see its own group as the root.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            # No quota is "max" in version 2 of cgroups, and -1 in version 1.
            with suppress(OSError, ValueError):
                text = " ".join((root / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)


def launcher_cores(rank_variable: str) -> int | None:
    """Count the cores of the launcher: the nearest ancestor that lacks the ranks' variable."""
    pid = os.getppid()
    with suppress(OSError):
        while f"\0{rank_variable}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
            pid = parent_of(pid)
        return len(os.sched_getaffinity(pid))
    return None


def parent_of(pid: int) -> int:
    # The parent is the second field after the program's name, which may hold anything.
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


# ---- Tune the C allocator for work that keeps making and freeing large arrays.

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, or every clip and activation takes its page faults anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
