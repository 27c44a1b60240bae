"""Horovod: its collectives, and the exchange of gradients through them."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from open_clap.errors import InputError
from open_clap.messages import first_line
from training.distributed.launcher import Placement
from training.distributed.parallel import Parallel
from training.distributed.world import PATIENCE, World
from training.settings.installation import shipped_folder

# ---- Collectives through Horovod, started by horovodrun or by any other launcher.

DEFAULTS = {
    # Or which gradients travel together, and with it their rounding, would depend on timing.
    "HOROVOD_DISABLE_GROUP_FUSION": "1",
    "HOROVOD_STALL_CHECK_DISABLE": "1",
    "HOROVOD_GLOO_TIMEOUT_SECONDS": str(int(PATIENCE.total_seconds())),
}


def import_horovod() -> Any:
    remedy = f"{shipped_folder('slurm') / 'build_horovod.sh'} builds it"
    try:
        import horovod.torch as hvd

        # Horovod imports even if its extension for torch was not built, and then lacks this.
        from horovod.torch import allgather  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"Horovod is not installed, or not for this torch ({first_line(error)}): {remedy}"
        ) from error
    return hvd


def require_horovod(device: torch.device) -> None:
    if not import_horovod().cuda_built() and device.type == "cuda":
        script = shipped_folder("slurm") / "build_horovod.sh"
        raise InputError(f"Horovod was built for the CPU: run {script} nccl, or use --device cpu")


def horovod_connects_itself(place: Placement) -> bool:
    """Whether Horovod finds the other ranks alone. horovodrun over MPI appears as mpirun."""
    if place.launcher == "mpirun":
        return import_horovod().mpi_built()
    return place.launcher == "horovodrun"


class HorovodCollectives:
    def __init__(self) -> None:
        for name, value in DEFAULTS.items():
            os.environ.setdefault(name, value)
        self._hvd = import_horovod()
        self._hvd.init()

    def sum(self, tensor: Tensor) -> None:
        self._hvd.allreduce_(tensor, op=self._hvd.Sum)

    def gather(self, tensor: Tensor) -> Tensor:
        return self._hvd.allgather(tensor.detach()[None])

    def broadcast(self, tensor: Tensor) -> None:
        self._hvd.broadcast_(tensor, root_rank=0)

    def gather_objects(self, value: Any) -> list[Any]:
        # By default the name is the value's type, and ranks whose names differ never meet.
        return self._hvd.allgather_object(value, name="objects")

    def close(self) -> None:
        self._hvd.shutdown()


def stand_in_for_horovodrun(store: Any, host: str, place: Placement) -> None:
    """Start Horovod's meeting point on rank 0, and set the variables that lead each rank to it."""
    import psutil
    from horovod.runner.gloo_run import create_slot_env_vars
    from horovod.runner.http.http_server import RendezvousServer

    address = own_address(host)
    store.set(f"horovod/{place.rank}", socket.gethostname())
    hosts = [store.get(f"horovod/{rank}").decode() for rank in range(place.size)]
    slots = _slots(hosts)
    if place.rank == 0:
        server = RendezvousServer()
        port = server.start()
        server.init(slots)
        store.set("horovod/server", f"{address} {port}")
    server_address, server_port = store.get("horovod/server").decode().split()
    os.environ.update(
        create_slot_env_vars(slots[place.rank]),
        HOROVOD_GLOO_RENDEZVOUS_ADDR=server_address,
        HOROVOD_GLOO_RENDEZVOUS_PORT=server_port,
        HOROVOD_CONTROLLER="gloo",
        HOROVOD_CPU_OPERATIONS="gloo",
    )
    for interface, found in psutil.net_if_addrs().items():
        if address in (one.address for one in found):
            os.environ.setdefault("HOROVOD_GLOO_IFACE", interface)


def own_address(towards: str) -> str:
    """This machine's address on the network that leads to a host. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((towards, 1))
        return probe.getsockname()[0]


def _slots(hosts: list[str]) -> list[Any]:
    """Each rank's place on its host, and among the ranks that have that place on theirs."""
    from horovod.runner.common.util.hosts import SlotInfo

    local = [hosts[:rank].count(host) for rank, host in enumerate(hosts)]
    return [
        SlotInfo(
            hostname=host,
            rank=rank,
            size=len(hosts),
            local_rank=local[rank],
            local_size=hosts.count(host),
            cross_rank=local[:rank].count(local[rank]),
            cross_size=local.count(local[rank]),
        )
        for rank, host in enumerate(hosts)
    ]


# ---- Average gradients through Horovod, a bucket at a time while the backward pass goes on.
# `hvd.DistributedOptimizer` does this within each optimizer's step. Here it is done before them
# all, so that unscaling, clipping and the choice to skip see the same whole gradient on every rank.

BUCKET_BYTES = 25 << 20


class HorovodReplicated(Parallel):
    def __init__(self, model: nn.Module, world: World) -> None:
        super().__init__(model)
        self._hvd = import_horovod()
        world.copy_from_main(list(model.state_dict().values()))
        self._hooks: list[Any] = []
        self._handles: list[Any] = []
        self._holding = False
        self.drop_frozen()

    def drop_frozen(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._buckets: list[list[nn.Parameter]] = [[]]
        filled = 0
        for parameter in reversed([one for one in self.model.parameters() if one.requires_grad]):
            if filled >= BUCKET_BYTES:
                self._buckets.append([])
                filled = 0
            self._buckets[-1].append(parameter)
            filled += parameter.nbytes
            hook = partial(self._gradient_ready, len(self._buckets) - 1)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
        self._ready = [0] * len(self._buckets)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False

    def await_gradients(self) -> None:
        if len(self._handles) < len(self._buckets):
            lacking = (
                n for n, x in self.model.named_parameters() if x.requires_grad and x.grad is None
            )
            raise InputError(
                f"{next(lacking, 'a parameter')} got no gradient, which Horovod needs at every "
                "step: freeze it with requires_grad_(False), or give --parallel ddp"
            )
        for handle in self._handles:
            self._hvd.synchronize(handle)
        self._ready, self._handles = [0] * len(self._buckets), []

    def _gradient_ready(self, number: int, _: nn.Parameter) -> None:
        if self._holding:
            return
        self._ready[number] += 1
        if self._ready[number] == len(self._buckets[number]):
            gradients = [parameter.grad for parameter in self._buckets[number]]
            # Horovod remembers a name's shapes, which freezing changes.
            name = f"gradients.{number}.of.{len(self._hooks)}"
            # Horovod divides the sum by the number of ranks.
            handle = self._hvd.grouped_allreduce_async_(gradients, name=name)
            self._handles.append(handle)
