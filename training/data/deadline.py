"""Give up on a read that hangs, as one from a lost file server does."""

import os
import threading
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from open_clap.errors import AudioError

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
