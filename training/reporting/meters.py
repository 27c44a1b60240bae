"""Measure a run between two log lines: its speed, its sources' shares, and what went wrong."""

import logging
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from math import ceil
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from open_clap.errors import InputError
from open_clap.inference import inferring
from open_clap.model import CLAP, Side
from training.data.batch import Batch
from training.data.source import listed
from training.distributed.launcher import rank_cores
from training.distributed.stopping import DivergedError
from training.distributed.world import World
from training.settings.data import DataConfig
from training.settings.methods import kind_of

log = logging.getLogger(__name__)

# ---- Count a model's arithmetic, and measure how much of it a device can do.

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


# ---- Measure a run between two log lines: its speed, its sources' shares, and what went wrong.

STARVED_SHARE = 0.2
# Waiting is judged over this long, after the first lap, in which the workers start.
JUDGED_SECONDS = 30
# Well above the 16 halvings that take float16's loss scale from its start down to 1.
MAX_SKIPPED_IN_A_ROW = 50


class Stopwatch:
    """Times the steps between two log lines, leaving out evaluations and saves."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._restart()

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass batches through, counting them and the time spent waiting for them."""
        asked = perf_counter()
        for batch in batches:
            self._waiting += perf_counter() - asked
            self._steps += 1
            yield batch
            asked = perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused_at = self._now()
        yield
        self._start += self._now() - paused_at

    def lap(self) -> tuple[int, float, float]:
        """Steps since the last lap, their seconds, and those of them spent waiting for data."""
        times = self._steps, self._now() - self._start, self._waiting
        self._restart()
        return times

    def _restart(self) -> None:
        self._start, self._waiting, self._steps = perf_counter(), 0.0, 0

    def _now(self) -> float:
        """The time at which the device has caught up with the host."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return perf_counter()


def decodes_audio(settings: Mapping[str, Any]) -> bool:
    """Tell from a run's flat settings whether its steps read audio, and so can starve for it."""
    is_stored = settings.get("cache_frozen") and settings.get("freeze_audio")
    kinds = [*map(kind_of, settings.get("losses") or [{"name": settings.get("loss")}])]
    return not is_stored and kinds != ["teacher-text"]


class ThroughputMeter:
    """Measures how fast training goes, and says what to do if the loader holds it back."""

    def __init__(self, world: World, dtype: torch.dtype, workers: int | None) -> None:
        """`workers` is None if nothing is decoded, so that there is nothing to remedy."""
        self.stopwatch = Stopwatch(device := world.device)
        self._workers, self._world = workers, world
        self._peak = peak_flops(device, dtype)
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        self._rated = rated_flops(card, dtype)
        self._laps, self._seconds, self._waited, self._warned = 0, 0.0, 0.0, False

    def report(self, clips: int, flops: float | None) -> dict[str, float]:
        """Return the rates since the last report, for a step of this size. Called on every rank."""
        world, (steps, seconds, waited) = self._world, self.stopwatch.lap()
        # One starved rank holds up all the others.
        share = world.gather(torch.tensor([waited / seconds])).max().item()
        self._judge(seconds, share)
        figures = {
            "samples_per_second": steps * clips * world.size / seconds,
            "data_time": waited / steps,
            "batch_time": seconds / steps,
            "data_wait": share,
        }
        if flops:
            figures["tflops"] = steps * flops / seconds / 1e12
            figures["mfu"] = steps * flops / seconds / self._peak
            if self._rated:
                figures["mfu_rated"] = steps * flops / seconds / self._rated
        return figures

    def _judge(self, seconds: float, share: float) -> None:
        self._laps += 1
        if self._laps == 1 or self._warned or self._workers is None:
            return
        self._seconds, self._waited = self._seconds + seconds, self._waited + share * seconds
        if self._seconds >= JUDGED_SECONDS:
            if (overall := self._waited / self._seconds) > STARVED_SHARE:
                log.warning(f"{overall:.0%} of the time goes on waiting for data: {self._remedy()}")
                self._warned = True
            self._seconds = self._waited = 0.0

    def _remedy(self) -> str:
        return (
            f"each rank has {self._workers} --workers on {rank_cores()} cores. Give it more, "
            "let --audio-cache-gb hold all the clips for the later epochs, or train from "
            "`training.pack --features`, which needs no decoding"
        )


