"""A probe's folder: `probe.json` and `probe.safetensors`, beside its model or naming it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from open_clap.config import flat_settings
from open_clap.errors import InputError
from open_clap.huggingface import Location
from open_clap.io.atomic import new_folder
from open_clap.io.formats import parse_json, require_known_format
from open_clap.io.urls import is_url, without_secrets
from open_clap.messages import first_line
from open_clap.probe import Head, HeadConfig, Probe
from open_clap.weights.checkpoint import is_checkpoint, read_checkpoint
from open_clap.weights.folder import describe, write_folder
from open_clap.weights.loading import load
from open_clap.weights.tensor_file import read_tensor_file, write_safetensors

FORMAT_VERSION = 1
PROBE_FILE = "probe.json"
HEAD_FILE = "probe.safetensors"


def save_probe(probe: Probe, folder: Path, model_source: str | None = None) -> None:
    """Write a new folder. With `model_source`, the model is named and not copied."""
    with new_folder(folder) as partial:
        _describe_head(probe, partial, model_source)
        write_safetensors(probe.head.state_dict(), partial / HEAD_FILE)
        if not model_source:
            write_folder(probe.model, partial)


def describe_probe(probe: Probe, folder: Path, model_source: str | None) -> None:
    """Write all of a probe's folder but its weights."""
    _describe_head(probe, folder, model_source)
    if not model_source:
        describe(probe.model, folder)


def find_probe(source: Location) -> Path | None:
    if is_url(source):
        return None
    path = Path(source).expanduser()
    return next((one for one in (path / "model", path) if (one / PROBE_FILE).is_file()), None)


def load_probe(
    source: Location, *, device: torch.device | str = "cpu", trust_code: bool = False
) -> Probe:
    """Load what `training.linear_probe` wrote: its run folder, `model/` or a checkpoint."""
    if not (folder := find_probe(source)):
        raise InputError(f"{source} is not a probe: it has no {PROBE_FILE} or model/{PROBE_FILE}")
    try:
        description = parse_json((folder / PROBE_FILE).read_bytes())
        require_known_format(description["format_version"], FORMAT_VERSION, folder)
        given, named = description["head"], description["model"]
        config = HeadConfig(**{**given, "classes": tuple(given["classes"])})
        place, settings = (named["source"], named["settings"]) if named else (folder, {})
        model = load(place, trust_code=trust_code, **settings)
        head = Head(model.config.embed_dim, config)
        head.load_state_dict(_head_weights(folder))
    except InputError:
        raise
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot load the probe in {folder}: {first_line(error)}") from error
    return Probe(model, head).to(device).eval()


def _describe_head(probe: Probe, folder: Path, model_source: str | None) -> None:
    named = without_secrets({"source": model_source, "settings": flat_settings(probe.model.config)})
    description = {
        "format_version": FORMAT_VERSION,
        "head": asdict(probe.head.config),
        "model": named if model_source else None,
    }
    (folder / PROBE_FILE).write_text(json.dumps(description, indent=2) + "\n")


def _head_weights(folder: Path) -> Mapping[str, Any]:
    if is_checkpoint(folder):
        return read_checkpoint(folder, "head")
    return read_tensor_file(folder / HEAD_FILE)
