"""Contrastive audio-text (CLAP) models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from open_clap.config import FrontEndConfig, ModelConfig
from open_clap.errors import AudioError, InputError

if TYPE_CHECKING:
    from open_clap.model import CLAP, create_model
    from open_clap.weights.folder import load, save

__version__ = "0.1.0"
__all__ = [
    "CLAP",
    "AudioError",
    "FrontEndConfig",
    "InputError",
    "ModelConfig",
    "create_model",
    "load",
    "save",
]

# These import torch, which takes seconds that `--help` should not.
_LAZY = {
    "CLAP": "model",
    "create_model": "model",
    "load": "weights.folder",
    "save": "weights.folder",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'open_clap' has no attribute {name!r}")
    return getattr(import_module(f"open_clap.{_LAZY[name]}"), name)
