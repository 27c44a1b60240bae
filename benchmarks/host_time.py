"""Time the host's share of a training step, in turn with that of another commit.

Run it under `tests/null_gpu/run`, where the device takes no time. Prints a JSON object, whose
`ratio` is the median of the rounds' own ratios.
"""

import argparse
import ctypes
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from operator import truediv
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.contender import BATCH_SIZE, Entry, started
from benchmarks.gpu_kit import ROOT
from benchmarks.train_step import race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="to compare this checkout with")
    parser.add_argument("--flags", default="", help="for both, as in --flags=--no-compile")
    parser.add_argument("--rounds", type=int, default=40)
    flags = parser.parse_args()
    if not hasattr(ctypes.CDLL(None), "null_gpu_counters"):
        parser.error("run this under tests/null_gpu/run")

    ours = Entry("open_clap", Path(sys.executable), flags.flags)
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", flags.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        # Both get the very same work.
        for name in ("workload.py", "step_open_clap.py"):
            shutil.copy(ROOT / "benchmarks" / name, Path(folder, "benchmarks"))
        other = replace(ours, checkout=Path(folder))
        with started(ours, cold=False) as own, started(other, cold=False) as theirs:
            rates = race([own, theirs], flags.rounds)
    now, then = ([1000 * BATCH_SIZE / rate for rate in some] for some in rates)
    result = {
        name: {"ms": median(some), "fastest": min(some), "slowest": max(some)}
        for name, some in (("checkout", now), (flags.commit, then))
    }
    print(json.dumps({**result, "ratio": median(map(truediv, now, then))}))


if __name__ == "__main__":
    main()
