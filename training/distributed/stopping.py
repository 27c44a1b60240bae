"""How a run ends early: it diverges, or a signal or a job script's file asks it to stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
STOP_FILE_VARIABLE = "OPEN_CLAP_STOP_FILE"
STOPPED = "stopped_at_step"
"""The one key in the result of a run that was asked to stop, and saved."""


class DivergedError(RuntimeError):
    """Training can no longer make progress."""


class StoppedError(Exception):
    """Raised on all ranks at the same point, once any was asked to stop."""


class StopRequest:
    """Records that the run was asked to stop.

    Until there is something to save, a signal just ends the process.
    """

    def __init__(self, leads_node: bool = False) -> None:
        """The rank that `leads_node` looks for the file, and answers a Ctrl-C."""
        name = os.environ.get(STOP_FILE_VARIABLE)
        self._file = Path(name) if name and leads_node else None
        self._speaks = leads_node
        self._requested = self._acting = False

    def request(self) -> None:
        self._requested = True

    def _on_signal(self, number: int, _: object) -> None:
        repeated, self._requested = self._requested, True
        if number == signal.SIGINT and self._speaks and not repeated:
            # Not print, which may be what the signal has interrupted.
            with suppress(OSError):
                os.write(2, b"\nStopping once this step is done and saved\n")

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Take note of signals. A launcher may pass one on twice, so a repeat means no more."""
        # Only the main thread may set handlers.
        numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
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

    def is_pending(self) -> bool:
        return self._acting and (self._requested or bool(self._file and self._file.exists()))

    def leave_marker(self) -> None:
        """Tell the job script, since a launcher's exit code does not, that the run is to go on."""
        with suppress(OSError):
            if self._file:
                self._file.write_text("saved\n")


def ignore_stop_signals() -> None:
    """Ignore the signals that stop a run.

    This is for processes that must outlive one, which SLURM and terminals send to all alike.
    """
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
