"""The processes of a job, and this one's place and device among them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from open_clap.devices import choose_device
from open_clap.errors import InputError
from training.settings.sections import HardwareConfig

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class World:
    """Every rank must call the same methods in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None
    """A gloo group for Python objects, so that they never wait in a GPU's queue."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def mean(self, value: Tensor) -> Tensor:
        """Average over the ranks, on the device."""
        if self.size == 1:
            return value
        share = value / self.size
        dist.all_reduce(share)
        return share

    def copy_from_main(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else []:
            dist.broadcast(tensor, src=0)

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def together(self, action: Callable[[], T]) -> T:
        """Run `action`, which must not communicate; an `InputError` on any rank stops them all."""
        try:
            result = action()
        except InputError as error:
            self.gather_objects(error)
            raise
        for failure in self.gather_objects(None):
            if failure:
                raise failure
        return result

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone; every rank gets its result, or its `InputError`."""
        result: Any = self.together(action if self.is_main else lambda: None)
        return self.gather_objects(result)[0]


@contextmanager
def join_world(config: HardwareConfig) -> Iterator[World]:
    """Connect to the processes that torchrun started. Without it, this one is the world."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = choose_device(config.device, int(os.environ.get("LOCAL_RANK", 0)))
    backend = _backend(config, device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device=device)
        return
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    yield World(device=device, rank=rank, size=size, host_group=dist.new_group(backend="gloo"))
    # Not after an error: the other ranks may be in a collective, and this would wait for them.
    dist.destroy_process_group()


def _backend(config: HardwareConfig, device: torch.device, local_ranks: int) -> str:
    # NCCL refuses two ranks on one GPU, which gloo allows.
    gpus = 1 if ":" in config.device else torch.cuda.device_count()
    own_gpu = device.type == "cuda" and local_ranks <= gpus
    if config.dist_backend == "nccl" and not own_gpu:
        raise InputError("--dist-backend nccl needs a GPU for each process: use gloo")
    return "nccl" if own_gpu and config.dist_backend != "gloo" else "gloo"
