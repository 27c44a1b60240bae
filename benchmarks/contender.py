"""A trainer in a process of its own, which times a round of steps when asked.

Run as a module, it only warms one up, which fills the compilers' caches.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.gpu_kit import ROOT
from benchmarks.peers import KEEP_FREED_MEMORY, NO_HUB_KERNELS
from training.optim.precision import resolve_precision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISION = resolve_precision("auto", torch.device(DEVICE))
# A CPU without bf16 takes twice as long over a step.
CPU_STEPS = 4 if PRECISION == "bf16" else 2
BATCH_SIZE, STEPS = (128, 20) if DEVICE == "cuda" else (16, CPU_STEPS)


@dataclass(frozen=True)
class Entry:
    name: str
    python: Path
    flags: str = ""
    batch_size: int = BATCH_SIZE
    steps: int = STEPS
    """In a round."""
    checkout: Path = ROOT


class Contender:
    def __init__(self, entry: Entry, process: "subprocess.Popen[str]") -> None:
        """Wait until the process has warmed up."""
        self.entry, self._process = entry, process
        started = time.perf_counter()
        self._answer()
        self.startup_seconds = time.perf_counter() - started

    def time_round(self) -> float:
        """Pairs per second."""
        print(file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> float:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self.entry.name} ended with exit code {self._process.wait()}")
        self.latest: dict[str, Any] = json.loads(line)
        return self.latest["pairs_per_second"]


@contextmanager
def started(entry: Entry, cold: bool = True) -> Iterator[Contender]:
    """With `cold`, the compilers' caches are empty, so start-up is that of a first run."""
    print(f"Starting {entry.name} {entry.flags}", file=sys.stderr)
    workload: dict[str, Any] = {
        **{name: getattr(entry, name) for name in ("flags", "batch_size", "steps")},
        "device": DEVICE,
        "precision": PRECISION,
    }
    with TemporaryDirectory() as cache:
        caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        env: dict[str, str] = {**os.environ, **NO_HUB_KERNELS, **(caches if cold else {})}
        with subprocess.Popen(
            [entry.python, "-m", f"benchmarks.step_{entry.name}", json.dumps(workload)],
            cwd=entry.checkout,
            env={**env, **(KEEP_FREED_MEMORY if entry.name == "open_clip" else {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            yield Contender(entry, process)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["open_clap", "open_clip", "laion"])
    parser.add_argument("python", type=Path, help="an interpreter that has it")
    parser.add_argument("--flags", default="")
    with started(Entry(**vars(parser.parse_args())), cold=False) as contender:
        print(f"Warm after {contender.startup_seconds:.0f} s")
