"""Print the samples per second of one epoch of our loader, in this process."""

import sys
import time

import torch

from open_clap import create_model
from training.data import clip_reader
from training.data.data import Data
from training.distributed.world import World
from training.settings.flags import parse_settings


def main() -> None:
    flags = "--global-batch-size 32 --workers 0 --tmodel text-transformer --tokenizer roberta-base"
    settings = parse_settings(["--train-data", *sys.argv[1:], *flags.split()])
    # As with a set that is too large to be kept in memory.
    clip_reader.MAX_CLIPS = 0
    data = Data(settings, World(device=torch.device("cpu")))
    batches = data.training_batches(create_model(settings.model), range(data.order.steps_per_epoch))
    next(batches)
    started = time.perf_counter()
    samples = sum(len(batch.clips) for batch in batches)
    print(round(samples / (time.perf_counter() - started), 1))


if __name__ == "__main__":
    main()
