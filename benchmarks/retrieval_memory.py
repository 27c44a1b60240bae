"""Peak memory and time of all retrieval metrics, from given embeddings. Prints a JSON object."""

import argparse
import json
import time

import torch
from torch.nn import functional as F

from benchmarks.memory import peak_mb
from training.evaluation.retrieval import Retrieval


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=50_000)
    parser.add_argument("--captions-per-clip", type=int, default=5)
    parser.add_argument("--dim", type=int, default=512)
    options = parser.parse_args()

    torch.manual_seed(0)
    audio = F.normalize(torch.randn(options.clips, options.dim))
    clip_of = torch.arange(options.clips).repeat_interleave(options.captions_per_clip)
    # Noisy enough that the right answer is often not the first.
    text = F.normalize(torch.randn(len(clip_of), options.dim).add_(audio[clip_of], alpha=4))
    started = time.perf_counter()
    metrics = Retrieval(audio, text, clip_of.tolist(), scale=30).metrics(resamples=1000)
    figures = {"peak_mb": peak_mb(), "seconds": round(time.perf_counter() - started)}
    recalls = {key: value for key, value in metrics.items() if key.endswith("R@1")}
    print(json.dumps({"clips": len(audio), "captions": len(text), **figures, **recalls}))


if __name__ == "__main__":
    main()
