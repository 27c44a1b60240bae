"""Time a training step of HTSAT-tiny + RoBERTa-base beside open_clip.

Prints a table on standard error, and a JSON object as the last line of standard output.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.peers import KEEP_FREED_MEMORY, open_clip_python


class Contender:
    """A process that has warmed up, and times a round of steps when asked."""

    def __init__(self, name: str, python: Path, workload: dict[str, Any], stack: ExitStack) -> None:
        print(f"Starting {name} {workload}", file=sys.stderr)
        # An empty compile cache, so that start-up is that of a first run.
        env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": stack.enter_context(TemporaryDirectory())}
        if name != "open_clap":
            env.update(KEEP_FREED_MEMORY)
        self.name = name
        self.rounds: list[dict[str, float]] = []
        started = time.perf_counter()
        process = subprocess.Popen(
            [python, "-m", f"benchmarks.step_{name}", json.dumps(workload)],
            cwd=Path(__file__).parent.parent,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._process = stack.enter_context(process)
        self._answer()
        self.startup_seconds = time.perf_counter() - started

    def time_round(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.rounds.append(self._answer())

    def summary(self) -> dict[str, Any]:
        rates = [result["pairs_per_second"] for result in self.rounds]
        return {
            "name": self.name,
            "pairs_per_second": statistics.median(rates),
            "slowest": min(rates),
            "fastest": max(rates),
            "peak_gb": self.rounds[-1]["peak_gb"],
            "startup_seconds": self.startup_seconds,
        }

    def _answer(self) -> dict[str, float]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self.name} ended with exit code {self._process.wait()}")
        return json.loads(line)


def race(pythons: dict[str, Path], workload: dict[str, Any], rounds: int) -> list[dict[str, Any]]:
    """Time the contenders in turns, so that a change in the machine's load hits them alike."""
    with ExitStack() as stack:
        contenders = [Contender(name, python, workload, stack) for name, python in pythons.items()]
        for _ in range(rounds):
            for contender in contenders:
                contender.time_round()
        return [
            {**contender.summary(), "compiled": workload["compile"]} for contender in contenders
        ]


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Trainer | Compiled | Pairs/s (range) | Peak GB | Start-up s |", "|---" * 5 + "|"]
    lines += [
        f"| {row['name']} | {'yes' if row['compiled'] else 'no'} "
        f"| {row['pairs_per_second']:.1f} ({row['slowest']:.1f} to {row['fastest']:.1f}) "
        f"| {row['peak_gb']:.1f} | {row['startup_seconds']:.0f} |"
        for row in rows
    ]
    return "\n".join(lines)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch_size, steps = (128, 20) if device == "cuda" else (16, 4)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--steps", type=int, default=steps, help="steps in a round")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, after one to warm up")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: both")
    parser.add_argument("--no-peers", action="store_true", help="time open_clap alone")
    parser.add_argument("--open-clip-python", type=Path, help="an interpreter that has open_clip")
    flags = parser.parse_args()

    pythons = {"open_clap": Path(sys.executable)}
    if not flags.no_peers:
        pythons["open_clip"] = flags.open_clip_python or open_clip_python()
    workload = {"device": device, "batch_size": flags.batch_size, "steps": flags.steps}
    rows = []
    for compiled in (False, True) if flags.compile is None else (flags.compile,):
        rows += race(pythons, workload | {"compile": compiled}, flags.rounds)

    best = {name: max(r["pairs_per_second"] for r in rows if r["name"] == name) for name in pythons}
    result = {**workload, "torch": torch.__version__, "rows": rows}
    if "open_clip" in best:
        result["speedup_vs_open_clip"] = best["open_clap"] / best["open_clip"]
    print(table(rows), file=sys.stderr)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
