"""Collectives through `torch.distributed`."""

import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from open_clap.errors import InputError
from open_clap.messages import first_line
from training.distributed.launcher import Placement
from training.settings.sections import HardwareConfig

# Ranks may wait for one that is busy. A real hang is the watchdog's to end, since it can tell.
PATIENCE = timedelta(days=7)


class TorchCollectives:
    def __init__(self, store: Any, place: Placement, device: torch.device, backend: str) -> None:
        try:
            dist.init_process_group(
                backend,
                store=store,
                rank=place.rank,
                world_size=place.size,
                timeout=PATIENCE,
                device_id=device if backend == "nccl" else None,
            )
            self._size, self._host_group = place.size, new_host_group()
        except RuntimeError as error:
            if "gloo" not in str(error).lower():
                raise
            interface = os.environ.get("GLOO_SOCKET_IFNAME") or "not set"
            raise InputError(
                f"gloo did not connect rank {place.rank} to the others. GLOO_SOCKET_IFNAME "
                f"({interface}) names the network interface that leads to them: {first_line(error)}"
            ) from error

    def sum(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self._group(tensor))

    def gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty(self._size, *tensor.shape)
        dist.all_gather(list(gathered), tensor, group=self._group(tensor))
        return gathered

    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, src=0, group=self._group(tensor))

    def gather_objects(self, value: Any) -> list[Any]:
        values = [None] * self._size
        dist.all_gather_object(values, value, group=self._host_group)
        return values

    def close(self) -> None:
        dist.destroy_process_group()

    def _group(self, tensor: Tensor) -> Any:
        return self._host_group if tensor.is_cpu else None


def new_host_group() -> Any:
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def choose_backend(config: HardwareConfig, device: torch.device, *, gpus_shared: bool) -> str:
    """Choose NCCL if every rank has its own GPU. It refuses two on one, which gloo allows."""
    own_gpu = device.type == "cuda" and not gpus_shared
    if config.dist_backend == "nccl" and not own_gpu:
        raise InputError("--dist-backend nccl needs a GPU for each process: use gloo")
    return "nccl" if own_gpu and config.dist_backend != "gloo" else "gloo"
