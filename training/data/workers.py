"""Read in worker processes and threads, none of which can hang a job."""

import atexit
import gc
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from signal import Signals
from threading import Timer
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils import signal_handling

from open_clap.collector import without_collecting
from open_clap.errors import AudioError, InputError
from training.distributed.launcher import keep_freed_memory
from training.distributed.stopping import ignore_stop_signals
from training.distributed.watchdog import note_result

# ---- Give up on a read that hangs, as one from a lost file server does.

Result = TypeVar("Result")


class Deadline:
    """Runs reads in a thread. No signal ends a blocked read, so a thread that hangs is left."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._owner: int | None = None

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return Deadline, (self.seconds,)

    def run(self, read: Callable[[], Result], name: str) -> Result:
        # A forked worker has none of its parent's threads.
        if self._owner != os.getpid():
            self._start()
        self._requests.put(read)
        try:
            result, error = self._answers.get(timeout=self.seconds)
        except Empty:
            self._owner = None
            raise AudioError(f"{name}: not read within --read-timeout {self.seconds:g} s") from None
        if error:
            raise error
        return result

    def _start(self) -> None:
        self._requests: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._answers: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()
        threading.Thread(target=_serve, args=(self._requests, self._answers), daemon=True).start()
        weakref.finalize(self, self._requests.put, None)
        self._owner = os.getpid()


def _serve(requests: SimpleQueue, answers: SimpleQueue) -> None:
    while read := requests.get():
        try:
            answers.put((read(), None))
        except Exception as error:
            answers.put((None, error))
        # It may refer to the deadline, whose end is what ends this thread.
        del read


# ---- Run a function over many inputs in worker processes.

SECONDS_TO_FINISH = 2

Plan = TypeVar("Plan")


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
        worker_init_fn=set_up_worker,
        **options,
    )
    # Python ends its children with SIGTERM when it exits, and then waits for them.
    atexit.unregister(_kill_children)
    atexit.register(_kill_children)
    with without_collecting():  # until each worker is set up
        results = iter(loader)
    for result in _watched(results) if workers else results:
        note_result()
        if isinstance(result, InputError):
            raise result
        yield result


def _watched(iterator: Any) -> Iterator[Any]:
    """Pass on a DataLoader's results, and raise an `InputError` if one of its workers dies.

    torch would raise from a signal handler, perhaps in the middle of an optimizer step, after which
    nothing could be saved. So its handler knows the workers only while a result is awaited.
    """
    workers, key = iterator._workers, id(iterator)
    signal_handling._remove_worker_pids(key)
    iterator._worker_pids_set = False
    try:
        while True:
            signal_handling._set_worker_pids(key, tuple(worker.pid for worker in workers))
            try:
                _require_alive(workers)
                result = next(iterator)
            except StopIteration:
                return
            except RuntimeError:
                _require_alive(workers)
                raise
            finally:
                signal_handling._remove_worker_pids(key)
            yield result
    finally:
        # One that waits for a silent server would hold up the end of the run.
        timer = Timer(SECONDS_TO_FINISH, lambda: [worker.kill() for worker in workers])
        timer.daemon = True
        timer.start()
        iterator._shutdown_workers()
        timer.cancel()


def _require_alive(workers: Iterable[Any]) -> None:
    for worker in workers:
        if code := worker.exitcode:
            how = f"was ended by {Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise InputError(
                f"a loader process {how}. If memory ran out, give fewer --workers or a lower "
                "--prefetch-factor"
            )


@dataclass(frozen=True)
class _Calls(Dataset):
    function: Callable[[Any], Any]

    def __getitem__(self, plan: Any) -> Any:
        try:
            # The caller's autocast is for its model. A forked worker inherits it too.
            with torch.autocast("cpu", enabled=False):
                return self.function(plan)
        except InputError as error:
            # Raised in a worker, it would come back with a traceback in its message.
            return error


def set_up_worker(_: int) -> None:
    # A worker that died of one would crash its rank before that could save.
    ignore_stop_signals()
    keep_freed_memory()
    # Never free the garbage that a fork brought along: an FFmpeg filter graph would wait for ever
    # for its threads, which stayed in the parent.
    gc.freeze()
    gc.enable()


def _kill_children() -> None:
    for child in multiprocessing.active_children():
        if child.daemon:
            child.kill()


def _unchanged(result: Result) -> Result:
    return result
