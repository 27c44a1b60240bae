"""Give each rank a GPU, and set it up."""

import json
import logging
import os
import socket
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import torch

from open_clap.devices import require_code_for
from open_clap.errors import InputError
from training.distributed.launcher import Placement
from training.settings.sections import HardwareConfig

log = logging.getLogger(__name__)

# ---- Prepare this process to compute on its GPU.


def set_up_cuda(device: torch.device) -> None:
    """Make `device` the current GPU, and check that this build of torch can run on it."""
    torch.cuda.set_device(device)
    require_code_for(device)
    # cuDNN's attention makes a new plan for each shape, and captions come in many.
    torch.backends.cuda.enable_cudnn_sdp(False)


# ---- Give each rank a GPU of its own where that is possible, and find out whether any share one.
# A launcher may show a rank all of its node's GPUs, one of them or a few, each numbered from 0, and
# its variables do not reliably say which it did. So the ranks compare the UUIDs of what they see.


@dataclass(frozen=True, kw_only=True)
class VisibleGpus:
    """What one rank sees."""

    host: str
    uuids: list[str]
    """In the order of the rank's device indices. Empty for a rank on the CPU."""
    choices: list[int]
    """The indices that the rank may take, the preferred one first."""
    allocated: int = 0
    """The GPUs that SLURM gave the ranks on this node, seen or not."""


def assign_gpu(
    config: HardwareConfig, device: torch.device, place: Placement, store: Any
) -> tuple[torch.device, bool]:
    """Return this rank's device, and whether any two ranks share a GPU. All ranks must call it."""
    ranks = _exchange(_visible_gpus(config, device), place, store)
    without = [rank for rank, seen in enumerate(ranks) if not seen.uuids]
    if len(without) == len(ranks):
        return device, False
    if without:
        raise InputError(
            f"rank {without[0]} on {ranks[without[0]].host} has no GPU, though other ranks do: "
            "give every rank one, or use --device cpu"
        )
    indices = choose_gpus(ranks)
    if sharing := describe_sharing(ranks, indices):
        log.warning(sharing)
    return torch.device("cuda", indices[place.rank]), bool(sharing)


def choose_gpus(ranks: list[VisibleGpus]) -> list[int]:
    """Give each rank the index of its least used choice. Those with few choices go first."""
    users: Counter[tuple[str, str]] = Counter()
    indices = [0] * len(ranks)
    for rank, seen in sorted(enumerate(ranks), key=lambda item: len(item[1].choices)):
        loads = [users[seen.host, seen.uuids[index]] for index in seen.choices]
        indices[rank] = seen.choices[loads.index(min(loads))]
        users[seen.host, seen.uuids[indices[rank]]] += 1
    return indices


def describe_sharing(ranks: list[VisibleGpus], indices: list[int]) -> str | None:
    """Describe the first node on which ranks share a GPU, if there is one."""
    for host in dict.fromkeys(seen.host for seen in ranks):
        local = [(seen, i) for seen, i in zip(ranks, indices, strict=True) if seen.host == host]
        used = len({seen.uuids[index] for seen, index in local})
        if used == len(local):
            continue
        visible = {uuid for seen, _ in local for uuid in seen.uuids}
        total = max(len(visible), *(seen.allocated for seen, _ in local))
        sharing = f"{len(local)} ranks on {host} share {used} GPU{'s' * (used > 1)}"
        cost = "which is slow and rules out NCCL"
        if total > used:
            remedy = "leave out --device cuda:N, or have the launcher bind them to different GPUs"
            return f"{sharing} of the job's {total} there, {cost}: {remedy}"
        return f"{sharing}, {cost}: start fewer ranks, or let them see more GPUs"
    return None


def _visible_gpus(config: HardwareConfig, device: torch.device) -> VisibleGpus:
    count = torch.cuda.device_count() if device.type == "cuda" else 0
    # This opens no context on any of them.
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    choices = [(device.index + offset) % count for offset in range(count)]
    allocated = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return VisibleGpus(
        host=socket.gethostname(),
        uuids=uuids,
        choices=choices[:1] if ":" in config.device else choices,
        allocated=int(allocated) if allocated.isdecimal() else 0,
    )


def _exchange(own: VisibleGpus, place: Placement, store: Any) -> list[VisibleGpus]:
    store.set(f"gpus/{place.rank}", json.dumps(asdict(own)))
    texts = store.multi_get([f"gpus/{rank}" for rank in range(place.size)])
    # Rank 0 may hold the store, and must not end on an error before the others have read it.
    store.set(f"gpus/read/{place.rank}", "")
    if place.rank == 0:
        store.wait([f"gpus/read/{rank}" for rank in range(place.size)])
    return [VisibleGpus(**json.loads(text)) for text in texts]
