"""Count a model's arithmetic, and measure how much of it a device can do."""

import re
from collections.abc import Callable, Container
from functools import cache
from math import ceil
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from open_clap.inference import inferring
from open_clap.model import CLAP, Side
from training.data.batch import Batch

TYPICAL_TOKENS = 16
# The matrices grow until a product keeps the device busy, yet takes no time to speak of.
MATRIX_SIZES, BUSY_SECONDS, TRIES = (256, 512, 1024, 2048, 4096, 8192), 0.004, 4
# The maker's TFLOP/s for dense 16-bit products with float32 sums, by words of the card's name.
RATED_TFLOPS = {
    **{"B200": 2250, "H200 NVL": 835, "H200": 989, "GH200": 989},
    **{"H100 NVL": 835, "H100 PCIE": 756, "H100": 989},
    **{"L40S": 362, "L40": 181, "L4": 121, "RTX 4090": 165},
    **{"A100": 312, "A40": 150, "A30": 165, "A10": 125, "RTX A6000": 155, "RTX 3090": 71},
    **{"V100 PCIE": 112, "V100": 125, "T4": 65},
}


class ModelFlops:
    """The matrix products and convolutions of the towers. Padding and recomputing do not count."""

    def __init__(self, model: CLAP, stored: Container[Side] = ()) -> None:
        """Runs each tower whose outputs are not `stored`, so call this before any is compiled."""
        self._model, config = model, model.config
        clip = torch.zeros(1, config.front_end.clip_samples, device=model.device)
        ids = clip.new_zeros(1, min(TYPICAL_TOKENS, config.text_max_length), dtype=torch.long)
        mask, self._per_clip, self._per_token = torch.ones_like(ids, dtype=torch.bool), 0.0, 0.0
        with inferring(model, gradients=False):
            if "audio" not in stored:
                self._per_clip = _count(lambda: model.encode_audio(clip))
            if "text" not in stored:
                self._per_token = _count(lambda: model.encode_text(ids, mask)) / ids.shape[1]

    def of_step(self, batch: Batch) -> float:
        model, clips = self._model, float(len(batch.clips))
        framing = model.config.front_end
        if not model.audio_tower.fixed_length:
            whole = framing.clip_samples
            clips = batch.lengths.clamp(max=whole).sum().item() / whole
        if batch.kept is not None:
            clips = sum(batch.kept_counts) / ceil(framing.clip_frames / model.config.patch_frames)
        audio = self._per_clip * clips * _passes(model.audio_tower)
        text = self._per_token * sum(batch.caption_lengths) * _passes(model.text_tower)
        return audio + text


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measure a device's FLOP/s in a large matrix product: what it reaches, not what is claimed."""
    random = torch.Generator(device)
    for size in MATRIX_SIZES:
        matrix = torch.randn(size, size, generator=random, device=device, dtype=dtype)
        seconds = []
        for _ in range(TRIES):
            started = perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds.append(perf_counter() - started)
        if min(seconds) > BUSY_SECONDS:
            break
    return 2 * size**3 / min(seconds)


def rated_flops(card: str, dtype: torch.dtype) -> float | None:
    """Look up the FLOP/s that the maker of a GPU claims; None if that is not known."""
    words = {*re.split(r"[ -]", card.upper())}
    # A slice of a card, or its form for laptops, has the name but not the rate.
    if dtype == torch.float32 or words & {"MIG", "LAPTOP"}:
        return None
    rates = (rate for name, rate in RATED_TFLOPS.items() if {*name.split()} <= words)
    return next((1e12 * rate for rate in rates), None)


def _count(work: Callable[[], Any]) -> int:
    # PyTorch has no formula for its attention on a CPU.
    with (
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        work()
    return counter.get_total_flops()


def _passes(tower: nn.Module) -> int:
    """Count a step in forward passes: a backward pass takes two products for each of theirs."""
    return 3 if any(parameter.requires_grad for parameter in tower.parameters()) else 1
