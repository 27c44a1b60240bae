"""`pack.json`: the format of a folder of shards, and the job that wrote it."""

from pathlib import Path
from typing import Any

from open_clap.errors import InputError
from open_clap.formats import parse_json, require_known_format

FORMAT_VERSION = 1
PLAN_FILE = "pack.json"


def read_plan(folder: Path) -> dict[str, Any] | None:
    """Read a folder's `pack.json`. Return None for shards that another program wrote."""
    path = folder / PLAN_FILE
    if not path.exists():
        return None
    try:
        plan = parse_json(path.read_bytes())
        require_known_format(plan["format_version"], FORMAT_VERSION, path)
    except InputError:
        raise
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not as training.pack wrote it: {error!r}") from error
    return plan
