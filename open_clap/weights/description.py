"""A model folder's `config.json`, which can be read without importing torch."""

import json
from dataclasses import asdict
from pathlib import Path

from open_clap.config import FrontEndConfig, ModelConfig
from open_clap.errors import InputError

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"


def find_model(path: str | Path) -> Path:
    """Return the model folder that `path` is, or that the run folder `path` holds."""
    path = Path(path).expanduser()
    for folder in (path / "model", path):
        if (folder / CONFIG_FILE).is_file():
            return folder
    if not path.exists():
        raise InputError(f"cannot load a model from {path}: no such file or folder")
    raise InputError(
        f"cannot load a model from {path}: it is neither a model folder (with {CONFIG_FILE}) "
        "nor the folder of a finished run (with model/)"
    )


def write_config(config: ModelConfig, folder: Path) -> None:
    description = {"format_version": FORMAT_VERSION, **asdict(config)}
    (folder / CONFIG_FILE).write_text(json.dumps(description, indent=2) + "\n")


def read_config(folder: Path) -> ModelConfig:
    path = folder / CONFIG_FILE
    try:
        description = json.loads(path.read_bytes())
        require_known_format(description.pop("format_version"), FORMAT_VERSION, folder)
        front_end = FrontEndConfig(**description.pop("front_end"))
        return ModelConfig(front_end=front_end, **description)
    except InputError:
        raise
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} does not describe an open_clap model: {error!r}") from error


def require_known_format(version: int, newest_known: int, path: Path) -> None:
    if version > newest_known:
        raise InputError(
            f"{path} has format version {version}, and this open_clap reads up to "
            f"{newest_known}: upgrade open_clap"
        )
