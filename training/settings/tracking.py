"""The settings of what a run shows, and where."""

from dataclasses import dataclass

from open_clap.errors import InputError


@dataclass(frozen=True, kw_only=True)
class TrackingConfig:
    """Report and trackers"""

    report_to: str = ""
    """Trackers besides the JSONL files: tensorboard, wandb, both with a comma, or all."""
    examples: bool = True
    """Show some validation clips and captions in report.html and TensorBoard. --no-examples keeps
    audio and captions out of all that the run writes or sends."""
    wandb_examples: bool = False
    """Send those clips and captions to Weights & Biases too."""
    wandb_project: str | None = None
    """By default WANDB_PROJECT, or else open_clap."""
    wandb_group: str | None = None
    """A name under which W&B shows several runs together."""
    wandb_notes: str = ""
    """Describes the run in W&B, and names it there if it has no --name."""
    wandb_id: str | None = None
    """The W&B run to continue. By default each run folder has one of its own."""

    def __post_init__(self) -> None:
        if unknown := self.trackers - {"tensorboard", "wandb"}:
            raise InputError(f"--report-to takes tensorboard, wandb or all, got {unknown.pop()!r}")

    @property
    def trackers(self) -> set[str]:
        names = self.report_to.replace("all", "tensorboard,wandb").replace(",", " ")
        return set(names.split()) - {"none"}
