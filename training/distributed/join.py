"""Connect this process to the others that its launcher started."""

import json
import logging
import os
import socket
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed as dist

from open_clap.devices import choose_device, require_code_for, require_jobs_gpus
from open_clap.errors import InputError
from open_clap.messages import first_line
from training.distributed.console import console
from training.distributed.horovod import (
    HorovodCollectives,
    horovod_connects_itself,
    own_address,
    require_horovod,
    stand_in_for_horovodrun,
)
from training.distributed.launcher import (
    Placement,
    find_placement,
    keep_freed_memory,
    mpirun_endpoint,
    mpirun_job,
    rank_cores,
    slurm_endpoint,
)
from training.distributed.stopping import StopRequest
from training.distributed.watchdog import watched
from training.distributed.world import TorchCollectives, World, choose_backend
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


# ---- Connect this process to the others that its launcher started.

POLL_SECONDS = 0.05


_joined: list[World] = []
"""The world of several ranks that this process is in now."""
_left_open: list[TorchCollectives | HorovodCollectives] = []
"""The collectives of one that an error has ended."""
_latest_store: list[Any] = []
"""Kept, so that rank 0's server is not closing just as a quicker rank comes to join again."""


@contextmanager
def join_world(config: HardwareConfig) -> Iterator[World]:
    """Connect to the other ranks, and set up this one's device. With no launcher, it is alone.

    Within a world, as when a callback evaluates, this yields the same one.
    """
    if _joined:
        yield _joined[0]
        return
    while _left_open:
        _left_open.pop().close()
    place = find_placement()
    device = choose_device(config.device, place.local_rank)
    # This fails at once if NCCL is asked for on a CPU.
    choose_backend(config, device, gpus_shared=False)
    if config.parallel == "horovod":
        require_horovod(device)
    elif place.launcher == "horovodrun":
        raise InputError("horovodrun started this process: add --parallel horovod, or use torchrun")
    # One rank of each node looks for the file, since others may see it late on a shared disk.
    stop = StopRequest(leads_node=place.local_rank == 0)
    world = World(device=device, rank=place.rank, size=place.size, stop=stop)
    if place.size == 1:
        _set_up(device, config, place)
        with watched(world, dist.HashStore(), config.hang_timeout):
            yield world
        return

    timeout = timedelta(seconds=config.join_timeout)
    collectives: TorchCollectives | HorovodCollectives | None = None
    if config.parallel == "horovod" and horovod_connects_itself(place):
        collectives = world.collectives = HorovodCollectives()
        store, name = _store_under_horovodrun(world, place, timeout), "open_clap"
    else:
        store, name = _launchers_store(place, timeout)
    own = dist.PrefixStore(name, store)
    with console(world.is_main):
        device, gpus_shared = assign_gpu(config, device, place, own)
    world.device, backend = device, choose_backend(config, device, gpus_shared=gpus_shared)
    _set_up(device, config, place)
    # A connection serves one request at a time, and the watchdog must get through.
    with watched(world, dist.PrefixStore(name, store.clone()), config.hang_timeout):
        if config.parallel != "horovod":
            collectives = TorchCollectives(own, place, device, backend)
        elif not collectives:
            stand_in_for_horovodrun(own, store.host, place)
            collectives = HorovodCollectives()
        world.collectives = collectives
        _left_open.append(collectives)
        _joined.append(world)
        try:
            yield world
        finally:
            _joined.clear()
    # The store must outlive every watchdog. After an error none of this is done, since the other
    # ranks may be in a collective, and this would wait for them.
    world.gather_objects(None)
    _left_open.pop().close()


def _set_up(device: torch.device, config: HardwareConfig, place: Placement) -> None:
    # Only once the ranks have met, so that none is left waiting for one that has refused.
    require_jobs_gpus(config.device, device)
    if device.type == "cuda":
        set_up_cuda(device)
    elif config.cuda_graphs:
        raise InputError("--cuda-graphs needs a GPU")
    else:
        keep_freed_memory()
    if config.threads:
        torch.set_num_threads(config.threads)
    elif device.type == "cpu" and place.launcher == "torchrun" and place.local_size > 1:
        # torchrun gives each rank one thread, however many cores there are.
        torch.set_num_threads(max(torch.get_num_threads(), rank_cores(place)))
    elif not any(name in os.environ for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")):
        # torch takes every core that it may run on, whoever else is there.
        torch.set_num_threads(min(torch.get_num_threads(), rank_cores(place)))
    if config.deterministic:
        # cuBLAS reads this when it is first used.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def _launchers_store(place: Placement, timeout: timedelta) -> tuple[Any, str]:
    """The store in which the ranks meet, and the prefix of their keys."""
    if place.launcher in ("srun", "mpirun"):
        address, port = slurm_endpoint() if place.launcher == "srun" else mpirun_endpoint(place)
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    try:
        store = next(dist.rendezvous("env://", place.rank, place.size, timeout=timeout))[0]
        _latest_store[:] = [store]
        return store, _name_of_attempt(store, place)
    except (dist.DistError, ValueError) as error:
        endpoint = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise InputError(
            f"rank {place.rank} of {place.size} did not meet the others at {endpoint}, which "
            f"MASTER_ADDR and MASTER_PORT can change: {first_line(error)}"
        ) from error


def _store_under_horovodrun(world: World, place: Placement, timeout: timedelta) -> Any:
    """Open a store for the watchdog, as Horovod has nothing that answers once a rank is stuck."""
    if not world.is_main:
        address, port = world.gather_objects(("", 0))[0]
        return dist.TCPStore(address, port, timeout=timeout)
    if place.launcher == "mpirun" and place.local_size < place.size:
        address = os.environ.get("MASTER_ADDR") or socket.gethostname()
    else:
        address = own_address(os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR", "localhost"))
    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False, timeout=timeout)
    world.gather_objects((address, store.port))
    return store


def _name_of_attempt(store: Any, place: Placement) -> str:
    """Agree on a new prefix for the store's keys, as torchrun can keep stale ones over a restart.

    Its count of restarts can differ between nodes, and a rank can die before it counts its own.
    So rank 0 hands out a new name, to each rank under a token that this attempt alone knows.
    """
    # Should two mpiruns come to one port, each still hears only its own ranks.
    tokens = f"open_clap/token/{mpirun_job() if place.launcher == 'mpirun' else ''}"
    if place.rank:
        token = uuid.uuid4().hex
        store.set(f"{tokens}/{place.rank}", token)
        name = store.get(f"open_clap/name/{token}").decode()
        store.add(f"{name}/joined", 1)
        return name
    name = f"open_clap/{uuid.uuid4().hex}"
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"{name}/joined", 0) < place.size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("not all ranks came")
        for token in store.multi_get([f"{tokens}/{rank}" for rank in range(1, place.size)]):
            store.set(f"open_clap/name/{token.decode()}", name)
        time.sleep(POLL_SECONDS)
    return name
