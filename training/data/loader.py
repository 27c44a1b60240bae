"""Make batches in worker processes, and move them to the device ahead of their use."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from open_clap.errors import InputError
from training.data.batch import Batch
from training.settings.sections import DataConfig

Plan = TypeVar("Plan")


def load_batches(
    make_batch: Callable[[Plan], Batch],
    plans: Iterable[Plan],
    config: DataConfig,
    device: torch.device,
) -> Generator[Batch, None, None]:
    """Yield `make_batch(plan)` for each plan, in order, on the device."""
    loader = DataLoader(
        _Batches(make_batch),
        sampler=plans,
        batch_size=None,
        num_workers=config.workers,
        prefetch_factor=config.prefetch_factor if config.workers else None,
        pin_memory=device.type == "cuda",
        # Or starting the loader would draw from the generator that dropout uses.
        generator=torch.Generator(),
    )
    batches = map(_unless_failed, loader)
    yield from _copy_ahead(batches, device) if device.type == "cuda" else batches


@dataclass(frozen=True)
class _Batches(Dataset):
    make_batch: Callable[[Any], Batch]

    def __getitem__(self, plan: Any) -> Batch | InputError:
        try:
            return self.make_batch(plan)
        except InputError as error:
            # Raised in a worker, it would come back with a traceback in its message.
            return error


def _unless_failed(result: Batch | InputError) -> Batch:
    if isinstance(result, InputError):
        raise result
    return result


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
        for tensor in moved.tensors().values():
            # Or the next copy could reuse this memory while the step still reads it.
            tensor.record_stream(computing)
        yield moved
