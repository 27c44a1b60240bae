"""Compare training methods with `--config small`, at equal steps and over several seeds.

The last quarter of each label's training clips is held out to choose the winner on, by accuracy and
then by mAP. The test set only reports. Prints a table on standard error, and a JSON object.
Finished runs are kept.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

from training.settings.data import usable_cores

METHODS = {
    "InfoNCE": "",
    "Multi-positive": "--multi-positive",
    "SigLIP": "--loss siglip",
    "Hard negatives": "--hard-negatives 0.25",
    "Mixup": "--mixup",
    "EMA": "--ema-decay 0.98",
    "Muon": "--optimizer muon",
    # Last, as it learns from the first one's run of the same seed.
    "Teacher": "--teacher {first}",
}
SEEDS = (1, 2, 3)
COLUMNS = {
    "Held-out accuracy": "held{}/zero_shot_acc",
    "Held-out mAP": "held{}/zero_shot_map",
    "Test accuracy": "test{}/zero_shot_acc",
}


def with_parts(table: Path, output: Path) -> Path:
    """A copy of the table, with a column that says which clips are held out."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = sorted((row["audio"], row["label"]) for row in csv.DictReader(file))
    with (path := output / "train.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["audio", "label", "part"])
        for label in sorted({label for _, label in rows}):
            clips = [table.parent.absolute() / audio for audio, own in rows if own == label]
            parts = ("held" if place >= 0.75 * len(clips) else "fit" for place in range(len(clips)))
            writer.writerows((clip, label, next(parts)) for clip in clips)
    return path


def train(method: str, seed: int, shared: list[str], output: Path) -> dict[str, float]:
    own = [word.format(first=output / f"InfoNCE-{seed}") for word in METHODS[method].split()]
    own += [f"--seed={seed}", f"--output={output / f'{method}-{seed}'}"]
    command = [sys.executable, "-m", "training.main", *shared, *own]
    ended = subprocess.run(command, capture_output=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    if ended.returncode:
        sys.exit(ended.stderr.decode())
    result, suffix = json.loads(ended.stdout), "-ema" if method == "EMA" else ""
    scores = {name: result[key.format(suffix)] for name, key in COLUMNS.items()}
    print(method, seed, scores, file=sys.stderr)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has train.csv and test.csv, with audio and label")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", type=Path, default=Path("logs/methods"))
    flags = parser.parse_args()

    flags.output.mkdir(parents=True, exist_ok=True)
    table = with_parts(flags.data / "train.csv", flags.output)
    shared = ["--train-data", f"{table}::where=part=fit", f"--max-steps={flags.steps}"]
    shared += ["--val-data", f"held={table}::where=part=held", f"test={flags.data / 'test.csv'}"]
    shared += ["--config=small", "--workers=0", "--val-frequency=0", "--report-to=none"]
    with ThreadPoolExecutor(min(usable_cores(), len(METHODS))) as pool:
        runs = {
            method: [pool.submit(train, method, seed, shared, flags.output) for seed in SEEDS]
            for method in METHODS
        }
    scores = {
        method: {name: [run.result()[name] for run in some] for name in COLUMNS}
        for method, some in runs.items()
    }
    print(f"| Method | {' | '.join(COLUMNS)} |\n|---|---|---|---|", file=sys.stderr)
    for method, by_set in scores.items():
        cells = (f"{fmean(some):.3f} ± {stdev(some):.3f}" for some in by_set.values())
        print(f"| {method} | {' | '.join(cells)} |", file=sys.stderr)
    # So few clips often tie, which rounding errors must not decide.
    winner = max(
        scores, key=lambda method: [round(fmean(some), 6) for some in scores[method].values()][:2]
    )
    print(json.dumps({"steps": flags.steps, "winner": winner, "scores": scores}))


if __name__ == "__main__":
    main()
