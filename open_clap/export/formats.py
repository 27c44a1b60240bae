"""Export a model by the name of a format."""

import logging
from collections.abc import Callable
from pathlib import Path

from open_clap.atomic import new_folder
from open_clap.errors import InputError
from open_clap.export.card import model_card
from open_clap.export.to_laion import write_laion
from open_clap.export.to_onnx import write_onnx
from open_clap.export.to_transformers import write_transformers
from open_clap.inference import inferring
from open_clap.model import CLAP
from open_clap.weights.folder import write_folder

log = logging.getLogger(__name__)


def _write_own(model: CLAP, folder: Path) -> str:
    write_folder(model, folder)
    return "```python\nimport open_clap\n\nmodel = open_clap.load(folder)\n```\n"


WRITERS: dict[str, Callable[[CLAP, Path], str]] = {
    "transformers": write_transformers,
    "laion": write_laion,
    "onnx": write_onnx,
    "open_clap": _write_own,
}
"""Each fills a folder, and returns the card's text on how to use it."""


def export_model(model: CLAP, folder: str | Path, format: str, source: str | None = None) -> None:
    """Write a model that is on the CPU, with its card, to a new folder that appears whole.

    Args:
        source: what the model was loaded from, for the card.
    """
    if format not in WRITERS:
        raise InputError(f"--format must be one of {', '.join(WRITERS)}, got {format!r}")
    if model.config.clap_mlploss and format in ("transformers", "onnx"):
        raise InputError(f"the {format} format cannot hold the MLPs of --clap-mlploss")
    if model.config.frame_head and format != "open_clap":
        log.warning("the %s format has no place for the frame head, which is left out", format)
    with new_folder(Path(folder)) as partial, inferring(model, gradients=False):
        card = model_card(model, partial, WRITERS[format](model, partial), source)
        (partial / "README.md").write_text(card, encoding="utf-8")
