"""Export a model by the name of a format."""

import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from open_clap.config import CLIP_DEFAULTS, ELIDED, Stage
from open_clap.errors import InputError
from open_clap.export.card import model_card
from open_clap.export.to_laion import write_laion
from open_clap.export.to_onnx import write_onnx
from open_clap.export.to_transformers import write_transformers
from open_clap.huggingface import ALIASES, split_revision
from open_clap.inference import inferring
from open_clap.io.atomic import naming_write_errors, partial_path, publish, require_new
from open_clap.io.urls import without_secrets
from open_clap.model import CLAP
from open_clap.weights.folder import write_folder
from open_clap.weights.history import (
    CHANGE,
    NAMING_FILES,
    OF_FRAMES,
    attach,
    history_of,
    hub_id,
    shared_name,
)
from open_clap.weights.onnx_import import AudioGraph
from open_clap.weights.probe_folder import find_probe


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


WRITERS: dict[str, Callable[..., str]] = {
    "transformers": write_transformers,
    "laion": write_laion,
    "onnx": write_onnx,
    "open_clap": _write_own,
    "sentence-transformers": _write_sentence_transformer,
}
"""Each fills a folder, and returns the card's text on how to use it."""


def export_model(
    model: CLAP,
    folder: str | Path,
    format: str,
    source: str | None = None,
    *,
    license: str | None = None,
    drop_head: bool = False,
    int8: bool = False,
    labels: Sequence[str] = (),
) -> None:
    """Write a model that is on the CPU, with its card, to a new folder that appears whole.

    Args:
        source: what the model was loaded from, for the card.
        license: the Hub's id of the licence that you give the weights, such as `apache-2.0`.
        drop_head: leave out a frame head, or the classifier of a probe in `source`.
        int8: for ONNX, store the weights in 8 bits, in a quarter of the space.
        labels: for ONNX, write these labels' embeddings in place of the text tower.
    """
    if (int8 or labels) and format != "onnx":
        raise InputError("--int8 and --labels are for --format onnx")
    if isinstance(model.audio_tower, AudioGraph):
        raise InputError("an ONNX export cannot be exported again: name the model that it is from")
    if format not in WRITERS:
        raise InputError(f"--format must be one of {', '.join(WRITERS)}, got {format!r}")
    if license and not re.fullmatch(r"[a-z][a-z0-9.+-]*", license := license.lower()):
        raise InputError(f"--license takes the Hub's id, such as apache-2.0, got {license!r}")
    if model.is_truncated and format != "onnx":
        raise InputError(f"a truncated model cannot be saved in the {format} format")
    if model.config.projection != "mlp" and format in ("transformers", "laion"):
        raise InputError(f"the {format} format needs --projection mlp")
    if model.config.clap_mlploss and format in ("transformers", "onnx"):
        raise InputError(f"the {format} format cannot hold the MLPs of --clap-mlploss")
    if model.config.frame_head and format in ("transformers", "laion") and not drop_head:
        raise InputError(
            f"the {format} format cannot hold the frame head: give --drop-head to leave it out, "
            "or choose onnx or open_clap"
        )
    if source and find_probe(source) and not drop_head:
        raise InputError(
            f"{source} is a probe, and no export holds its classifier: share its model/ folder "
            "as it is, or give --drop-head to export the towers alone"
        )
    require_new(target := Path(folder).expanduser().resolve())
    with naming_write_errors(f"cannot write {target}"), inferring(model, gradients=False):
        shared = _to_share(model, drop_head)
        target.parent.mkdir(parents=True, exist_ok=True)
        # A place of its own, since another export may be on its way to the same folder.
        with TemporaryDirectory(".partial", ".export-", target.parent) as own:
            (partial := partial_path(whole := Path(own, "model"))).mkdir()
            if int8:
                # The scores of the weights in 32 bits are not theirs.
                attach(shared, shared.history.then(Stage(CHANGE, {"Weights": "Rounded to 8 bits"})))
            options = {"int8": int8, "labels": labels} if format == "onnx" else {}
            usage = WRITERS[format](shared, partial, **options)
            card = model_card(shared, partial, format, usage, source, license)
            (partial / "README.md").write_text(card, encoding="utf-8")
            publish(whole)
            # This fails if anything has been put there meanwhile.
            whole.rename(target)


def _to_share(model: CLAP, drop_head: bool) -> CLAP:
    """Return a model with the same tensors, whose settings and notes hold no path or secret."""
    shared, history, config, notes = copy(model), history_of(model), model.config, model.notes
    on_hub = {*history.hub_models, *ALIASES.values(), CLIP_DEFAULTS["tokenizer"]}
    paths: dict = {
        setting: ELIDED + Path(name).name
        for setting in NAMING_FILES
        if "/" in (name := getattr(config, setting))
        and not (split_revision(name)[0] in on_hub or hub_id(name))
    }
    shared.config = replace(config, **paths)
    base = notes.base_model and shared_name(notes.base_model)
    shared.notes = replace(notes, prompts=without_secrets(notes.prompts), base_model=base)
    if drop_head and model.frame_head:
        shared._modules = {**model._modules}
        shared.frame_head, shared.config = None, replace(shared.config, frame_head=False)
        *earlier, last = history.stages
        # No clip's embedding depends on the head, so the other scores still hold.
        scores = {key: one for key, one in last.scores.items() if not key.endswith(OF_FRAMES)}
        last = replace(last, facts=last.facts | {"Frame head": "Left out"}, scores=scores)
        history = replace(history, stages=(*earlier, last))
    attach(shared, history)
    return shared
