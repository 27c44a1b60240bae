"""Find this process's place in its job, and its share of the node's cores."""

import ctypes
import hashlib
import os
import platform
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from open_clap.errors import InputError
from training.settings.data import usable_cores

# ---- What torchrun, horovodrun, mpirun or srun says about this process. Imports no torch.

Launcher = Literal["torchrun", "horovodrun", "mpirun", "srun"]

# Rank, size, local rank and local size. Each launcher may have been started by those below it.
VARIABLES: dict[Launcher, tuple[str, ...]] = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "mpirun": tuple(
        f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    ),
    # A batch script has SLURM_NTASKS too, though it is one process; only a step has this count.
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}
# Below the ports that Linux hands out by itself.
PORTS = range(15000, 32000)
PORTS_PER_JOB = 7


@dataclass(frozen=True, kw_only=True)
class Placement:
    launcher: Launcher | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """The ranks on this node."""


def find_placement(env: Mapping[str, str] = os.environ) -> Placement:
    """Read this process's place from the variables of the innermost launcher.

    Under `srun torchrun`, or mpirun in a SLURM job, SLURM's variables count the nodes.
    """
    for launcher, names in VARIABLES.items():
        if names[0] in env and names[1] in env and not (launcher == "srun" and _runs_alone(env)):
            rank, size, local_rank = (_number(env, name, 0) for name in names[:3])
            local_size = _srun_local_size(env) if launcher == "srun" else _number(env, names[3], 1)
            return Placement(
                launcher=launcher,
                rank=rank,
                size=size,
                local_rank=local_rank,
                local_size=local_size,
            )
    return Placement()


def rank_cores(place: Placement | None = None) -> int:
    """Count the CPU cores that this rank has to itself, at least 1.

    That is an even share of what the node's ranks have together, or its affinity if it is bound to
    fewer. SLURM's allocation and a cgroup's quota count too: an affinity may not show them.
    """
    place = place or find_placement()
    own = usable_cores()
    allocated = _number(os.environ, "SLURM_CPUS_ON_NODE", 0)
    # srun and mpirun may bind each rank to a part of what they have. The others pass all of it on.
    together = own
    if place.launcher == "srun":
        together = allocated or own
    elif place.launcher == "mpirun":
        together = launcher_cores(VARIABLES["mpirun"][0]) or own
    limit = min(cores for cores in (together, allocated, cgroup_cores()) if cores)
    return max(1, min(own, int(limit / max(1, place.local_size))))


def slurm_endpoint(env: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Where a job's processes meet. Every node works out the same, unless MASTER_* say."""
    job, step = _number(env, "SLURM_JOB_ID", 0), _number(env, "SLURM_STEP_ID", 0)
    # Consecutive jobs can share a node, and a port stays taken for a while after its use.
    turn = (step + _number(env, "SLURM_RESTART_COUNT", 0)) % PORTS_PER_JOB
    port = _number(env, "MASTER_PORT", PORTS[(job * PORTS_PER_JOB + turn) % len(PORTS)])
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
    return env.get("MASTER_ADDR") or _first_address(nodes), port


def mpirun_endpoint(place: Placement, env: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Work out where the ranks of one mpirun meet, unless MASTER_* say."""
    port = _number(env, "MASTER_PORT", PORTS[mpirun_job(env) % len(PORTS)])
    if address := env.get("MASTER_ADDR"):
        return address, port
    if place.local_size == place.size:
        return "127.0.0.1", port
    # Not the step's nodes: mpirun starts its daemons as a step, which leaves out its own node.
    if nodes := env.get("SLURM_JOB_NODELIST"):
        return _first_address(nodes), port
    raise InputError(
        "mpirun has started ranks on several nodes, and does not tell them where rank 0 is: "
        "add -x MASTER_ADDR=<its node> to mpirun's options"
    )


def mpirun_job(env: Mapping[str, str] = os.environ) -> int:
    """Return a number that the ranks of one mpirun share, and those of another do not."""
    # Open MPI 5 names a job by host and process. Version 4 has 16 bits for that, and a random key.
    names = ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")
    text = " ".join(env.get(name, "") for name in names)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _first_address(nodes: str) -> str:
    try:
        first = _scontrol("hostnames", nodes).split()[0]
        # SLURM's name for a node need not be one that resolves.
        return re.findall(r"NodeAddr=(\S+)", _scontrol("node", first))[0]
    except (IndexError, OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            f"scontrol did not give the address of the first of the nodes {nodes!r} ({error}): "
            "set MASTER_ADDR to it"
        ) from error


def _runs_alone(env: Mapping[str, str]) -> bool:
    """Tell whether this process has the variables of a step's first task, and yet no other ranks.

    So it is for a command that is typed into `srun --ntasks 4 --pty bash`, and for a batch script
    that was submitted from within a step. The variables cannot tell, since real ranks that are
    started from such a shell inherit `SLURM_PTY_PORT` too.
    """
    if env["SLURM_PROCID"] != "0":
        return False
    has_terminal = "SLURM_PTY_PORT" in env
    if task := _number(env, "SLURM_TASK_PID", 0):
        with suppress(OSError):
            # The task's parent calls itself "slurmstepd: [JOB.STEP]".
            if b".batch]" in Path(f"/proc/{parent_of(task)}/cmdline").read_bytes():
                return True
        with suppress(OSError):
            # A terminal's task leads its session, and a shell there gives each command a new group.
            return has_terminal and os.getsid(task) == task != os.getpgrp()
    return has_terminal


def _srun_local_size(env: Mapping[str, str]) -> int:
    """Read this node's count of tasks from a list such as `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number(env, "SLURM_NODEID", 0)
    return counts[node] if node < len(counts) else 1


def _scontrol(*what: str) -> str:
    return subprocess.run(
        ["scontrol", "show", *what], capture_output=True, text=True, check=True
    ).stdout


def _number(env: Mapping[str, str], name: str, default: int) -> int:
    if not (text := env.get(name, str(default))).isdecimal():
        raise InputError(f"the environment variable {name} must be a whole number, got {text!r}")
    return int(text)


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
