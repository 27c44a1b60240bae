"""Samples per second on one core, from shards of 10 s clips, beside open_clip's loader.

Prints a JSON object.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.clips import write_clips
from benchmarks.gpu_kit import ROOT
from benchmarks.peers import KEEP_FREED_MEMORY, open_clip_python


def run(python: str | Path, module: str, *arguments: object) -> str:
    """In a new process, with one thread."""
    command = [str(python), "-m", module, *map(str, arguments)]
    env = {**os.environ, **KEEP_FREED_MEMORY, "OMP_NUM_THREADS": "1"}
    return subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=1024, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=3, help="epochs for each, taken in turns")
    parser.add_argument("--no-peers", action="store_true", help="time open_clap alone")
    flags = parser.parse_args()

    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_clips(folder / "clips", flags.clips)
        index = f"--index-folder={folder / 'index'}"
        for form, extra in {"flac": [], "features": ["--features"]}.items():
            run(
                sys.executable,
                "training.pack",
                folder / "clips",
                "--output",
                folder / form,
                index,
                *extra,
            )
        rates: dict[str, list[float]] = {}
        peer = None if flags.no_peers else open_clip_python()
        for _ in range(flags.rounds):
            for form in ("flac", "features"):
                with TemporaryDirectory() as cache:
                    ours = "benchmarks.loader_open_clap", folder / form, f"--audio-cache={cache}"
                    first, second = map(float, run(sys.executable, *ours, index).split())
                rates.setdefault(f"open_clap {form}", []).append(first)
                if form == "flac":
                    rates.setdefault("open_clap flac, cached", []).append(second)
            if peer:
                rate = run(peer, "benchmarks.loader_open_clip", folder / "flac")
                rates.setdefault("open_clip flac", []).append(float(rate))
    print(
        json.dumps(
            {name: {"median": statistics.median(r), "rounds": r} for name, r in rates.items()}
        )
    )


if __name__ == "__main__":
    main()
