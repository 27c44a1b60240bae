"""The processes of a job, this one's place among them, and their collectives."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from traceback import format_exception
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from open_clap.errors import AudioError, InputError
from open_clap.messages import first_line
from training.distributed.launcher import Placement
from training.distributed.stopping import StoppedError, StopRequest
from training.settings.sections import HardwareConfig

# ---- The processes of a job, and this one's place and device among them.

T = TypeVar("T")


class Collectives(Protocol):
    """A library's way to exchange tensors. Those on the CPU never wait in a GPU's queue."""

    def sum(self, tensor: Tensor) -> None:
        """Add up over the ranks, in place."""

    def gather(self, tensor: Tensor) -> Tensor:
        """Stack all ranks' tensors as (ranks, ...)."""

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a tensor with rank 0's."""

    def gather_objects(self, value: T) -> list[T]: ...


@dataclass(kw_only=True)
class World:
    """A job's ranks and their collectives.

    Every rank must call the same methods in the same order.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    collectives: Collectives | None = None
    """None for a process on its own."""
    stop: StopRequest = field(default_factory=StopRequest)
    milestones: int = 0
    """Counts points that all ranks pass. If the job hangs, the rank with the fewest holds it up."""
    shared_error: Exception | None = None
    """The latest one that all ranks raised at the same point. They can still save after it."""
    _deferred: Exception | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, value: Tensor) -> Tensor:
        """Add up over the ranks, on the tensor's device."""
        self.milestones += 1
        if self.collectives:
            value = value.clone(memory_format=torch.contiguous_format)
            self.collectives.sum(value)
        return value

    def mean(self, value: Tensor) -> Tensor:
        return self.sum(value / self.size)

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Do DDP's job for a few parameters that it does not hold. No gradient counts as zero."""
        if trained := [one for one in parameters if one.requires_grad]:
            own = [torch.zeros_like(one) if one.grad is None else one.grad for one in trained]
            means = self.mean(torch.cat([gradient.flatten() for gradient in own]))
            for one, mean in zip(trained, means.split([g.numel() for g in own]), strict=True):
                one.grad = torch.empty_like(one).copy_(mean.view(one.shape))

    def gather(self, value: Tensor) -> Tensor:
        """Stack all ranks' tensors, which must have one shape, as (ranks, ...)."""
        self.milestones += 1
        return self.collectives.gather(value.contiguous()) if self.collectives else value[None]

    def copy_from_main(self, tensors: list[Tensor]) -> None:
        self.milestones += 1
        for tensor in tensors:
            if self.collectives:
                self.collectives.broadcast(tensor)

    def gather_objects(self, value: T) -> list[T]:
        """List every rank's value, in rank order."""
        self.milestones += 1
        return self.collectives.gather_objects(value) if self.collectives else [value]

    def sync_errors(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any rank.

        If any has deferred an error, all raise here. If any was asked to stop, all do so.
        """
        error, self._deferred = self._deferred, None
        own = [error is not None, self.stop.is_pending(), *flags]
        failed, stopping, *agreed = self.sum(torch.tensor(own, dtype=torch.int32)).bool().tolist()
        if failed:
            self._raise_on_all(error)
        if stopping:
            raise StoppedError
        return agreed

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Keep an error, which may be this rank's alone, for all to raise in `sync_errors`."""
        try:
            yield
        except StoppedError:
            raise
        except Exception as error:
            self._deferred = self._deferred or error

    def stoppable(self, batches: Iterator[T], sync_errors: Callable[[], object]) -> Iterator[T]:
        """Pass batches on. If the next fails, or is given up for a stop, call `sync_errors`.

        The other ranks must call the same `sync_errors` before they use theirs.
        """
        while True:
            batch = None
            with self.deferring_errors():
                batch = self.stop.unless_stalled(lambda: next(batches))
            if batch is None:
                sync_errors()
                raise AssertionError("the ranks went on without a batch")
            yield batch

    def unless_stopped(self, action: Callable[[], T]) -> T:
        """Do as `run_on_all_ranks` does, but break long work off if the run is asked to stop."""
        result: Any = None
        with self.deferring_errors():
            result = self.stop.unless_stalled(action)
        self.sync_errors()
        return result

    def run_on_all_ranks(self, action: Callable[[], T]) -> T:
        """Run `action`, which must not communicate. An error on any rank is raised on all."""
        try:
            result = action()
        except Exception as error:
            self._raise_on_all(error)
            raise
        self._raise_on_all(None)
        return result

    def _raise_on_all(self, own: Exception | None) -> None:
        sent = own
        if own is not None and type(own) not in (InputError, AudioError):
            # Not every exception can be pickled, and none keeps its traceback.
            sent = RuntimeError(f"rank {self.rank} failed:\n{''.join(format_exception(own))}")
        if errors := [error for error in (own, *self.gather_objects(sent)) if error is not None]:
            self.shared_error = errors[0]
            raise errors[0]

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone; every rank gets its result, or its error."""
        result: Any = self.run_on_all_ranks(action if self.is_main else lambda: None)
        return self.gather_objects(result)[0]


# ---- Gather rows from all ranks in a way that gradients can flow back through.


def gather_rows(rows: Tensor, world: World) -> Tensor:
    """Join every rank's (batch, ...) into (ranks * batch, ...), in rank order.

    A row's gradient is the sum of what all ranks' losses ask of it. Once the parameters' gradients
    are averaged over the ranks, that makes the gradient of the mean of their losses.
    """
    return rows if world.size == 1 else _GatherRows.apply(rows, world)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, world: World) -> Tensor:
        context.world = world
        return world.gather(rows).flatten(0, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        world = context.world
        return world.sum(gradient).chunk(world.size)[world.rank], None


# ---- Collectives through `torch.distributed`.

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
