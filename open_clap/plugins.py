"""Load a user's own tower, loss term or callback, named `file.py:name` or `package.module:name`."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from inspect import ismethod, signature
from pathlib import Path
from types import ModuleType
from typing import Any

from open_clap.errors import InputError, flag

AN_OBJECT = "(...)"
"""How a run's settings mark an object, whose name is not enough to make it again."""


def is_plugin(name: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):\w+", name, re.DOTALL))


def load_plugin(reference: str, setting: str) -> Any:
    """Return what a reference names. Errors say that it was given as `setting`."""
    place, _, name = reference.rpartition(":")
    if name.endswith(AN_OBJECT):
        raise InputError(f"{setting} {reference} was an object in Python: pass it to Trainer again")
    try:
        module = _run_file(place) if place.endswith(".py") else import_module(place)
    except (ImportError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{setting} {reference} cannot be loaded: {error}") from error
    if name not in vars(module):
        raise InputError(f"{setting} {reference} cannot be loaded: {place} defines no {name}")
    return vars(module)[name]


def source_file(reference: str) -> str | None:
    """Find the file of what a reference names, without running it."""
    if (place := reference.rpartition(":")[0]).endswith(".py"):
        return str(Path(place).expanduser())
    with suppress(ImportError, ValueError):
        return getattr(find_spec(place), "origin", None)
    return None


def require_arguments(
    function: Callable[..., Any], what: str, /, *given: Any, **named: Any
) -> None:
    """Check that a user's class or function can be called with these arguments."""
    try:
        signature(function).bind(*given, **named)
    except TypeError as error:
        raise InputError(f"{what} cannot be created: {error}") from error


def pinned_plugin(reference: Any) -> Any:
    """Spell a reference so that it holds from any folder. Anything else is returned as it is."""
    place, _, name = reference.rpartition(":") if isinstance(reference, str) else ("", "", "")
    return f"{Path(place).expanduser().absolute()}:{name}" if place.endswith(".py") else reference


def definition_of(thing: Any) -> Any:
    """Return the class or the function that a callable's code is in."""
    while isinstance(thing, partial):
        thing = thing.func
    thing = thing.__self__ if ismethod(thing) else thing
    return thing if hasattr(thing, "__name__") else type(thing)


def reference_to(thing: Any) -> str:
    """Name a class or a function as `module:name`, and an object as `module:Class(...)`."""
    named = definition_of(thing)
    return f"{named.__module__}:{named.__name__}{'' if named is thing else AN_OBJECT}"


def refuse_code(settings: Mapping[str, Any], source: object) -> None:
    """Raise if settings that came from a model's files name a tower that is somebody's code."""
    for name in ("amodel", "tmodel"):
        if is_plugin(tower := settings.get(name, "")):
            raise InputError(
                f"{source} has {flag(name)} {tower}, and loading it runs that code. If you trust "
                "it, give --trust-code, or trust_code=True"
            )


def _run_file(name: str) -> ModuleType:
    """Run a file as a module that pickle and torch.compile can find by its name."""
    path = Path(name).expanduser().absolute()
    module = ModuleType(f"open_clap_plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
