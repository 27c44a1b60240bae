"""Load a user's own loss or callback, named as `file.py:name` or `package.module:name`."""

import runpy
from importlib import import_module
from pathlib import Path
from typing import Any

from open_clap.errors import InputError


def load_plugin(reference: str, setting: str) -> Any:
    place, _, name = reference.rpartition(":")
    try:
        if place.endswith(".py"):
            found = runpy.run_path(str(Path(place).expanduser()))
        else:
            found = vars(import_module(place))
    except (ImportError, OSError, ValueError) as error:
        raise InputError(f"{setting} {reference} cannot be loaded: {error}") from error
    if name not in found:
        raise InputError(f"{setting} {reference} cannot be loaded: {place} defines no {name}")
    return found[name]


def pinned_plugin(reference: str) -> str:
    """The same reference, valid from any folder."""
    place, _, name = reference.rpartition(":")
    return f"{Path(place).expanduser().absolute()}:{name}" if place.endswith(".py") else reference
