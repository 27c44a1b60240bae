"""`--profile`: a trace of a few steps, and a table of where their time went."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from training.distributed.world import World

log = logging.getLogger(__name__)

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
