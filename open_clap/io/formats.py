"""Read other people's files with care: format versions, JSON, and pickles that run nothing."""

import json
import pickle
from collections.abc import Container, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

from open_clap.errors import InputError
from open_clap.io.urls import without_secrets

# ---- The rule for every file that carries a `format_version`.

MAX_DEPTH = 50


def require_known_format(version: object, newest_known: int, path: str | Path) -> None:
    if not isinstance(version, int):
        raise ValueError(f"its format_version is {version!r}")
    if version > newest_known:
        raise InputError(
            f"{path} has format version {version}, and this open_clap reads up to "
            f"{newest_known}: upgrade open_clap"
        )


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Parse JSON as `json.loads` does, but take nesting past `MAX_DEPTH` for a syntax error."""
    too_deep = f"it is nested more than {MAX_DEPTH} deep"
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise json.JSONDecodeError(too_deep, "", 0) from None
    # A table's row is rarely long enough in brackets to need a look.
    if isinstance(text, str) and text.count("[") + text.count("{") <= MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [one for one in level if isinstance(one, dict | list)]):
            return value
        level = [one for some in nested for one in (some.values() if type(some) is dict else some)]
    raise json.JSONDecodeError(too_deep, "", 0)


# ---- Read a pickle without running anything that it names.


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


def strict_json(value: object, indent: int | None = None) -> str:
    """Spell a value as JSON with no secrets, and with null for NaN, which JSON does not have."""
    plain = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(without_secrets(plain), indent=indent)
