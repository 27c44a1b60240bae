"""Our own model folders and checkpoints: write them with LoRA merged, and open them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from open_clap.config import (
    ELIDED,
    FrontEndConfig,
    ModelConfig,
    TrainingNotes,
    flat_settings,
    require_slots,
)
from open_clap.errors import InputError
from open_clap.io.atomic import new_folder
from open_clap.io.formats import parse_json, require_known_format
from open_clap.model import CLAP
from open_clap.plugins import is_plugin
from open_clap.weights.checkpoint import (
    OpenSource,
    is_checkpoint,
    read_base,
    read_checkpoint,
    read_state,
)
from open_clap.weights.history import (
    DAMAGE,
    HISTORY_FILE,
    as_json,
    checksum,
    from_json,
    history_in,
    history_of,
)
from open_clap.weights.pretrained import OWN_LAYOUT, Pretrained
from open_clap.weights.tensor_file import read_tensor_file, write_safetensors

# ---- Fold LoRA's updates into the weights, so that a saved model needs no peft.

SCALE = "lora_scale"
"""What the trainer saves for each adapted layer, beside peft's tensors."""


def merge_lora(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of the same model without adapters. That of a plain model stays as it is."""
    merged = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
    for layer in [name.removesuffix(SCALE) for name in tensors if name.endswith(f".{SCALE}")]:
        up, down = (merged.pop(f"{layer}lora_{part}.default.weight") for part in "BA")
        scale = merged.pop(layer + SCALE).to(up.device)
        merged[f"{layer}weight"] = merged[f"{layer}weight"] + scale * up @ down
    return merged


# ---- open_clap's own format: `config.json`, `model.safetensors`, and the towers' files.

FORMAT_VERSION = 2
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
NOTES_FILE = "training.json"
AUDIO_FOLDER, TEXT_FOLDER = "audio", "text"
EMA_FOLDER = "model-ema"
"""In a run folder, beside `model`."""


def save(model: CLAP, folder: str | Path) -> None:
    """Write a new model folder, which appears whole or not at all and loads offline."""
    with new_folder(Path(folder)) as partial:
        write_folder(model, partial)


def write_folder(model: CLAP, folder: Path) -> None:
    describe(model, folder)
    write_safetensors(tensors := merge_lora(model.state_dict()), folder / WEIGHTS_FILE)
    history = replace(history_of(model), checksum=checksum(tensors))
    (folder / HISTORY_FILE).write_text(as_json(history))


def describe(model: CLAP, folder: Path) -> None:
    """Write all of a model folder but its weights."""
    if model.is_truncated:
        raise InputError("a truncated model cannot be saved: save it whole, and cut it on loading")
    description = {"format_version": FORMAT_VERSION, **asdict(model.config)}
    (folder / CONFIG_FILE).write_text(json.dumps(description, indent=2) + "\n")
    if model.notes != TrainingNotes():
        (folder / NOTES_FILE).write_text(json.dumps(asdict(model.notes), indent=2) + "\n")
    (folder / HISTORY_FILE).write_text(as_json(model.history))
    model.audio_tower.save(folder / AUDIO_FOLDER)
    model.text_tower.save(folder / TEXT_FOLDER)
    model.tokenizer.save(folder / TEXT_FOLDER)


def open_folder(
    name: str,
    folder: Path,
    description: dict[str, Any],
    fetch: Callable[[str], Path],
    open_source: OpenSource,
    ema: bool = False,
) -> Pretrained:
    """Open a model folder or a checkpoint.

    `description` is the folder's config, and `fetch` gives the path of a large file in it.
    `open_source` opens the weights that a checkpoint's run started from.
    """
    require_known_format(description.pop("format_version"), FORMAT_VERSION, folder)
    for setting in ("amodel", "tmodel"):
        # An export does not say where a user's code lies: beside it, or in the working folder.
        if is_plugin(tower := description[setting]) and tower.startswith(ELIDED):
            file, _, kind = tower.removeprefix(ELIDED).rpartition(":")
            place = folder if (folder / file).is_file() else Path.cwd()
            description[setting] = f"{place.absolute() / file}:{kind}"
    notes = _read_notes(folder / NOTES_FILE)
    config = ModelConfig(front_end=FrontEndConfig(**description.pop("front_end")), **description)
    return Pretrained(
        name=name,
        settings=flat_settings(config),
        layout=OWN_LAYOUT,
        read=lambda: (
            _from_checkpoint(folder, ema, open_source)
            if is_checkpoint(folder)
            else read_tensor_file(fetch(WEIGHTS_FILE))
        ),
        audio_files=folder / AUDIO_FOLDER if (folder / AUDIO_FOLDER).is_dir() else None,
        text_files=folder / TEXT_FOLDER,
        notes=notes,
        history=history_in(folder, notes, ema),
    )


def _read_notes(path: Path) -> TrainingNotes:
    try:
        return _parse_notes(parse_json(path.read_bytes()) if path.exists() else {})
    except DAMAGE as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _parse_notes(given: Any) -> TrainingNotes:
    notes = TrainingNotes(**given | {"prompts": tuple(given.get("prompts", ()))})
    require_slots(notes.prompts)
    return notes


def _from_checkpoint(folder: Path, ema: bool, open_source: OpenSource) -> dict[str, Tensor]:
    averaged = read_checkpoint(folder, "ema") if ema else {}
    if ema and not averaged:
        raise InputError(f"{folder} has no moving average: its run had no --ema-decay")
    tensors = read_checkpoint(folder, "model")
    if base := read_state(folder).get("base"):
        frozen = read_base(folder, base, open_source).items()
        tensors |= {name.removeprefix("model."): one for name, one in frozen}
    return merge_lora(tensors | averaged)


# ---- Carry a model's notes and history through another program's format.

NOTES_KEY = "open_clap_notes"


def pack_notes(model: CLAP) -> dict[str, Any]:
    """Return plain data to store under `NOTES_KEY`. The model's history must be attached."""
    return {"notes": asdict(model.notes), "history": json.loads(as_json(model.history))}


def unpack_notes(content: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the `notes` and `history` for a `Pretrained`, if `content` has `NOTES_KEY`."""
    if not (packed := content.get(NOTES_KEY)):
        return {}
    try:
        history = from_json(json.dumps(packed["history"]))
        return {"notes": _parse_notes(packed["notes"]), "history": history}
    except DAMAGE as error:
        raise InputError(f"cannot read {NOTES_KEY} in {name}: {error!r}") from error
