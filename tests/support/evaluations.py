"""Run the evaluation commands, and read what they wrote."""

import csv
import json

from tests.support.ranks import spawn
from training.cli.main import COMMANDS, call


def run(command, arguments, processes=None):
    """In this process, unless a number of real ones is given. A string is split at its spaces."""
    arguments = arguments.split() if isinstance(arguments, str) else [*map(str, arguments)]
    own = {"score": ["--device=cpu"], "embed": ["--device=cpu"], "pack": ["--workers=0"]}
    arguments = [*own.get(command, ["--device=cpu", "--workers=0"]), *arguments]
    if processes:
        return json.loads(spawn(arguments, processes, f"training.{command}").stdout)
    (name,) = (name for name, one in COMMANDS.items() if one.module == command)
    return call(name, arguments, f"python -m training.{command}")


def figures(result):
    return {key: value for key, value in result.items() if "/" in key}


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
