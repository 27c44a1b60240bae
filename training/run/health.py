"""Count skipped steps and unusable clips, and stop a run that has too many of either."""

import logging

import torch

from open_clap.errors import InputError
from training.command import DivergedError
from training.data.batch import Batch
from training.data.omissions import listed
from training.distributed.world import World
from training.settings.data import DataConfig
from training.state import StepResult

log = logging.getLogger(__name__)

# Well above the 16 halvings that take float16's loss scale from its start down to 1.
MAX_SKIPPED_IN_A_ROW = 50


class Health:
    def __init__(self, world: World, config: DataConfig, stops_at_once: bool = False) -> None:
        self._world = world
        self._config, self._stops_at_once = config, stops_at_once
        self._skipped = torch.zeros((), dtype=torch.long, device=world.device)
        self._skipped_in_a_row = torch.zeros_like(self._skipped)
        self._new_problems: list[str] = []
        self._known_problems: set[str] = set()
        self._good_reads = self._bad_reads = 0

    def record(self, step: int, batch: Batch, result: StepResult) -> None:
        if self._stops_at_once and result.skipped:
            raise DivergedError(
                f"step {step} had a loss of {result.loss:g} and a gradient norm of "
                f"{result.grad_norm:g}, and --on-non-finite is stop"
            )
        self._skipped += result.skipped
        self._skipped_in_a_row = (self._skipped_in_a_row + 1) * result.skipped
        self._new_problems += batch.problems
        self._good_reads += len(batch.clips) * self._world.size

    def report(self, step: int) -> dict[str, int]:
        """Warn about, and return, the counts since the last report. Called on every rank."""
        if skipped := int(self._skipped):
            log.warning(
                "by step %d: skipped %d steps with a non-finite loss or gradient", step, skipped
            )
        problems = [p for some in self._world.gather_objects(self._new_problems) for p in some]
        for problem in sorted(set(problems) - self._known_problems):
            log.warning("replaced a training clip: %s", problem)
        self._known_problems.update(problems)
        self._bad_reads += len(problems)
        self._skipped.zero_()
        self._new_problems = []
        return {"skipped_steps": skipped, "bad_clips": len(problems)}

    def require_healthy(self) -> None:
        """Call after `report`; all ranks then reach the same verdict."""
        if (in_a_row := int(self._skipped_in_a_row)) >= MAX_SKIPPED_IN_A_ROW:
            raise DivergedError(
                f"the last {in_a_row} steps had a non-finite loss or gradient, and none reached "
                "the weights: try a lower --lr, or --precision bf16 or fp32"
            )
        reads = self._good_reads + self._bad_reads
        if self._config.too_many_bad(self._bad_reads, reads):
            raise InputError(
                f"{self._bad_reads} of the {reads} training clips read were unusable, more than "
                f"--max-bad-fraction {self._config.max_bad_fraction}; out.log names each one, "
                f"such as:{listed(sorted(self._known_problems))}"
            )
