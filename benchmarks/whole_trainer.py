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
from benchmarks.contender import BATCH_SIZE, DEVICE, OUR_FLAGS, ROOT, STEPS, Entry, started
from benchmarks.random_roberta import save_random_roberta
from training.data.decoded import MAX_CLIPS
from training.run.jsonl import read_records
from training.settings.data import usable_cores

WARM_UP_ROUNDS, ROUNDS_BESIDE = 2, 2
FORMS = {"flac": [], "features": ["--features"]}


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
        write_clips(folder / "clips", 4 * BATCH_SIZE, letter_tokens=True)
        save_random_roberta(folder / "roberta")
        index = f"--index-folder={folder / 'index'}"
        settings = f"""--tmodel={folder / "roberta"} --text-pooling=pooler {index} {flags.ours}
            --batch-size={BATCH_SIZE} --max-steps={(WARM_UP_ROUNDS + flags.rounds) * STEPS}
            --log-every={STEPS} --save-frequency=0 --workers={max(1, usable_cores() - 2)}"""
        for form in flags.forms:
            run("pack", folder / "clips", "--output", folder / form, index, *FORMS[form])
            # Named often enough, the clips are too many for the loader to keep them decoded.
            sources = [folder / form] * (1 + MAX_CLIPS // (4 * BATCH_SIZE))
            output = folder / f"{form}-run"
            beside = [steps_alone.time_round() for _ in range(ROUNDS_BESIDE)]
            run("main", *shlex.split(settings), "--output", output, "--train-data", *sources)
            beside += [steps_alone.time_round() for _ in range(ROUNDS_BESIDE)]
            records = read_records(output / "train.jsonl")[WARM_UP_ROUNDS:]
            keys = ("samples_per_second", "data_wait", "mfu")
            figures = {key: median(record[key] for record in records) for key in keys}
            share = figures["samples_per_second"] / median(beside)
            result[form] = {**figures, "steps_alone": median(beside), "share": share}
    print(json.dumps({"device": DEVICE, **result}))


if __name__ == "__main__":
    main()
