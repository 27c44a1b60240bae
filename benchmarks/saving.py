"""What a checkpoint of HTSAT-tiny + RoBERTa costs the training that goes on beside it.

Rounds of steps with and without a save at their start take turns. Prints a JSON object.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.state import state_for
from open_clap.devices import choose_device
from training.checkpoint.manager import CheckpointManager
from training.checkpoint.restore import starting_model
from training.checkpoint.retention import Retention, Score
from training.data.batch import Batch
from training.distributed.launcher import keep_freed_memory
from training.distributed.world import World
from training.settings.flags import parse_settings
from training.train import train_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=8, help="in a round; must outlast the write")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    options = parser.parse_args()

    keep_freed_memory()
    settings = parse_settings(["--keep-checkpoints=1"])
    world, model = World(device=choose_device("auto")), starting_model(settings.start)
    state = state_for(settings, world, model)
    size, samples = options.batch_size, settings.model.front_end.clip_samples
    ids, mask = model.tokenizer([f"a dog barks {n} times, far away" for n in range(size)])
    batch = Batch(
        audio=0.1 * torch.randn(size, samples),
        lengths=torch.full((size,), samples),
        clips=tuple(range(size)),
        ids=ids,
        mask=mask,
    ).to(world.device)
    train_step(state, batch)

    times: dict[str, list[float]] = {"plain": [], "saving": [], "pause": [], "write": []}
    with TemporaryDirectory(dir=options.folder) as name:
        retention = Retention(Path(name), settings.keeping, Score(settings.keeping, []))
        checkpoints = CheckpointManager(
            Path(name), retention, {}, "benchmark", world, sharded=False
        )
        for kind in ["plain", "saving"] * options.rounds:
            started, clock = time.perf_counter(), time.time()
            if kind == "saving":
                checkpoints.save(state.step, state.tensors(), {}, None)
                times["pause"].append(time.perf_counter() - started)
            for _ in range(options.steps):
                train_step(state, batch).loss.item()
            checkpoints.wait()
            times[kind].append(time.perf_counter() - started)
            if kind == "saving":
                times["write"].append(Path(name).stat().st_mtime - clock)
        written = sum(path.stat().st_size for path in Path(name).rglob("*.distcp"))

    pairs = zip(times["saving"], times["plain"], strict=True)
    lost = sorted(round(saving - plain, 1) for saving, plain in pairs)
    figures = {
        "checkpoint_mb": round(written / 1e6),
        "step_seconds": round(median(times["plain"]) / options.steps, 2),
        "pause_seconds": round(median(times["pause"]), 2),
        "write_seconds": round(median(times["write"]), 1),
        "lost_seconds": lost,
        "share_at_default_interval": round(
            median(lost) / (60 * (settings.loop.save_minutes or 0)), 5
        ),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
