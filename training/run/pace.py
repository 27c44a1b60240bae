"""How fast training goes, and what to do if the loader holds it back."""

import logging

import torch

from training.data.batch import Batch
from training.distributed.launcher import rank_cores
from training.run.flops import peak_flops, rated_flops
from training.run.stopwatch import Stopwatch
from training.state import TrainState

log = logging.getLogger(__name__)

STARVED_SHARE = 0.2
# Waiting is judged over this long, after the first lap, in which the workers start.
JUDGED_SECONDS = 30


class Pace:
    def __init__(self, workers: int, state: TrainState) -> None:
        self.stopwatch = Stopwatch(state.world.device)
        self._workers, self._state = workers, state
        device, dtype = state.world.device, state.precision.dtype
        self._peak = peak_flops(device, dtype)
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        self._rated = rated_flops(card, dtype)
        self._laps, self._seconds, self._waited, self._warned = 0, 0.0, 0.0, False

    def report(self, batch: Batch) -> dict[str, float]:
        """Figures since the last report, with `batch` as the latest. Called on every rank."""
        world, (steps, seconds, waited) = self._state.world, self.stopwatch.lap()
        # One starved rank holds up all the others.
        share = world.gather(torch.tensor([waited / seconds])).max().item()
        self._judge(seconds, share)
        figures = {
            "samples_per_second": steps * len(batch.clips) * world.size / seconds,
            "data_time": waited / steps,
            "batch_time": seconds / steps,
            "data_wait": share,
        }
        if flops := self._state.task.flops(batch):
            figures["tflops"] = steps * flops / seconds / 1e12
            figures["mfu"] = steps * flops / seconds / self._peak
            if self._rated:
                figures["mfu_rated"] = steps * flops / seconds / self._rated
        return figures

    def _judge(self, seconds: float, share: float) -> None:
        self._laps += 1
        if self._laps == 1 or self._warned:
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
