"""The settings of evaluation, and of the linear probe."""

from dataclasses import dataclass, field

from open_clap.config import Activation, ProbeLoss
from open_clap.errors import InputError, require_positive, require_range

PROBE_METRICS = ("acc", "map", "mauc")


@dataclass(frozen=True, kw_only=True)
class DetectionConfig:
    """Evaluating detection"""

    detection_threshold: float = 0.5
    """A frame counts as detected above this score, for the two F1 scores. Choose it on other data
    than the test set."""
    detection_window: float | None = None
    """Slide windows of these seconds in place of the frame head; with no head, by default 1."""
    detection_hop: float | None = None
    """The seconds between those windows' starts; by default half a window."""

    def __post_init__(self) -> None:
        require_range(self, "detection_threshold", below=1)
        require_positive(self, "detection_window", "detection_hop")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """Evaluation"""

    eval_batch_size: int | None = None
    """Clips or captions that a rank embeds at once; by default 64, or 8 clips on a CPU."""
    class_label_path: str | None = None
    """The classes, if not the labels in the data: JSON from label to index, a list, or a table."""
    class_descriptions: str | None = None
    """More texts for zero-shot's classes: JSON from label to text, or a table with description."""
    truncate_dim: int | None = None
    """Outside training: use only the embeddings' first numbers."""
    bootstrap: int = 0
    """Resamples of the clips for 95% intervals; with 0 there are none."""
    detection: DetectionConfig = field(default_factory=DetectionConfig)

    def __post_init__(self) -> None:
        require_positive(self, "eval_batch_size", "truncate_dim")
        require_range(self, "bootstrap")


@dataclass(frozen=True, kw_only=True)
class ProbeConfig:
    """Linear probe"""

    lp_freeze: bool = False
    """Train the head alone. Otherwise the audio tower is fine-tuned with it, at --lr."""
    lp_mlp: bool = False
    """Give the head a hidden layer, twice as wide as the embedding."""
    lp_act: Activation | None = None
    """A function applied to the head's outputs, before the loss."""
    lp_loss: ProbeLoss = "bce"
    """bce scores each class on its own, ce the classes against each other."""
    lp_metrics: str = "map,mauc,acc"
    """Any of acc, map and mauc, joined by commas."""
    lp_lr: float = 1e-3
    """The head's learning rate, constant with --lp-freeze. If only --lr is given, that."""
    fold_column: str | None = None
    """Cross-validate: hold out the rows with each value of this column in turn."""

    def __post_init__(self) -> None:
        require_range(self, "lp_lr")
        if not self.metrics or not set(self.metrics) <= set(PROBE_METRICS):
            raise InputError(f"--lp-metrics takes acc, map and mauc, got {self.lp_metrics!r}")

    @property
    def metrics(self) -> list[str]:
        return self.lp_metrics.replace(",", " ").split()
