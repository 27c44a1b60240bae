"""Layers of settings, such as a config or the flags, and how one is laid over another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from open_clap.errors import InputError, flag
from training.settings.config_file import CONFIG_FILE, read_config_file
from training.settings.methods import LossConfig
from training.settings.sections import RunConfig, default_run_name

# Two ways to say one thing: giving either clears the other from the layers below.
ALTERNATIVES = [
    ("batch_size", "global_batch_size"),
    ("epochs", "max_steps"),
    ("val_frequency", "val_every"),
    ("save_frequency", "save_every"),
]
# What a fork does not take over from the run that it starts from.
OWN_TO_A_RUN = (
    *("output", "logs", "name", "fork_from", "callbacks", "wandb_id", "trust_code"),
    *("device", "dist_backend", "parallel"),
)

Layer = Mapping[str, Any]


def merge(layers: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for pair in ALTERNATIVES:
            chosen = [name for name in pair if layer.get(name) is not None]
            if len(chosen) == 2:
                raise InputError(f"give {flag(pair[0])} or {flag(pair[1])}, not both")
            if chosen:
                merged |= dict.fromkeys(pair)
        # `--loss` is a list of one. A run's own config spells out both, with one of them unused.
        if layer.get("losses") or "loss" in layer:
            merged |= {"loss": LossConfig.loss, "losses": []}
        if layer.get("name") or layer.get("logs"):
            merged["output"] = None
        merged |= layer
    return merged


def named_folder(given: Layer) -> Path | None:
    """The run folder, unless it is to be named after the time."""
    if output := given.get("output"):
        return Path(output).expanduser()
    name = given.get("name") or default_run_name()
    return Path(given.get("logs") or RunConfig.logs, name).expanduser() if name else None


def inherited(given: Layer) -> dict[str, Any]:
    """The settings of the run that a fork starts from."""
    if not (source := given.get("fork_from")):
        return {}
    # The fork must still resume once that run has dropped the checkpoint.
    for folder in filter(None, [Path(source).expanduser(), named_folder(given)]):
        if (path := folder / CONFIG_FILE).is_file():
            return {k: v for k, v in read_config_file(str(path)).items() if k not in OWN_TO_A_RUN}
    raise InputError(f"--fork-from {source} is not a checkpoint, such as RUN/checkpoints/step_N")
