"""open_clap's own format: `config.json`, `model.safetensors`, and the text side's files."""

import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from open_clap.atomic import partial_path, publish
from open_clap.config import ModelConfig
from open_clap.errors import InputError, flag
from open_clap.model import CLAP, create_model
from open_clap.towers.huggingface_text import HuggingFaceText
from open_clap.weights.description import CONFIG_FILE, find_model, read_config, write_config

WEIGHTS_FILE = "model.safetensors"
TEXT_FOLDER = "text"
# Changing one of these can leave every shape intact, and yet make the weights meaningless.
FIXED_BY_WEIGHTS = ("amodel", "audio_heads", "tmodel", "text_heads", "tokenizer", "text_pooling")


def save(model: CLAP, folder: str | Path) -> None:
    """Write a new model folder, which appears whole or not at all and loads offline."""
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"cannot save the model: {folder} exists and is not an empty folder")
    partial = partial_path(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    write_config(model.config, partial)
    weights = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    save_file(weights, partial / WEIGHTS_FILE)
    # safetensors leaves its file readable by the owner alone.
    shutil.copymode(partial / CONFIG_FILE, partial / WEIGHTS_FILE)
    model.tokenizer.save(partial / TEXT_FOLDER)
    if isinstance(model.text_tower, HuggingFaceText):
        model.text_tower.architecture.save_pretrained(partial / TEXT_FOLDER)
    publish(folder)


def load(path: str | Path, *, config: ModelConfig | None = None) -> CLAP:
    """Load a model folder or a finished run's folder, on the CPU and in evaluation mode.

    Args:
        config: settings to use in place of the saved ones, such as another clip length.
            Those that the weights cannot follow are refused.
    """
    folder = find_model(path)
    saved = read_config(folder)
    config = config or saved
    for name in FIXED_BY_WEIGHTS:
        if getattr(config, name) != getattr(saved, name):
            raise InputError(
                f"{folder} was trained with {flag(name)} {getattr(saved, name)}, "
                f"not {getattr(config, name)}"
            )
    try:
        weights = load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read the weights {folder / WEIGHTS_FILE}: {error}") from error
    model = create_model(config, folder / TEXT_FOLDER)
    if problems := _mismatches(weights, model.state_dict()):
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(
            f"the weights in {folder} do not fit the model: {'; '.join(problems[:3])}{more}"
        )
    model.load_state_dict(weights)
    return model.eval()


def _mismatches(found: dict[str, torch.Tensor], needed: dict[str, torch.Tensor]) -> list[str]:
    problems = [f"{name} is missing" for name in needed if name not in found]
    for name, value in found.items():
        if name not in needed:
            problems.append(f"{name} has no place")
        elif value.shape != needed[name].shape:
            problems.append(f"{name} is {tuple(value.shape)}, not {tuple(needed[name].shape)}")
    return problems
