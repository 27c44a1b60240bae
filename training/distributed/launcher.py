"""What the launcher says about this process: torchrun, horovodrun or srun. Imports no torch."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from open_clap.errors import InputError
from training.distributed.cores import cgroup_cores
from training.settings.data import usable_cores

Launcher = Literal["torchrun", "horovodrun", "srun"]

VARIABLES: dict[Launcher, tuple[str, ...]] = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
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
    """The ranks that share the GPUs which this one sees."""


def find_placement(env: Mapping[str, str] = os.environ) -> Placement:
    """The innermost launcher wins: under `srun torchrun`, SLURM's variables count the nodes."""
    for launcher, names in VARIABLES.items():
        if names[0] in env and names[1] in env:
            rank, size, local_rank = (_number(env, name, 0) for name in names[:3])
            local_size = _srun_sharers(env) if launcher == "srun" else _number(env, names[3], 1)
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
    # srun may have bound each rank to a part of the allocation. torchrun's ranks share an affinity.
    together = allocated if place.launcher == "srun" and allocated else own
    ranks = _srun_local_size(os.environ) if place.launcher == "srun" else place.local_size
    limits = [limit for limit in (together, allocated, cgroup_cores()) if limit]
    return max(1, min(own, int(min(limits) / max(1, ranks))))


def slurm_endpoint(env: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Where a job's processes meet. Every node works out the same, unless MASTER_* say."""
    job, step = _number(env, "SLURM_JOB_ID", 0), _number(env, "SLURM_STEP_ID", 0)
    # Consecutive jobs can share a node, and a port stays taken for a while after its use.
    turn = (step + _number(env, "SLURM_RESTART_COUNT", 0)) % PORTS_PER_JOB
    port = _number(env, "MASTER_PORT", PORTS[(job * PORTS_PER_JOB + turn) % len(PORTS)])
    if address := env.get("MASTER_ADDR"):
        return address, port
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
    try:
        first = _scontrol("hostnames", nodes).split()[0]
        # SLURM's name for a node need not be one that resolves.
        return re.findall(r"NodeAddr=(\S+)", _scontrol("node", first))[0], port
    except (IndexError, OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            f"scontrol did not give the address of the first of the nodes {nodes!r} ({error}): "
            "set MASTER_ADDR to it"
        ) from error


def _srun_local_size(env: Mapping[str, str]) -> int:
    """Read this node's count of tasks from a list such as `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number(env, "SLURM_NODEID", 0)
    return counts[node] if node < len(counts) else 1


def _srun_sharers(env: Mapping[str, str]) -> int:
    # Counts such as `4(x2),3`, of which the first is the largest.
    tasks = int(re.findall(r"\d+", env.get("SLURM_STEP_TASKS_PER_NODE", "1"))[0])
    bound = "SLURM_GPUS_PER_TASK" in env or "SLURM_GPU_BIND" in env
    return 1 if bound else tasks


def _scontrol(*what: str) -> str:
    return subprocess.run(
        ["scontrol", "show", *what], capture_output=True, text=True, check=True
    ).stdout


def _number(env: Mapping[str, str], name: str, default: int) -> int:
    if not (text := env.get(name, str(default))).isdecimal():
        raise InputError(f"the environment variable {name} must be a whole number, got {text!r}")
    return int(text)
