"""Time a training step of HTSAT-tiny + RoBERTa-base beside open_clip and LAION-CLAP.

Prints a table on standard error, and a JSON object as the last line of standard output.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.contender import BATCH_SIZE, DEVICE, STEPS, Contender, Entry, started
from benchmarks.peers import laion_python, open_clip_python


def race(contenders: Sequence[Contender], rounds: int) -> list[list[float]]:
    """Each one's rates. They take turns, so that a change in the machine's load hits them alike."""
    turns = [[contender.time_round() for contender in contenders] for _ in range(rounds)]
    return [list(rates) for rates in zip(*turns, strict=True)]


def measure(
    ours: Sequence[Entry], peers: Sequence[Entry], rounds: int, cold: bool
) -> list[dict[str, Any]]:
    """Race each peer against all of ours. Together, the peers would not fit in memory."""
    rows = []
    with ExitStack() as stack:
        own = [stack.enter_context(started(entry, cold)) for entry in ours]
        races = [] if peers else [race(own, rounds)]
        for entry in peers:
            with started(entry, cold) as peer:
                theirs, *beside = race([peer, *own], rounds)
            races.append(beside)
            rows.append({**row(peer, theirs), "ours_beside_it": max(map(median, beside))})
            # A run that is cut short still leaves the races that it finished.
            print(json.dumps(rows[-1]), file=sys.stderr)
        pooled = [[rate for one in races for rate in one[place]] for place in range(len(own))]
        return [*map(row, own, pooled), *rows]


def row(contender: Contender, rates: Sequence[float]) -> dict[str, Any]:
    return {
        "name": contender.entry.name,
        "flags": contender.entry.flags,
        "pairs_per_second": median(rates),
        "slowest": min(rates),
        "fastest": max(rates),
        "peak_gb": contender.latest["peak_gb"],
        "startup_seconds": contender.startup_seconds,
    }


def speedup(peer: dict[str, Any]) -> float:
    return peer["ours_beside_it"] / peer["pairs_per_second"]


def table(rows: Sequence[dict[str, Any]]) -> str:
    head = "| Trainer | Pairs/s (range) | Ours beside it | Speed-up | Peak GB | Start-up, s |"
    lines = [head, "|---" * 6 + "|"]
    for one in rows:
        name = f"{one['name']} {one['flags']}".strip()
        rate = "{pairs_per_second:.2f} ({slowest:.2f} to {fastest:.2f})".format(**one)
        beside = (
            f"{one['ours_beside_it']:.2f} | {speedup(one):.2f}" if "ours_beside_it" in one else "|"
        )
        costs = f"{one['peak_gb']:.1f} | {one['startup_seconds']:.0f}"
        lines.append(f"| {name} | {rate} | {beside} | {costs} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE)
    parser.add_argument("--steps", type=int, default=STEPS, help="steps in a round")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, after two to warm up")
    parser.add_argument(
        "--ours",
        action="append",
        metavar="FLAGS",
        help="as in --ours=--no-kernels; repeatable",
    )
    parser.add_argument("--warm", action="store_true", help="use what earlier runs compiled")
    parser.add_argument("--no-peers", action="store_true", help="time open_clap alone")
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="open_clip; by default both ways"
    )
    parser.add_argument("--open-clip-python", type=Path, help="an interpreter that has open_clip")
    parser.add_argument("--laion-python", type=Path, help="an interpreter that has laion-clap")
    flags = parser.parse_args()

    plain = Entry("open_clap", Path(sys.executable), "", flags.batch_size, flags.steps)
    ours = [replace(plain, flags=some) for some in flags.ours or [""]]
    peers = []
    if not flags.no_peers:
        with ThreadPoolExecutor() as pool:
            open_clip = pool.submit(lambda: flags.open_clip_python or open_clip_python())
            laion = flags.laion_python or laion_python()
        for compiled in (False, True) if flags.compile is None else (flags.compile,):
            some = "--compile" if compiled else ""
            peers.append(replace(plain, name="open_clip", python=open_clip.result(), flags=some))
        # Its steps are slow, and all of one shape.
        peers.append(replace(plain, name="laion", python=laion, steps=-(-flags.steps // 4)))
        # The one that takes longest to start comes last.
        peers.sort(key=lambda peer: bool(peer.flags))

    rows = measure(ours, peers, flags.rounds, cold=not flags.warm)
    result = {"device": DEVICE, "batch_size": flags.batch_size, "torch": torch.__version__}
    for name in dict.fromkeys(peer.name for peer in peers):
        result[f"speedup_vs_{name}"] = min(speedup(one) for one in rows if one["name"] == name)
    print(table(rows), file=sys.stderr)
    print(json.dumps({**result, "rows": rows}))


if __name__ == "__main__":
    main()
