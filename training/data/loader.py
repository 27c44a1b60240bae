"""Make batches in worker processes, and move them to the device ahead of their use."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import torch

from training.data.batch import Batch
from training.data.workers import in_workers
from training.settings.data import DataConfig

Plan = TypeVar("Plan")


def load_batches(
    make_batch: Callable[[Plan], Batch],
    plans: Iterable[Plan],
    config: DataConfig,
    device: torch.device,
) -> Generator[Batch, None, None]:
    """Yield `make_batch(plan)` for each plan, in order, on the device."""
    batches = in_workers(
        make_batch,
        plans,
        config.workers,
        prefetch_factor=config.prefetch_factor if config.workers else None,
        pin_memory=device.type == "cuda",
    )
    for batch in _copy_ahead(batches, device) if device.type == "cuda" else batches:
        yield batch.in_floats()


def _copy_ahead(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Copy pinned batches on a stream of their own.

    The host runs ahead of the device, so each copy overlaps the steps that are still queued.
    """
    copying = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(copying):
            moved = batch.to(device)
        computing = torch.cuda.current_stream(device)
        computing.wait_stream(copying)
        parts = filter(None, [moved, moved.teacher])
        for tensor in (tensor for part in parts for tensor in part.tensors().values()):
            # Or the next copy could reuse this memory while the step still reads it.
            tensor.record_stream(computing)
        yield moved
