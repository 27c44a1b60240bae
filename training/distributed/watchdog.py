"""End a job in which no rank moves any more, and say which rank holds it up.

A limit on each collective could not tell a hang from a wait for a rank that is busy. So a thread in
each rank looks at where the main thread is, and the job hangs only if none has moved for long.
"""

import json
import os
import platform
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from training.distributed.world import World

LOOKS_PER_TIMEOUT = 20
MAX_SECONDS_BETWEEN_LOOKS = 1.0
ROLL_CALL_SECONDS = 3
SECONDS_TO_SAVE = 60
# Added to the count of moves, it brings all ranks to the roll call.
ALARM = 1 << 50
RANKS_SHOWN = 8

_results = 0


def note_result() -> None:
    """Tell the watchdog that the process has made progress.

    This is for a thread that mostly waits at one place for other processes, but does get results.
    """
    global _results
    _results += 1


@contextmanager
def watched(world: World, store: Any, timeout: float | None) -> Iterator[None]:
    if timeout is None:
        yield
        return
    watchdog = _Watchdog(world, store, timeout)
    watchdog.start()
    try:
        yield
    finally:
        watchdog.done.set()
        watchdog.join()


class _StoreLostError(Exception):
    """Ends the watch, in a process that is ending anyway."""


class _Watchdog(threading.Thread):
    def __init__(self, world: World, store: Any, timeout: float) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self._world, self._store, self._timeout = world, store, timeout
        self._watched = threading.get_ident()
        self._asker = ThreadPoolExecutor(1)

    def run(self) -> None:
        pause = min(self._timeout / LOOKS_PER_TIMEOUT, MAX_SECONDS_BETWEEN_LOOKS)
        before, moves, still = None, 0, 0.0
        with self._asker, suppress(_StoreLostError):
            while not self.done.wait(pause):
                stack = [
                    (frame.f_code, line) for frame, line in traceback.walk_stack(self._frame())
                ]
                now = self._world.milestones, _results, stack
                total = self._ask(self._store.add, "moves", int(now != before))
                # Pauses are counted and no clock is read, or a suspended job would seem stuck.
                still = still + pause if total == moves else 0
                before, moves = now, total
                if still > self._timeout or total >= ALARM:
                    self._roll_call()
                # A rank that is deep in long work would hear of it only at its next collective.
                if self._ask(self._store.add, "stops", int(self._world.stop.has_signal)):
                    self._world.stop.request()

    def _frame(self) -> Any:
        return sys._current_frames()[self._watched]

    def _ask(self, request: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self._asker.submit(request, *arguments).result(self._timeout)
        except (RuntimeError, TimeoutError) as error:
            lost = f"rank {self._world.rank} has lost touch with rank 0 or its launcher"
            print(f"error: {lost}", file=sys.stderr, flush=True)
            # If only the launcher has died, the ranks can still save.
            self._world.stop.request()
            if isinstance(error, TimeoutError) or not self.done.wait(SECONDS_TO_SAVE):
                os._exit(1)
            raise _StoreLostError from None

    def _roll_call(self) -> NoReturn:
        world, store = self._world, self._store
        stack = traceback.extract_stack(self._frame())
        place = f"on {platform.node()} is stuck at {stack[-1].filename}:{stack[-1].lineno}"
        self._ask(store.add, "moves", 0 if self._ask(store.add, "moves", 0) >= ALARM else ALARM)
        self._ask(store.set, f"roll/{world.rank}", json.dumps([world.milestones, place]))
        time.sleep(ROLL_CALL_SECONDS if world.size > 1 else 0)
        answers = {
            rank: json.loads(self._ask(store.get, f"roll/{rank}"))
            for rank in range(world.size)
            if self._ask(store.check, [f"roll/{rank}"])
        }
        fewest = min(milestones for milestones, _ in answers.values())
        silent = {rank: "does not answer" for rank in range(world.size) if rank not in answers}
        blamed = silent or {rank: at for rank, (count, at) in answers.items() if count == fewest}
        if world.rank in blamed:
            print(f"rank {world.rank} is at:", *stack.format(), sep="\n", file=sys.stderr)
        if world.rank == min(answers):
            named = [f"rank {rank} {state}" for rank, state in blamed.items()][:RANKS_SHOWN]
            limit = f"--hang-timeout {self._timeout:g} s"
            print(f"error: no rank has moved for {limit}: {'; '.join(named)}", file=sys.stderr)
        sys.stderr.flush()
        # The first to exit takes the others with it, and maybe the store.
        time.sleep(ROLL_CALL_SECONDS if world.size > 1 else 0)
        os._exit(1)
