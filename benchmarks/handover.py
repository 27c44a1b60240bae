"""What it costs to hand a batch of 96 waveforms from a worker to the trainer, beside a plain copy.

Both processes share one core, so that none of the work hides behind the other's. The worker starts
from the clips in its memory, and the trainer ends with the batch on its device. Prints JSON.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from statistics import median

import torch

from benchmarks.workload import CLIP_SAMPLES
from open_clap.audio.fit import Clip, Empty, stack_clips
from training.data.batch import Batch
from training.data.loader import TRAINING_BYTES, Prefetch, load_batches
from training.distributed.join import join_world
from training.settings.sections import HardwareConfig

ROWS, BATCHES = 96, 20


def milliseconds(action: Callable[[], object]) -> float:
    """The mean over many times, since a worker that is ahead makes single ones meaningless."""
    started = time.perf_counter()
    for _ in range(BATCHES):
        action()
    return 1000 * (time.perf_counter() - started) / BATCHES


def measure(waveforms: torch.Tensor, device: torch.device, rounds: int) -> dict[str, float]:
    """Against a copy of the float32 batch that the trainer gets, into memory that is in use."""

    def make_batch(rows: Sequence[int], empty: Empty) -> Batch:
        audio, lengths, _ = stack_clips([Clip(waveforms[row], CLIP_SAMPLES) for row in rows], empty)
        return Batch(audio=audio, lengths=lengths, clips=tuple(rows))

    source, target = torch.rand(2, ROWS, CLIP_SAMPLES)
    prefetch = Prefetch.within(TRAINING_BYTES, ROWS, 4 * CLIP_SAMPLES, workers=1, batches=4)
    plans = iter(lambda: range(ROWS), None)
    handed, copied = [], []
    with closing(load_batches(make_batch, plans, prefetch, device)) as batches:
        for _ in range(rounds):
            # Use up what the worker has made meanwhile.
            milliseconds(lambda: next(batches))
            handed.append(milliseconds(lambda: next(batches)))
            time.sleep(0.5)
            copied.append(milliseconds(lambda: target.copy_(source)))
    figures = {"handover_ms": median(handed), "copy_ms": median(copied)}
    return {**figures, "ratio": median(handed) / median(copied)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    floats = torch.rand(ROWS, CLIP_SAMPLES)
    forms = {"float32": floats, "int16": (floats * 2**14).short()}
    with join_world(HardwareConfig(threads=1)) as world:
        result = {name: measure(some, world.device, rounds) for name, some in forms.items()}
    print(json.dumps({"device": world.device.type, **result}))


if __name__ == "__main__":
    main()
