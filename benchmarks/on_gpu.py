"""Run every GPU test and benchmark within ten minutes, not counting the peers' installation.

The tests run side by side, and then the benchmarks one at a time. Each writes its own log.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.contender import ROOT
from benchmarks.peers import laion_python, open_clip_python

LIMIT_SECONDS = 590
FASTEST = "--compile --kernels --cuda-graphs"
# Each part's arguments to Python, and its share of the time. What it does not use is passed on.
PARTS = {
    "tests": ("-m pytest -m gpu --numprocesses 12", 4),
    "train_step": (
        f"-m benchmarks.train_step --rounds 3 --compile --ours=--compile '--ours={FASTEST}' "
        "--open-clip-python {open_clip} --laion-python {laion}",
        12,
    ),
    "whole_trainer": (f"-m benchmarks.whole_trainer --rounds 2 '--ours={FASTEST}'", 4),
    "embed_files": ("-m benchmarks.embed_files --rounds 1 --files 128", 1),
}


def run(arguments: str, log: Path, seconds: float) -> str:
    """Return how it ended."""
    with log.open("w") as file:
        command = [sys.executable, *shlex.split(arguments)]
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, process_group=0)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("logs/gpu"), help="gets the logs")
    parser.add_argument("--open-clip-python", type=Path, help="an interpreter that has open_clip")
    parser.add_argument("--laion-python", type=Path, help="an interpreter that has laion-clap")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    peers = {}
    if "train_step" in flags.parts:
        peers["open_clip"] = shlex.quote(str(flags.open_clip_python or open_clip_python()))
        peers["laion"] = shlex.quote(str(flags.laion_python or laion_python()))
    flags.output.mkdir(parents=True, exist_ok=True)
    end, endings = time.monotonic() + LIMIT_SECONDS, set()
    for place, name in enumerate(flags.parts):
        (arguments, share), log = PARTS[name], flags.output / f"{name}.log"
        share_of_rest = share / sum(PARTS[later][1] for later in flags.parts[place:])
        ending = run(arguments.format(**peers), log, share_of_rest * (end - time.monotonic()))
        print(f"{name} {ending}, see {log}:", *log.read_text().splitlines()[-1:], flush=True)
        endings.add(ending)
    sys.exit(endings != {"passed"})


if __name__ == "__main__":
    main()
