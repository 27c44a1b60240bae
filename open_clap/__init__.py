"""Contrastive audio-text (CLAP) models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from open_clap.config import FrontEndConfig, ModelConfig, model_config
from open_clap.errors import AudioError, InputError

if TYPE_CHECKING:
    from open_clap.events import Event
    from open_clap.export.formats import export_model
    from open_clap.integrations.laion_api import CLAP_Module
    from open_clap.model import CLAP, create_model
    from open_clap.probe import Probe
    from open_clap.scores import clap_score, fad, kad
    from open_clap.search.folder import SearchIndex
    from open_clap.search.library import Library
    from open_clap.weights.folder import save
    from open_clap.weights.loading import interpolate, load
    from open_clap.weights.probe_folder import load_probe

__version__ = "0.1.0"
__all__ = [
    "CLAP",
    "AudioError",
    "CLAP_Module",
    "Event",
    "FrontEndConfig",
    "InputError",
    "Library",
    "ModelConfig",
    "Probe",
    "SearchIndex",
    "clap_score",
    "create_model",
    "export_model",
    "fad",
    "interpolate",
    "kad",
    "load",
    "load_probe",
    "model_config",
    "save",
]

# These import torch, which takes seconds that `--help` should not.
_LAZY = {
    "CLAP": "model",
    "CLAP_Module": "integrations.laion_api",
    "Event": "events",
    "Library": "search.library",
    "Probe": "probe",
    "SearchIndex": "search.folder",
    **dict.fromkeys(["clap_score", "fad", "kad"], "scores"),
    "create_model": "model",
    "export_model": "export.formats",
    "interpolate": "weights.loading",
    "load": "weights.loading",
    "load_probe": "weights.probe_folder",
    "save": "weights.folder",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'open_clap' has no attribute {name!r}")
    return getattr(import_module(f"open_clap.{_LAZY[name]}"), name)
