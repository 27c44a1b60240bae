"""Peak memory and CPU time of commands, each on a job of the usual size and on a far larger one.

Prints a JSON object for each case. The memory, in MB, is that of the command's largest process.
The model is tiny, so that the figures are those of the work around it.
"""

import argparse
import json
import os
import subprocess
import sys
import wave
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import open_clap

RATE, CLASSES = 8000, 10
MODEL = {"amodel": "spectrogram-transformer", "tmodel": "text-transformer", "embed_dim": 32}
MODEL |= {"sample_rate": RATE, "clip_seconds": 1, "fft_samples": 256, "hop_samples": 160}
MODEL |= {"fmax": 4000, "mels": 32, "frame_head": True}
MODEL |= {f"{side}_{name}": 1 for side in ("audio", "text") for name in ("depth", "heads")}
MODEL |= {"audio_width": 32, "text_width": 32}
# A process starts with its parent's peak, so a small one stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_maxrss, used.ru_utime + used.ru_stime)
"""


def write_noise(path: Path, seconds: float, seed: int = 0, rate: int = RATE) -> None:
    samples = np.random.RandomState(seed).randint(-3000, 3000, round(seconds * rate), "<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())


def events(count: int, seconds: int = 3600, files: int = 1, classes: int = 2) -> str:
    """Write recordings with `count` evenly spaced events each, and return their table."""
    rows, gap = ["filename,onset,offset,event_label"], seconds / count
    for file in range(files):
        write_noise(Path(f"{file}.wav"), seconds, file)
        rows += [f"{file}.wav,{n * gap},{(n + 0.5) * gap},c{n % classes}" for n in range(count)]
    Path("events.csv").write_text("\n".join(rows))
    return "events.csv"


def clips(count: int, seconds: float = 0.2, classes: int = CLASSES, captions: int = 1) -> str:
    """Write clips with a label and captions of their own, and return their table."""
    rows = ["audio,caption,label"]
    for clip in range(count):
        write_noise(Path(f"{clip}.wav"), seconds, clip)
        rows += [f"{clip}.wav,sound {clip} {n},c{clip % classes}" for n in range(captions)]
    Path("clips.csv").write_text("\n".join(rows))
    return "clips.csv"


def recording(seconds: int) -> str:
    """Write one recording at the rate of the default front end, and return its table."""
    write_noise(Path("0.wav"), seconds, rate=48000)
    Path("clips.csv").write_text("audio,caption\n0.wav,noise")
    return "clips.csv"


def detection(table: str) -> str:
    """Give the command a threshold at which the random model detects many events."""
    write_noise(Path("trial.wav"), 10)
    threshold = open_clap.load("model").frame_scores("trial.wav", "c0").scores.median()
    return f"detection {SCORE} {table} --detection-threshold {threshold:.9f}"


def class_list(count: int) -> str:
    Path("classes.txt").write_text("\n".join(f"c{n}" for n in range(count)))
    return "classes.txt"


SCORE = "--pretrained model --workers 0 --val-data"
TRAIN = "main --pretrained model --workers 0 --max-steps 10 --batch-size 16 --output run"
BULK = "--pretrained model --output out"

CASES: dict[str, tuple[tuple[int, int], Callable[[int], str]]] = {
    "detection, events": ((480, 4800), lambda n: detection(events(n, classes=1))),
    "detection, seconds": ((1080, 10800), lambda n: detection(events(n // 8, n))),
    "detection, classes": ((20, 200), lambda n: detection(events(400, 600, 1, n))),
    "scenes, events": (
        (360, 3600),
        lambda n: f"{TRAIN} --loss frames --train-data scenes:{events(n, 1800, files=16)}",
    ),
    "training, events": ((360, 3600), lambda n: f"{TRAIN} --train-data {events(n, 1800, 16)}"),
    "pack, seconds": ((10, 1800), lambda n: f"pack {recording(n)} --features --output shards"),
    "pack, hours": ((1, 10), lambda n: f"pack {clips(1, 3600 * n)} --features --output shards"),
    "pack, events": ((720, 7200), lambda n: f"pack {events(n)} --output shards"),
    "compare, clips": (
        (300, 3000),
        lambda n: f"compare --pretrained model model --val-data {clips(n)}",
    ),
    "compare, pairs": (
        (300, 3000),
        lambda n: f"compare --pretrained model model --val-data {clips(n)} --label-column=",
    ),
    "retrieval, clips": ((1000, 10000), lambda n: f"retrieval {SCORE} {clips(n)}"),
    "retrieval, captions": ((20, 200), lambda n: f"retrieval {SCORE} {clips(100, captions=n)}"),
    "zero-shot, clips": ((1000, 10000), lambda n: f"zero_shot {SCORE} {clips(n, classes=50)}"),
    "zero-shot, classes": (
        (500, 5000),
        lambda n: (
            f"zero_shot {SCORE} {clips(2000, classes=500)} --class-label-path "
            f"{class_list(n)} --output scores"
        ),
    ),
    "score, clips": ((1000, 10000), lambda n: f"score {clips(n)} {BULK}.csv"),
    "embed, clips": ((1000, 10000), lambda n: f"embed {clips(n)} {BULK}.npz"),
    "embed, seconds": ((360, 3600), lambda n: f"embed {clips(1, n)} {BULK}.npz"),
}


def measure(command: Callable[[int], str], size: int) -> dict[str, float]:
    """Run a command in a new folder, with empty caches."""
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        torch.manual_seed(0)
        open_clap.save(open_clap.create_model(open_clap.model_config(**MODEL)), "model")
        module, *arguments = command(size).split()
        done = subprocess.run(
            [sys.executable, "-c", MEASURE, sys.executable, "-m", f"training.{module}", *arguments],
            env=os.environ | {"XDG_CACHE_HOME": folder, "OPEN_CLAP_AUDIO_CACHE": f"{folder}/audio"},
            capture_output=True,
            text=True,
        )
        os.chdir(Path(folder).parent)
    if done.returncode:
        sys.exit(done.stderr)
    peak, seconds = map(float, done.stdout.split())
    unit = 1 if sys.platform == "darwin" else 1024
    return {"peak_mb": round(peak * unit / 1e6), "cpu_seconds": round(seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {'; '.join(CASES)}")
    for name in parser.parse_args().cases or CASES:
        sizes, command = CASES[name]
        print(json.dumps({name: {size: measure(command, size) for size in sizes}}), flush=True)


if __name__ == "__main__":
    main()
