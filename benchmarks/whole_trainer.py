"""The share of the step benchmark's rate that `training.main` keeps, reading shards from disk.

Prints a JSON object.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.clips import write_clips
from benchmarks.contender import BATCH_SIZE, DEVICE, STEPS, Entry, started
from benchmarks.gpu_kit import ROOT
from benchmarks.random_roberta import save_random_roberta
from training.checkpoint.folder import read_records

WARM_UP_ROUNDS, ROUNDS_BESIDE = 2, 2
# The flags of `training.pack` and of `training.main` for each form of the data.
FORMS = {"flac": ("", "--audio-cache-gb=0"), "cached": ("", ""), "features": ("--features", "")}
# A long run would choose this by itself, as the step benchmark does.
OUR_FLAGS = "--compile" if DEVICE == "cuda" else ""


def run(module: str, *arguments: object) -> None:
    command = [sys.executable, "-m", f"training.{module}", *map(str, arguments)]
    subprocess.run(command, cwd=ROOT, check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", default=OUR_FLAGS, metavar="FLAGS")
    parser.add_argument("--rounds", type=int, default=4, help=f"timed, of {STEPS} steps each")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    flags = parser.parse_args()

    result = {}
    entry = Entry("open_clap", Path(sys.executable), flags.ours)
    with TemporaryDirectory() as name, started(entry, cold=False) as steps_alone:
        folder = Path(name)
        write_clips(folder / "clips", min(4, STEPS) * BATCH_SIZE, letter_tokens=True)
        save_random_roberta(folder / "roberta")
        index = f"--index-folder={folder / 'index'}"
        settings = f"""--tmodel={folder / "roberta"} --text-pooling=pooler {index} {flags.ours}
            --batch-size={BATCH_SIZE} --max-steps={(WARM_UP_ROUNDS + flags.rounds) * STEPS}
            --log-every={STEPS} --save-frequency=0 --audio-cache={folder / "audio"}"""
        for form in flags.forms:
            packing, training = FORMS[form]
            run("pack", folder / "clips", "--output", folder / form, index, *packing.split())
            output = folder / f"{form}-run"
            beside = [steps_alone.time_round() for _ in range(ROUNDS_BESIDE)]
            arguments = shlex.split(f"{settings} {training}")
            run("main", *arguments, "--output", output, "--train-data", folder / form)
            beside += [steps_alone.time_round() for _ in range(ROUNDS_BESIDE)]
            records = read_records(output / "train.jsonl")[WARM_UP_ROUNDS:]
            keys = ("samples_per_second", "data_wait", "mfu", "mfu_rated")
            figures = {
                key: median(record[key] for record in records) for key in keys if key in records[0]
            }
            share = figures["samples_per_second"] / median(beside)
            result[form] = {**figures, "steps_alone": median(beside), "share": share}
    print(json.dumps({"device": DEVICE, **result}))


if __name__ == "__main__":
    main()
