"""Train and evaluate CLAP models, from the command line or with `Trainer` and `evaluate_model`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from training.jobs.evaluate import evaluate_model
    from training.trainer import Trainer

__all__ = ["Trainer", "evaluate_model"]

# These import torch, which takes seconds that `--help` should not.
_LAZY = {"Trainer": "trainer", "evaluate_model": "jobs.evaluate"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'training' has no attribute {name!r}")
    return getattr(import_module(f"training.{_LAZY[name]}"), name)
