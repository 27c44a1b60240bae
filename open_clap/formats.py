"""The rule for every file that carries a `format_version`."""

import json
from pathlib import Path
from typing import Any

from open_clap.errors import InputError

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
