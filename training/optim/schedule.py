"""Learning rates as a function of the step, so that there is no state to save."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WarmupCosine:
    peak: float
    warmup_steps: int
    total_steps: int | None
    """Without it, the rate stays at its peak."""

    def __call__(self, step: int) -> float:
        """The rate of the update that follows `step` earlier ones."""
        if step < self.warmup_steps:
            return self.peak * (step + 1) / self.warmup_steps
        if self.total_steps is None:
            return self.peak
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.peak * (1 + math.cos(math.pi * progress)) / 2
