"""Time the second epoch of `finetune` with and without `--cache-frozen`, and compare the curves.

Nothing is random in these runs but the order. Prints a JSON object.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

SHARED = """--config finetune --epochs 2 --log-every 1 --no-val-at-start --report-to none
    --time-masks 0 --mel-masks 0 --no-frozen-dropout --precision fp32 --save-frequency 0
    --anchor 0 --general-negatives 0 --no-freeze-text-side --no-label-captions"""
FROZEN = {"both towers": "--freeze-audio --freeze-text", "the audio tower": "--freeze-audio"}


def train(data: Path, flags: str) -> tuple[float, list[float]]:
    """Return the seconds of the second epoch's steps, and every step's loss."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "training.main", f"--train-data={data}"]
        command += [f"--output={folder}/run", *SHARED.split(), *flags.split()]
        subprocess.run(command, check=True, stdout=sys.stderr)
        records = [*map(json.loads, Path(folder, "run/train.jsonl").read_text().splitlines())]
    seconds = sum(one["batch_time"] for one in records if one["epoch"] == 2)
    return seconds, [one["loss"] for one in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="clips of at most 10 s, such as esc10/train.csv")
    data, result = parser.parse_args().data, {}
    for name, flags in FROZEN.items():
        (plain, curve), (cached, cached_curve) = (
            train(data, f"{flags} {more}") for more in ("", "--cache-frozen")
        )
        result[name] = {
            "seconds": plain,
            "seconds_cached": cached,
            "speedup": plain / cached,
            "largest_difference": max(abs(a - b) for a, b in zip(curve, cached_curve, strict=True)),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
