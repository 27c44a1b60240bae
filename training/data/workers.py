"""Run a function over many inputs in worker processes."""

import atexit
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from open_clap.errors import InputError
from training.distributed.allocator import keep_freed_memory
from training.distributed.stopping import ignore_stop_signals
from training.distributed.watchdog import note_result

Plan = TypeVar("Plan")
Result = TypeVar("Result")


def in_workers(
    function: Callable[[Plan], Result], plans: Iterable[Plan], workers: int, **options: Any
) -> Iterator[Result]:
    """Yield `function(plan)` for each plan, in order. `options` are a DataLoader's."""
    loader = DataLoader(
        _Calls(function),
        sampler=plans,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        # Or starting the loader would draw from the generator that dropout uses.
        generator=torch.Generator(),
        worker_init_fn=_set_up_worker,
        **options,
    )
    # Python ends its children with SIGTERM when it exits, and then waits for them.
    atexit.unregister(_kill_children)
    atexit.register(_kill_children)
    for result in loader:
        note_result()
        if isinstance(result, InputError):
            raise result
        yield result


@dataclass(frozen=True)
class _Calls(Dataset):
    function: Callable[[Any], Any]

    def __getitem__(self, plan: Any) -> Any:
        try:
            return self.function(plan)
        except InputError as error:
            # Raised in a worker, it would come back with a traceback in its message.
            return error


def _set_up_worker(_: int) -> None:
    # A worker that died of one would crash its rank before that could save.
    ignore_stop_signals()
    keep_freed_memory()


def _kill_children() -> None:
    for child in multiprocessing.active_children():
        if child.daemon:
            child.kill()


def _unchanged(result: Result) -> Result:
    return result
