"""Peak memory and time of embedding a minute and an hour of audio, each in a new process.

Prints a JSON object.
"""

import argparse
import json
import time
import wave
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import open_clap
from benchmarks.memory import in_new_process, peak_mb

RATE = 44100


def write_noise(path: Path, seconds: int) -> None:
    random = np.random.RandomState(0)
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        for _ in range(seconds):
            file.writeframes(random.randint(-3000, 3000, 2 * RATE, "<i2").tobytes())


def measure(fusion: bool, path: Path) -> dict[str, float]:
    # A small text tower and random weights, so that loading a model does not set the peak.
    config = open_clap.model_config(tmodel="text-transformer", enable_fusion=fusion)
    model = open_clap.create_model(config)
    started = time.perf_counter()
    model.embed_audio(path)
    return {"peak_mb": peak_mb(), "seconds": round(time.perf_counter() - started, 1)}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    results = {}
    with TemporaryDirectory() as folder:
        for minutes in (1, 60):
            write_noise(path := Path(folder) / "noise.wav", 60 * minutes)
            for fusion in (False, True):
                name = f"{'fused' if fusion else 'unfused'}, {minutes} min"
                results[name] = in_new_process(measure, fusion, path)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
