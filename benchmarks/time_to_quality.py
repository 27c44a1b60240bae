"""Plot retrieval against training time for `fast`, `small` and open_clip, and compare methods.

Each run has one core, and as many run at once as there are cores. Prints tables on standard error
and a JSON object, and writes time_to_quality.png. Finished runs are kept, so it can be restarted.
"""

import argparse
import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean, stdev
from typing import Any

import numpy as np

from benchmarks.peers import open_clip_python
from benchmarks.sequences import write_task
from benchmarks.timed_runs import Curve, Run, measure
from training.settings.config_file import read_config_file

SEEDS, SCORE = (1, 2, 3), "R@10"
STUDENT_T = 4.303
"""For a 95% interval of the mean of three."""
POINTS = {"open_clip": 4, "small": 4, "fast": 6}
FIRST_RATE = 1e-3
DROPPING = {"drop_tokens": 0.5, "drop_tokens_until": 0.8}
METHODS: dict[str, dict[str, Any]] = {
    "AdamW for Muon": {"optimizer": "adamw", "lr": 1e-3},
    "spectrogram-transformer": {"amodel": "spectrogram-transformer"},
    "SpecAugment": {"time_masks": 4, "mel_masks": 2, "mel_mask_bands": 12},
    "Half the tokens dropped": DROPPING,
    "The same, with self-distillation": {
        **DROPPING,
        "ema_decay": 0.95,
        "losses": ["infonce", "self-distillation"],
    },
    "Captioning": {"losses": ["infonce", "caption"]},
    "Nested embeddings": {"loss": "nested"},
    "SigLIP": {"loss": "siglip"},
}
"""Each is a change to `fast`."""

MeasureAll = Callable[[Sequence[Run], str], list[Curve]]


def tune_open_clip(measure_all: MeasureAll) -> dict[float, float]:
    """Double and halve its learning rate until the best on the dev set lies between two worse."""
    scores: dict[float, float] = {}
    wanted = [FIRST_RATE, 2 * FIRST_RATE]
    while wanted:
        curves = measure_all([_open_clip(rate, SEEDS[0]) for rate in wanted], "dev")
        scores |= {rate: curve[-1][SCORE] for rate, curve in zip(wanted, curves, strict=True)}
        best = max(scores, key=scores.__getitem__)
        wanted = [rate for rate in (best / 2, best * 2) if rate not in scores]
    return scores


def race(measure_all: MeasureAll, rate: float) -> dict[str, list[Curve]]:
    """Return each trainer's curves on the test set. They take turns, seed by seed."""
    runs = [
        _open_clip(rate, seed) if name == "open_clip" else Run(name, name, {}, seed, points)
        for seed in SEEDS
        for name, points in POINTS.items()
    ]
    curves = measure_all(runs, "test")
    return {name: curves[place :: len(POINTS)] for place, name in enumerate(POINTS)}


def compare_methods(measure_all: MeasureAll) -> dict[str, list[Curve]]:
    """Return the end of each method's runs on the dev set, on which `fast` was chosen."""
    runs = {"`fast`": [Run("fast", "fast", {}, seed, POINTS["fast"]) for seed in SEEDS]}
    for name, changes in METHODS.items():
        runs[name] = [Run(name.replace(" ", "-"), "fast", changes, seed) for seed in SEEDS]
    curves = iter(measure_all([run for some in runs.values() for run in some], "dev"))
    return {name: [next(curves) for _ in SEEDS] for name in runs}


def seconds_to_reach(curve: Curve, score: float) -> float:
    """Return the time of the first checkpoint that has this score. Nothing is interpolated."""
    return next((point["seconds"] for point in curve if point[SCORE] >= score), math.inf)


def shares_of_time(curves: Mapping[str, list[Curve]], other: str) -> list[float]:
    """For each seed, `fast`'s time to another trainer's final score, as a share of that one's."""
    pairs = zip(curves["fast"], curves[other], strict=True)
    return [seconds_to_reach(ours, its[-1][SCORE]) / its[-1]["seconds"] for ours, its in pairs]


def half_interval(values: Sequence[float]) -> float:
    return STUDENT_T * stdev(values) / math.sqrt(len(values))


def table(curves: Mapping[str, list[Curve]]) -> str:
    keys = ("R@1", "R@10", "quarter_R@10")
    lines = [f"| | Seconds | {' | '.join(keys)} |", "|---" * (2 + len(keys)) + "|"]
    for name, some in curves.items():
        ends = {key: [curve[-1][key] for curve in some] for key in ("seconds", *keys)}
        cells = (f"{fmean(ends[key]):.3f} ± {half_interval(ends[key]):.3f}" for key in keys)
        lines.append(f"| {name} | {fmean(ends['seconds']):.0f} | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(curves: Mapping[str, list[Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure((6.4, 3.6), layout="constrained")).subplots()
    for name, some in curves.items():
        points = [*zip(*some, strict=True)]
        seconds = [fmean(one["seconds"] for one in point) for point in points]
        scores = [[one[SCORE] for one in point] for point in points]
        mean, half = np.mean(scores, 1), np.array([*map(half_interval, scores)])
        axes.plot(seconds, mean, marker="o", label=name)
        axes.fill_between(seconds, mean - half, mean + half, alpha=0.2)
    axes.set(xlabel="Seconds on one core, from the command's start", xlim=0, ylim=(0, 1))
    axes.set(ylabel=f"Text-to-audio {SCORE}", title="Mean of three seeds, with its 95% interval")
    axes.legend()
    figure.savefig(path, dpi=110)


def _open_clip(rate: float, seed: int) -> Run:
    return Run(f"open_clip-{rate:g}", "open_clip", {"lr": rate}, seed, POINTS["open_clip"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has esc10/ and fsdd/, as for the tests")
    parser.add_argument("--output", type=Path, default=Path("logs/time_to_quality"))
    parser.add_argument("--methods", action="store_true", help="compare changes to fast instead")
    parser.add_argument("--open-clip-python", type=Path, help="an interpreter that has open_clip")
    flags = parser.parse_args()

    output, free, cores = flags.output.absolute(), SimpleQueue[int](), os.sched_getaffinity(0)
    if not (output / "task").exists():
        shutil.rmtree(partial := output / "task.partial", ignore_errors=True)
        write_task(flags.data, partial)
        partial.rename(output / "task")
    peer = Path() if flags.methods else flags.open_clip_python or open_clip_python()
    for core in cores:
        free.put(core)

    def on_a_core(run: Run, scored_on: str) -> Curve:
        try:
            return measure(run, scored_on, output, peer, core := free.get())
        finally:
            free.put(core)

    def measure_all(runs: Sequence[Run], scored_on: str) -> list[Curve]:
        with ThreadPoolExecutor(len(cores)) as pool:
            return [*pool.map(on_a_core, runs, [scored_on] * len(runs))]

    result: dict[str, Any] = {"fast": read_config_file("fast")}
    if flags.methods:
        curves = compare_methods(measure_all)
    else:
        rates = result["open_clip_dev_by_lr"] = tune_open_clip(measure_all)
        curves = race(measure_all, max(rates, key=rates.__getitem__))
        for other in ("open_clip", "small"):
            result[f"share_of_{other}_time"] = shares_of_time(curves, other)
        plot(curves, output / "time_to_quality.png")
    print(table(curves), file=sys.stderr)
    print(json.dumps({**result, "curves": curves}))


if __name__ == "__main__":
    main()
