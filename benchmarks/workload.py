"""The work that every contender is timed on, and the process that times one of them.

This also runs in the peers' environments, so it imports nothing of ours.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.memory import peak_mb
from benchmarks.random_roberta import END, PAD, START

CLIP_SAMPLES = 480_000
# A log-normal with a mean of 14 tokens and a 95th percentile of 24, like AudioCaps and Clotho.
LOG_TOKENS_MEAN, LOG_TOKENS_STD = 2.57, 0.37

Step = Callable[[int], Tensor]
"""Takes an optimizer step on the batch of that number, and returns the loss."""


@dataclass(frozen=True)
class Workload:
    device: torch.device
    precision: str
    """bf16 where the hardware has it, else fp32."""
    flags: str
    """The contender's own."""
    waveform: Tensor
    """(batch, samples), on the device."""
    captions: list[Tensor]
    """For each step of a round, ids (batch, tokens) on the device, padded to their longest."""
    lengths: list[tuple[int, ...]]
    """For each step, its captions' tokens, as a loader knows them on the host."""


def caption_lengths(count: int) -> Tensor:
    """(count,), in tokens."""
    lengths = torch.empty(count).log_normal_(LOG_TOKENS_MEAN, LOG_TOKENS_STD)
    return lengths.round().clamp(3, 77).long()


def serve(build: Callable[[Workload], Step]) -> None:
    """Warm up, then time one round for each line of input. Each answer is a line of JSON."""
    # Whatever a library prints must not end up among the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    workload = _workload(**json.loads(sys.argv[1]))
    step = build(workload)
    # A heap takes this long to reach its size, and a compiler to meet every shape.
    _round(step, workload)
    print(json.dumps(_round(step, workload)), file=answers)
    for _ in sys.stdin:
        print(json.dumps(_round(step, workload)), file=answers)


def _workload(device: str, precision: str, flags: str, batch_size: int, steps: int) -> Workload:
    torch.manual_seed(0)
    waveform = 0.1 * torch.randn(batch_size, CLIP_SAMPLES)
    captions, counts = [], []
    for _ in range(steps):
        lengths = caption_lengths(batch_size)[:, None]
        ids = torch.randint(3, 50_000, (batch_size, int(lengths.max())))
        ids[:, 0] = START
        ids.scatter_(1, lengths - 1, END).masked_fill_(torch.arange(ids.shape[1]) >= lengths, PAD)
        captions.append(ids.to(device))
        counts.append(tuple(lengths.flatten().tolist()))
    return Workload(torch.device(device), precision, flags, waveform.to(device), captions, counts)


def _round(step: Step, workload: Workload) -> dict[str, Any]:
    steps = len(workload.captions)
    # The null GPU's count of bytes by kernel, which is there under its `--traffic`.
    moved = getattr(sys.modules.get("null_gpu.traffic"), "moved", {})
    moved.clear()
    start = time.perf_counter()
    losses = [step(number).detach() for number in range(steps)]
    # Reading the last loss alone would not wait for the last update.
    if workload.device.type == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if not all(math.isfinite(loss) for loss in losses):
        raise RuntimeError("a loss is not finite, so the timing means nothing")
    if workload.device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_reserved()
    else:
        peak_bytes = peak_mb() * 10**6
    return {
        "pairs_per_second": steps * len(workload.waveform) / seconds,
        "peak_gb": peak_bytes / 1e9,
        "gb_by_kernel": {name: size / steps / 1e9 for name, size in moved.items()},
    }
