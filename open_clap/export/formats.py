"""Export a model by the name of a format."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from open_clap.errors import InputError
from open_clap.export.card import model_card
from open_clap.export.to_laion import write_laion
from open_clap.export.to_onnx import write_onnx
from open_clap.export.to_transformers import write_transformers
from open_clap.inference import inferring
from open_clap.io.atomic import new_folder
from open_clap.model import CLAP
from open_clap.weights.folder import write_folder

log = logging.getLogger(__name__)


def _write_own(model: CLAP, folder: Path) -> str:
    write_folder(model, folder)
    return "```python\nimport open_clap\n\nmodel = open_clap.load(folder)\n```\n"


def _write_sentence_transformer(model: CLAP, folder: Path) -> str:
    if not find_spec("sentence_transformers"):
        raise InputError("this format needs: pip install sentence-transformers")
    from open_clap.integrations.sentence_transformers import as_sentence_transformer

    as_sentence_transformer(model, device="cpu").save(str(folder), create_model_card=False)
    return (
        "With open_clap installed:\n\n```python\nfrom sentence_transformers import "
        "SentenceTransformer\n\nmodel = SentenceTransformer(folder, trust_remote_code=True)\n```\n"
    )


WRITERS: dict[str, Callable[[CLAP, Path], str]] = {
    "transformers": write_transformers,
    "laion": write_laion,
    "onnx": write_onnx,
    "open_clap": _write_own,
    "sentence-transformers": _write_sentence_transformer,
}
"""Each fills a folder, and returns the card's text on how to use it."""


def export_model(model: CLAP, folder: str | Path, format: str, source: str | None = None) -> None:
    """Write a model that is on the CPU, with its card, to a new folder that appears whole.

    Args:
        source: what the model was loaded from, for the card.
    """
    if format not in WRITERS:
        raise InputError(f"--format must be one of {', '.join(WRITERS)}, got {format!r}")
    if model.is_truncated and format != "onnx":
        raise InputError(f"a truncated model cannot be saved in the {format} format")
    if model.config.projection != "mlp" and format in ("transformers", "laion"):
        raise InputError(f"the {format} format needs --projection mlp")
    if model.config.clap_mlploss and format in ("transformers", "onnx"):
        raise InputError(f"the {format} format cannot hold the MLPs of --clap-mlploss")
    if model.config.frame_head and format in ("transformers", "laion", "onnx"):
        log.warning("the %s format has no place for the frame head, which is left out", format)
    with new_folder(Path(folder)) as partial, inferring(model, gradients=False):
        card = model_card(model, partial, WRITERS[format](model, partial), source)
        (partial / "README.md").write_text(card, encoding="utf-8")
