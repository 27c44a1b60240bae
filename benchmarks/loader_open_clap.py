"""Print the samples per second in each of two epochs of our loader, in this process."""

import sys
import time
from itertools import islice

import torch

from open_clap import create_model
from training.data.data import Data
from training.distributed.launcher import keep_freed_memory
from training.distributed.world import World
from training.settings.flags import parse_settings


def main() -> None:
    flags = "--global-batch-size 32 --workers 0 --tmodel text-transformer --tokenizer roberta-base"
    settings = parse_settings(["--train-data", *sys.argv[1:], *flags.split()])
    keep_freed_memory()
    data = Data(settings, World(device=torch.device("cpu")))
    steps = data.order.steps_per_epoch
    batches = data.training_batches(create_model(settings.model), range(2 * steps))
    for _ in range(2):
        next(batches)
        started = time.perf_counter()
        samples = sum(len(batch.clips) for batch in islice(batches, steps - 1))
        print(round(samples / (time.perf_counter() - started), 1), end=" ")


if __name__ == "__main__":
    main()
