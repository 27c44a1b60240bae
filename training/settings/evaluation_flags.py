"""The command line of the evaluation commands. Imports no torch."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from open_clap.config import ModelConfig
from open_clap.errors import InputError
from training.settings.data import LayoutConfig
from training.settings.flags import parse_command
from training.settings.layers import Layer
from training.settings.parser import Parser
from training.settings.schema import READING, names_in
from training.settings.sections import BulkSettings, Settings

# A config that was written for training must not make an evaluation log to its trackers.
UNTRACKED = {"report_to": ""}
DEFAULTS = {"precision": "fp32", "bootstrap": 1000}
CLASSES = {"class_label_path", "class_descriptions"}
WRITING = {
    *("output", "logs", "name", "report_to"),
    *("wandb_project", "wandb_group", "wandb_notes", "wandb_id"),
}
SCORING = {
    *READING,
    *names_in(LayoutConfig, ModelConfig)
    - {"datasetinfos", "full_train_dataset", "drop_path", "frame_head"},
    *("pretrained", "trust_code", "val_data", "val_where", "prompt"),
    *("device", "precision", "dist_backend", "parallel", "hang_timeout", "join_timeout"),
    *("eval_batch_size", "truncate_dim", "bootstrap", "prefetch_factor", "threads"),
    *WRITING,
}
IN_BULK = SCORING - WRITING - names_in(LayoutConfig) - {"val_data", "val_where", "bootstrap"}
IN_BULK = IN_BULK - {"workers", "prefetch_factor"} | {"kernels"}


def parse_evaluation(
    spelling: str,
    argv: Sequence[str],
    description: str | None,
    names: Container[str],
    rank: int,
    defaults: Callable[[Layer], Layer] = lambda _: DEFAULTS,
    overrides: Layer = UNTRACKED,
) -> tuple[Settings, bool]:
    """Return the settings, and whether `--every-checkpoint` was given."""
    usage = f"{spelling} --pretrained MODEL [flags]"
    parser = Parser(usage=usage, description=description)
    parser.add_argument(
        "--every-checkpoint",
        action="store_true",
        help="Evaluate each checkpoint of the run folder in --pretrained, for one table.",
    )
    settings, own = parse_with_model(parser, names, rank, argv, defaults, overrides)
    return settings, own["every_checkpoint"]


def parse_bulk(
    parser: Parser, argv: Sequence[str], names: Container[str], rank: int
) -> tuple[BulkSettings, dict[str, Any]]:
    """Parse a command that runs a model over a whole source."""
    whole, own = parse_with_model(parser, names, rank, argv)
    return BulkSettings(whole.start, whole.data, whole.evaluation, whole.hardware), own


def parse_with_model(
    parser: Parser,
    names: Container[str],
    rank: int,
    argv: Sequence[str],
    defaults: Callable[[Layer], Layer] = lambda _: DEFAULTS,
    overrides: Layer = UNTRACKED,
) -> tuple[Settings, dict[str, Any]]:
    """Parse a command that needs `--pretrained`. Also return the parser's own arguments."""
    settings, own = parse_command(
        argv, parser, names, overrides, defaults, announce=True, rank=rank
    )
    if not settings.run.pretrained:
        raise InputError("give --pretrained: the weights to evaluate")
    return settings, own
