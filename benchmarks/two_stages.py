"""Set two teachers and a second stage against the same time spent on plain training.

    python -m benchmarks.two_stages DATA

The task is that of `time_to_quality`, and every run is `fast` on one core. The second stage goes on
from the first teacher, with half of its loss from both teachers' similarities.
"""

import argparse
import os
from pathlib import Path
from typing import Any

from benchmarks.sequences import write_task
from benchmarks.timed_runs import Run, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has esc10/ and fsdd/, as for the tests")
    parser.add_argument("--output", type=Path, default=Path("logs/two_stages"))
    parser.add_argument("--steps", type=int, default=150, help="of each teacher, and of the stage")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    output, seed = flags.output.absolute(), flags.seed
    if not (output / "task").exists():
        write_task(flags.data, output / "task")

    def run(name: str, seed: int, **changes: Any) -> float:
        given = Run(name, "fast", {"max_steps": flags.steps} | changes, seed)
        (end,) = measure(given, "dev", output, Path(), max(os.sched_getaffinity(0)))
        print(f"{name}: {end['seconds']:.0f} s, R@1 {end['R@1']:.3f}, R@10 {end['R@10']:.3f}")
        return end["seconds"]

    first = [run("teacher", one) for one in (seed, seed + 100)]
    teachers = [str(output / f"runs/teacher-{one}/run") for one in (seed, seed + 100)]
    seconds = sum(first) + run("second stage", seed + 200, teacher=teachers, pretrained=teachers[0])
    # A run's start and its first epoch's decoding are paid once, so two lengths give the rate.
    double = run("twice as long", seed, max_steps=2 * flags.steps)
    steps = flags.steps * (1 + (seconds - first[0]) / (double - first[0]))
    print(f"Both stages took {seconds:.0f} s, which is {steps:.0f} plain steps")
    run("plain", seed, max_steps=round(steps))


if __name__ == "__main__":
    main()
