"""Run our whole trainer and open_clip's, in turn, for two epochs of the same FLAC shards.

Under `tests/null_gpu/run` the device takes no time, so these are the rates that the host and the
loader allow. Prints a JSON object.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.clips import write_clips
from benchmarks.gpu_kit import ROOT
from benchmarks.peers import KEEP_FREED_MEMORY, NO_HUB_KERNELS, open_clip_python
from training.distributed.launcher import rank_cores

BATCH_SIZE, LOG_EVERY = 96, 8
OURS = re.compile(r"step (\d+)/")
THEIRS = re.compile(r"Train Epoch: (\d+) \[\s*(\d+)/")


def our_command(shards: Path, folder: Path) -> list[str]:
    """The recipe as it is shipped, with an empty cache."""
    return [
        *(sys.executable, "-m", "training.main", "--config=htsat-tiny-roberta"),
        *(f"--train-data={shards}", f"--output={folder / 'run'}", f"--audio-cache={folder}"),
        *("--epochs=2", f"--log-every={LOG_EVERY}", "--save-frequency=0"),
    ]


def their_command(python: Path, shards: Path, folder: Path, workers: int) -> list[str]:
    """Not compiled: on the null GPU, that leaves its host no less to do."""
    return [
        *(str(python), "-m", "open_clip_train.main", "--model=CLAP-HTSAT-tiny-Roberta-base"),
        *("--train-data", "::".join(map(str, sorted(shards.glob("*.tar"))))),
        *("--dataset-type=webdataset-audio", "--audio-fill=repeatpad", f"--logs={folder}"),
        *(f"--batch-size={BATCH_SIZE}", "--precision=amp_bf16", "--opt-kwargs", "fused=True"),
        *(f"--workers={workers}", "--persistent-workers", "--audio-multiprocessing-context=fork"),
        *("--epochs=2", f"--log-every-n-steps={LOG_EVERY}", "--save-frequency=0"),
    ]


def time_epochs(command: list[str], steps: int, env: dict[str, str]) -> dict[str, float]:
    """Clips per second in each epoch, by when the trainer's own log lines come.

    The first epoch counts from step `LOG_EVERY` on, by when what was made ahead has been used up.
    """
    started, times, output = time.perf_counter(), {}, []
    options: dict = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=env, process_group=0, **options) as process:
        try:
            for line in process.stdout or ():
                output.append(line)
                if ours := OURS.match(line):
                    times[int(ours[1])] = time.perf_counter()
                elif theirs := THEIRS.search(line):
                    step = int(theirs[1]) * steps + int(theirs[2]) // BATCH_SIZE
                    times[step] = time.perf_counter()
                if 2 * steps in times:
                    break
            else:
                sys.exit(f"{''.join(output[-30:])}{command[2]} ended before its last step")
        finally:
            # Neither trainer's last checkpoint is of any use.
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    first = min(step for step in times if step >= LOG_EVERY)
    return {
        "first_epoch": BATCH_SIZE * (steps - first) / (times[steps] - times[first]),
        "second_epoch": BATCH_SIZE * steps / (times[2 * steps] - times[steps]),
        "seconds_to_end_of_first": times[steps] - started,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=48, help=f"an epoch's, by {LOG_EVERY}s")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each")
    parser.add_argument("--open-clip-python", type=Path, help="an interpreter that has open_clip")
    parser.add_argument("--open-clip-workers", type=int, default=rank_cores())
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU: start this under tests/null_gpu/run")
    if flags.steps % LOG_EVERY or flags.steps <= LOG_EVERY:
        parser.error(f"--steps must be a multiple of {LOG_EVERY}, and above it")

    python, workers = flags.open_clip_python or open_clip_python(), flags.open_clip_workers
    runs: dict[str, list[dict[str, float]]] = {"open_clap": [], "open_clip": []}
    with TemporaryDirectory() as name:
        clips, shards = Path(name, "clips"), Path(name, "shards")
        env = {**os.environ, **NO_HUB_KERNELS, "PYTHONUNBUFFERED": "1"}
        write_clips(clips, flags.steps * BATCH_SIZE)
        # A shard for each batch, so that any number of their workers get equal shares.
        packing = [clips, f"--output={shards}", f"--shard-size={BATCH_SIZE}"]
        command = [sys.executable, "-m", "training.pack", *map(str, packing)]
        subprocess.run(command, cwd=ROOT, check=True, stdout=sys.stderr)
        for trainer in [*runs] * flags.rounds:
            with TemporaryDirectory() as scratch:
                if trainer == "open_clap":
                    found = time_epochs(our_command(shards, Path(scratch)), flags.steps, env)
                else:
                    command = their_command(python, shards, Path(scratch), workers)
                    found = time_epochs(command, flags.steps, env | KEEP_FREED_MEMORY)
            print(trainer, json.dumps(found), file=sys.stderr)
            runs[trainer].append(found)
    ours, theirs = ({k: median(one[k] for one in some) for k in some[0]} for some in runs.values())
    speedups = {epoch: ours[epoch] / theirs[epoch] for epoch in ("first_epoch", "second_epoch")}
    result = {"device": torch.cuda.get_device_name(), "cores": rank_cores()}
    print(json.dumps({**result, "open_clap": ours, "open_clip": theirs, "speedup": speedups}))


if __name__ == "__main__":
    main()
