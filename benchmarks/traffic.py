"""Count the bytes that a training step moves in a GPU's memory, beside open_clip's.

Run it under `tests/null_gpu/run --traffic`. It takes each kernel to read its inputs and write its
outputs once, so it is a count and not a timing. Prints a table on standard error, then JSON.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from benchmarks.contender import BATCH_SIZE, Entry, started
from benchmarks.peers import open_clip_python

# The captions' lengths, and so the bytes, differ a little from step to step.
STEPS = 4


def count(entry: Entry) -> Counter[str]:
    """Return the gigabytes of a step, by kernel."""
    with started(entry, cold=False) as contender:
        return Counter(contender.latest["gb_by_kernel"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE)
    parser.add_argument("--ours", action="append", metavar="FLAGS", help="as in --ours=--compile")
    parser.add_argument("--no-peers", action="store_true", help="count open_clap alone")
    parser.add_argument("--open-clip-python", type=Path, help="an interpreter that has open_clip")
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the largest")
    flags = parser.parse_args()
    if "null_gpu.traffic" not in sys.modules:
        parser.error("run this under tests/null_gpu/run --traffic")

    ours = flags.ours or ["--compile", "--no-compile"]
    trainers = [("open_clap", Path(sys.executable), some) for some in ours]
    if not flags.no_peers:
        python = flags.open_clip_python or open_clip_python()
        trainers += [("open_clip", python, some) for some in ("--compile", "")]
    lines, totals = ["| Trainer | GB a step |", "|---|---|"], {}
    for name, python, some in trainers:
        moved = count(Entry(name, python, some, flags.batch_size, STEPS))
        totals[row := f"{name} {some}".strip()] = total = sum(moved.values())
        lines.append(f"| {row} | {total:.1f} |")
        lines += [f"| - {kernel} | {gb:.2f} |" for kernel, gb in moved.most_common(flags.kernels)]
    print(*lines, sep="\n", file=sys.stderr)
    print(json.dumps({"batch_size": flags.batch_size, "gb_a_step": totals}))


if __name__ == "__main__":
    main()
