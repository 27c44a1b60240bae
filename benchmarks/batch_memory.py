"""Peak memory and time of one training step at several global batch sizes. Prints a JSON object.

The model is `--config small` on clips of one second, and the batch is random.
"""

import argparse
import json
import time

import torch

from benchmarks.memory import in_new_process, peak_mb
from benchmarks.state import state_for
from open_clap.devices import choose_device
from training.data.batch import Batch
from training.distributed.launcher import keep_freed_memory
from training.distributed.world import World
from training.settings.flags import parse_settings
from training.train import train_step

TOKENS = 32


def measure(pairs: int, micro_batch: int | None) -> dict[str, float]:
    keep_freed_memory()
    torch.manual_seed(0)
    flags = "--config small --clip-seconds 1 --precision fp32 --no-compile"
    flags += f" --micro-batch-size {micro_batch}"
    settings, world = parse_settings(flags.split()), World(device=choose_device("auto"))
    state, samples = state_for(settings, world), settings.model.front_end.clip_samples
    batch = Batch(
        audio=torch.randn(pairs, samples),
        lengths=torch.full((pairs,), samples),
        clips=tuple(range(pairs)),
        ids=torch.randint(3, 256, (pairs, TOKENS)),
        mask=torch.ones(pairs, TOKENS, dtype=torch.bool),
    ).to(world.device)
    started = time.perf_counter()
    loss = train_step(state, batch).loss.item()
    seconds, on_gpu = time.perf_counter() - started, world.device.type == "cuda"
    return {
        "peak_mb": round(torch.cuda.max_memory_allocated() / 1e6) if on_gpu else peak_mb(),
        "audio_mb": round(batch.audio.nbytes / 1e6),
        "seconds": round(seconds, 1),
        "loss": round(loss, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[256, 2304, 32768])
    parser.add_argument("--micro-batch-size", type=int, default=128)
    parser.add_argument("--whole-up-to", type=int, default=2304, help="also without micro-batches")
    options = parser.parse_args()
    results = {}
    for pairs in options.batches:
        results[f"{pairs}, micro"] = in_new_process(measure, pairs, options.micro_batch_size)
        if pairs <= options.whole_up_to:
            results[f"{pairs}, whole"] = in_new_process(measure, pairs, None)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
