"""How a run ends early: it diverges, or a signal or a job script's file asks it to stop."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
STOP_FILE_VARIABLE = "OPEN_CLAP_STOP_FILE"
STALLED_SECONDS = 2
STOPPED = "stopped_at_step"
"""The one key in the result of a run that was asked to stop, and saved."""

T = TypeVar("T")


class DivergedError(RuntimeError):
    """Training can no longer make progress."""


class StoppedError(Exception):
    """Raised on all ranks at the same point, once any was asked to stop."""


class SavedAndInterrupted(KeyboardInterrupt):
    """The Ctrl-C that stopped a run, passed on to the caller once the run is saved."""

    def __init__(self, result: Mapping[str, Any]) -> None:
        super().__init__("the run is saved")
        self.result = result


class _GaveUp(BaseException):
    """Ends a wait for data, or long work. No reader's `except Exception` is to catch it."""


class StopRequest:
    """Records that the run was asked to stop.

    Until there is something to save, a signal just ends the process.
    """

    def __init__(self, leads_node: bool = False) -> None:
        """The rank that `leads_node` looks for the file, and answers a Ctrl-C."""
        name = os.environ.get(STOP_FILE_VARIABLE)
        self._file, self._leads_node = Path(name) if name else None, leads_node
        self._requested = self._acting = self._interrupted = False
        self._waiting_since = inf
        self.has_signal = False
        """Set even while the main thread waits in a collective, where no handler can run."""

    def request(self) -> None:
        self._requested = True

    def _on_signal(self, number: int, _: object) -> None:
        repeated, self._requested = self._requested, True
        self._interrupted |= number == signal.SIGINT
        if number == signal.SIGINT and self._leads_node and not repeated:
            # Not print, which may be what the signal has interrupted.
            with suppress(OSError):
                os.write(2, b"\nStopping once this step is done and saved\n")
        if self._is_stalled():
            self._waiting_since = inf
            raise _GaveUp

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Take note of signals. A launcher may pass one on twice, so a repeat means no more."""
        # Only the main thread may set handlers.
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._on_signal) for number in SIGNALS}
        done = threading.Event()
        with _arriving_signals() as arrived:
            watcher = threading.Thread(target=self._watch, args=(done, arrived), daemon=True)
            watcher.start()
            try:
                yield
            finally:
                done.set()
                watcher.join()
                for number, handler in before.items():
                    signal.signal(number, handler)

    @contextmanager
    def acting_on_requests(self) -> Iterator[None]:
        """Act on stop requests inside this block. One that comes later waits for the next run."""
        self._acting = True
        try:
            yield
        finally:
            self._acting = False

    def unless_stalled(self, wait: Callable[[], T]) -> T | None:
        """Wait for data or work, but return None if that takes long and the run is to stop."""
        with suppress(_GaveUp):
            self._waiting_since = monotonic()
            try:
                return wait()
            finally:
                self._waiting_since = inf
        return None

    def is_pending(self) -> bool:
        return self._acting and (self._requested or (self._leads_node and self._has_file()))

    def pass_on_interrupt(self, result: Mapping[str, Any]) -> None:
        """Raise the `KeyboardInterrupt` that was held back, so that a loop over runs ends too."""
        if self._interrupted:
            raise SavedAndInterrupted(result)

    def _has_file(self) -> bool:
        return bool(self._file and self._file.exists())

    def _is_stalled(self) -> bool:
        return self._acting and monotonic() - self._waiting_since > STALLED_SECONDS

    def _watch(self, done: threading.Event, arrived: socket.socket) -> None:
        """Note signals, and signal a stalled main thread, as nothing else ends a blocking read."""
        while not done.wait(STALLED_SECONDS / 4):
            with suppress(BlockingIOError):
                self.has_signal |= any(number in SIGNALS for number in arrived.recv(4096))
            if self._is_stalled() and (self._requested or self._has_file()):
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def leave_marker(self) -> None:
        """Tell the job script, since a launcher's exit code does not, that the run is to go on."""
        with suppress(OSError):
            if self._file and self._leads_node:
                self._file.write_text("saved\n")


@contextmanager
def _arriving_signals() -> Iterator[socket.socket]:
    """Yield a socket that gets each signal's number at once, before Python runs its handler."""
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        _keep_from_children()
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(before)


@cache
def _keep_from_children() -> None:
    """Keep a forked child from writing its own signals to that socket."""
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def ignore_stop_signals() -> None:
    """Ignore the signals that stop a run.

    This is for processes that must outlive one, which SLURM and terminals send to all alike.
    """
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
