"""How long a run is, and at which steps it logs, evaluates and saves."""

from dataclasses import dataclass

from training.settings.sections import LoopConfig


@dataclass(frozen=True)
class StepSchedule:
    """A `step` here is the number of steps done. Everything is due at the last one."""

    config: LoopConfig
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        return self._in_steps(self.config.max_steps, self.config.epochs)

    def epoch_of(self, step: int) -> int:
        """The epoch that a step is part of; both count from 1."""
        return (step - 1) // self.steps_per_epoch + 1

    def left_in_epoch(self, step: int) -> int:
        return min(self.steps_per_epoch - step % self.steps_per_epoch, self.total_steps - step)

    def log_due(self, step: int) -> bool:
        return self._due(step, self.config.log_every)

    def validation_due(self, step: int, own: LoopConfig) -> bool:
        """Whether a set with its `own` intervals is to be evaluated at this step."""
        if step == 0:
            return own.val_at_start
        return self._due(step, self._in_steps(own.val_every, own.val_frequency))

    def save_due(self, step: int) -> bool:
        return self._due(step, self._in_steps(self.config.save_every, self.config.save_frequency))

    def is_most_recent(self, step: int) -> bool:
        """Whether the step gets a checkpoint that later ones replace."""
        return self.config.save_most_recent and step % self.steps_per_epoch == 0

    def _in_steps(self, steps: int | None, epochs: int | None) -> int:
        return steps or (epochs or 0) * self.steps_per_epoch

    def _due(self, step: int, every: int) -> bool:
        return step == self.total_steps or (every > 0 and step % every == 0)