class SourceMeter:
    """Measures each training source's share of the samples, and their mean loss."""

    def __init__(self, names: Sequence[str], world: World) -> None:
        self._names, self._world = names, world
        self._sums = torch.zeros(2, len(names), device=world.device)

    def record(self, sources: Tensor | None, losses: Tensor) -> None:
        """Add this rank's (batch,) sources and losses, on the device."""
        if sources is not None and len(self._names) > 1:
            finite = losses.isfinite()
            self._sums.index_add_(
                1, sources, torch.stack([finite.float(), losses.where(finite, 0)])
            )

    def report(self) -> dict[str, float]:
        """The figures since the last report, over all ranks. Called on every rank."""
        if len(self._names) == 1:
            return {}
        counts, losses = self._world.mean(self._sums).tolist()
        self._sums.zero_()
        scalars = {}
        for name, count, loss in zip(self._names, counts, losses, strict=True):
            scalars[f"share/{name}"] = count / (sum(counts) or 1)
            scalars |= {f"loss/{name}": loss / count} if count else {}
        return scalars


class HealthMeter:
    """Counts skipped steps and unusable clips, and stops a run that has too many of either."""

    def __init__(self, world: World, config: DataConfig, least: int = 0) -> None:
        """The bad clips are taken as a share of at least `least`."""
        self._world, self._config, self._least = world, config, least
        self._skipped = torch.zeros((), dtype=torch.long, device=world.device)
        self._skipped_in_a_row = torch.zeros_like(self._skipped)
        self._new_problems: list[str] = []
        self._known_problems: set[str] = set()
        self._good_reads = self._bad_reads = self._bad_reported = 0

    def record_batch(self, batch: Batch) -> None:
        self._new_problems += batch.problems
        self._good_reads += len(batch.clips) * self._world.size

    def record_step(self, skipped: Tensor) -> None:
        self._skipped += skipped
        self._skipped_in_a_row = (self._skipped_in_a_row + 1) * skipped

    def gather_problems(self) -> None:
        """Count and name the clips that any rank has replaced. Called on every rank."""
        problems = [p for some in self._world.gather_objects(self._new_problems) for p in some]
        for problem in sorted(set(problems) - self._known_problems):
            log.warning("replaced a training clip: %s", problem)
        self._known_problems.update(problems)
        self._bad_reads += len(problems)
        self._new_problems = []

    def require_usable_clips(self) -> None:
        """Raise if too many were not. After `gather_problems`, all ranks reach one verdict."""
        reads = self._good_reads + self._bad_reads
        if self._config.too_many_bad(self._bad_reads, max(reads, self._least)):
            raise InputError(
                f"{self._bad_reads} of the {reads} training clips read were unusable, more than "
                f"--max-bad-fraction {self._config.max_bad_fraction}; out.log names each one, "
                f"such as:{listed(sorted(self._known_problems))}"
            )

    def report(self, step: int) -> dict[str, int]:
        """Warn about, and return, the counts since the last report."""
        if skipped := int(self._skipped):
            log.warning(
                "by step %d: skipped %d steps with a non-finite loss or gradient", step, skipped
            )
        self._skipped.zero_()
        bad, self._bad_reported = self._bad_reads - self._bad_reported, self._bad_reads
        return {"skipped_steps": skipped, "bad_clips": bad}

    def require_progress(self) -> None:
        if (in_a_row := int(self._skipped_in_a_row)) >= MAX_SKIPPED_IN_A_ROW:
            raise DivergedError(
                f"the last {in_a_row} steps had a non-finite loss or gradient, and none reached "
                "the weights: try a lower --lr, or --precision bf16 or fp32"
            )
