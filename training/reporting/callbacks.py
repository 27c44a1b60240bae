"""What is called after each step: the user's callbacks, and the profiler."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import profiler

from open_clap.errors import InputError
from open_clap.io.urls import require_secrets
from open_clap.plugins import load_plugin, reference_to, require_arguments
from training.distributed.world import World

log = logging.getLogger(__name__)

# ---- Call users' own objects, which the `callbacks` setting lists, as a run goes on.

EVENTS = ("on_step", "on_evaluation", "on_save")


class Callbacks:
    """Makes and calls users' callbacks, each of which may have any of these methods.

    - `on_step(state, result)`, on every rank, after each step.
    - `on_evaluation(state, metrics)`, on every rank.
    - `on_save(step, path)`, on rank 0 in the writer's thread, once a checkpoint is whole.
    """

    def __init__(self, entries: Sequence[Mapping[str, Any]] = ()) -> None:
        self._listeners: dict[str, list[Callable[..., Any]]] = {event: [] for event in EVENTS}
        for entry in entries:
            self._create(**entry)

    def listen(self, event: str, function: Callable[..., Any]) -> None:
        self._listeners[event].append(function)

    def call(self, event: str, *arguments: Any) -> None:
        for function in self._listeners[event]:
            function(*arguments)

    def _create(self, /, **arguments: Any) -> None:
        given = arguments.pop("class")
        require_secrets(arguments)
        name = f"the callback {given if isinstance(given, str) else reference_to(given)}"
        callback = load_plugin(given, "the callback") if isinstance(given, str) else given
        if not (events := [event for event in EVENTS if hasattr(callback, event)]):
            raise InputError(f"{name} has none of the methods {', '.join(EVENTS)}")
        if isinstance(given, str | type):
            require_arguments(callback, name, **arguments)
            callback = callback(**arguments)
        elif arguments:
            raise InputError(f"{name} is made already, and takes no {min(arguments)}")
        for event in events:
            self.listen(event, getattr(callback, event))


# ---- `--profile`: a trace of a few steps, and a table of where their time went.

# The first steps compile, and fill the caches.
SKIPPED_STEPS, TRACED_STEPS = 10, 3
TABLE_ROWS = 40


@contextmanager
def profiling(folder: Path, world: World, steps: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of the `steps` that are to come."""

    def write(trace: profiler.profile) -> None:
        folder.mkdir(exist_ok=True)
        trace.export_chrome_trace(str(folder / f"rank{world.rank}.json"))
        order = "self_cpu_time_total" if world.device.type == "cpu" else "self_device_time_total"
        table = trace.key_averages().table(sort_by=order, row_limit=TABLE_ROWS)
        (folder / f"rank{world.rank}.txt").write_text(table, encoding="utf-8")
        log.info("Wrote a trace and a table of operators to %s", folder)

    traced = min(TRACED_STEPS, max(steps, 1))
    skipped = max(0, min(SKIPPED_STEPS, steps - traced))
    warm = min(skipped, 1)
    schedule = profiler.schedule(wait=skipped - warm, warmup=warm, active=traced, repeat=1)
    activities = [profiler.ProfilerActivity.CPU]
    activities += [profiler.ProfilerActivity.CUDA] * (world.device.type == "cuda")
    with profiler.profile(
        activities=activities, schedule=schedule, on_trace_ready=write, record_shapes=True
    ) as trace:
        yield trace.step
