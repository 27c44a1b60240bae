"""Time to the first step from a very large table, and each loader process's own memory. Linux only.

Every row is a clip of its own: a stretch of one of a few files. Prints a JSON object.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
import wave
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

FILES, RATE, SECONDS = 1000, 8000, 12
WORKERS, STEPS = 2, 200
TIME_INDEX = """
import json, resource, sys, time
from importlib import import_module
from pathlib import Path
# Wherever the checkout has it.
(path,) = Path("training").rglob("catalog.py")
module = import_module(".".join(path.with_suffix("").parts))
Catalog, Spec = module.Catalog, module.Spec
from training.settings.flags import parse_settings
catalog = Catalog.create(parse_settings(["--index-folder", sys.argv[2]]).data)
started = time.perf_counter()
catalog.open(Spec.parse(sys.argv[1]))
seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps({"seconds": round(seconds, 1), "peak_gb": round(peak * 1024 / 1e9, 2)}))
"""


def write_table(folder: Path, rows: int) -> Path:
    with wave.open(str(folder / "0.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.random.RandomState(0).randint(-999, 999, RATE * SECONDS, "<i2").data)
    for number in range(1, FILES):
        os.link(folder / "0.wav", folder / f"{number}.wav")
    with (folder / "train.csv").open("w") as table:
        table.write("audio,start,end,caption\n")
        for row in range(rows):
            start = (SECONDS - 2) * row / rows
            caption = f"Rain falls on roof number {row} while a dog barks in the distance"
            table.write(f"{row % FILES}.wav,{start:.6f},{start + 1:.6f},{caption}\n")
    return folder / "train.csv"


def own_mb(process: int) -> float:
    """What a process has written to, and shares with no other. The mapped index is clean."""
    totals = Path(f"/proc/{process}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Private_Dirty: +(\d+)", totals))) * 1024 / 1e6


def measure(table: Path, run: Path, steps: int) -> dict[str, float]:
    flags = f"--config small --workers {WORKERS} --log-every 1 --max-steps 100000 --report-to none"
    command = [sys.executable, "-m", "training.main", *flags.split(), f"--output={run}"]
    command += [f"--train-data={table}", f"--index-folder={table.parent / 'index'}"]
    log, started = run / "train.jsonl", time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as trainer:

        def wait_for(step: int) -> None:
            while not log.exists() or log.read_bytes().count(b"\n") < step:
                if trainer.poll() is not None:
                    sys.exit(f"{' '.join(command)} ended with exit code {trainer.returncode}")
                time.sleep(0.2)

        wait_for(1)
        seconds = time.perf_counter() - started
        wait_for(steps)
        process = Path(f"/proc/{trainer.pid}")
        workers = (process / "task" / process.name / "children").read_text().split()
        peak = re.findall(r"VmHWM:\s+(\d+)", (process / "status").read_text())[0]
        result = {
            "first_step_seconds": round(seconds, 1),
            "worker_mb": round(max(own_mb(int(worker)) for worker in workers)),
            "trainer_peak_mb": round(int(peak) * 1024 / 1e6),
        }
        trainer.terminate()
    return result


def time_index(table: Path, checkout: Path) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-c", TIME_INDEX, str(table), folder]
        return json.loads(subprocess.check_output(command, cwd=checkout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument(
        "--against", type=Path, help="time just the index, here and in this checkout"
    )
    given, results = parser.parse_args(), dict[str, object]()
    if given.against:
        with TemporaryDirectory() as name:
            table = write_table(Path(name), given.rows)
            checkouts = {"this": Path(__file__).parents[1], "other": given.against}
            results = {key: time_index(table, path) for key, path in checkouts.items()}
    for rows in () if given.against else (10_000, given.rows):
        with TemporaryDirectory() as name:
            table = write_table(Path(name), rows)
            results[f"{rows} rows, first run"] = measure(table, Path(name, "first"), 1)
            results[f"{rows} rows, indexed"] = measure(table, Path(name, "second"), STEPS)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
