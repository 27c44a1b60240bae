"""Read a pickle without running anything that it names."""

import pickle
from collections.abc import Container, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any


def read_pickle(path: Path, harmless: Mapping[str, Container[str]]) -> Any:
    """Read a pickle without running its code.

    It may name paths and, by module, the `harmless` classes; others raise `UnpicklingError`.
    """

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            # A path's module depends on the version of Python, and its class on the system.
            if module.startswith("pathlib") and name.endswith("Path"):
                return PurePath
            if (module, name) == ("builtins", "getattr"):
                return _enum_member
            if name not in harmless.get(module, ()):
                raise pickle.UnpicklingError(f"it names {module}.{name}, which will not be run")
            return super().find_class(module, name)

    with path.open("rb") as file:
        return Restricted(file).load()


def _enum_member(owner: object, name: str) -> Enum:
    """Stand in for `getattr`, by which early releases of Python 3.11 pickle an enum's members."""
    if not (isinstance(owner, type) and issubclass(owner, Enum) and name in owner.__members__):
        raise pickle.UnpicklingError("it names builtins.getattr, which will not be run")
    return owner[name]
