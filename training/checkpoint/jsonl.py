"""The logs with one JSON object for each step."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from open_clap.atomic import naming_write_errors, write_text
from open_clap.messages import strict_json


def read_records(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a log; a kill may have cut the last one short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


class JsonlLog:
    def __init__(self, path: Path, last_step: int) -> None:
        """Continue a log, dropping the steps after `last_step`, which will be taken again."""
        self.path = path
        earlier = read_records(path) if last_step >= 0 else []
        kept = [record for record in earlier if record["step"] <= last_step]
        write_text(path, "".join(map(_line, kept)))

    def append(self, record: Mapping[str, float]) -> None:
        with naming_write_errors(f"cannot write {self.path}"), self.path.open("a") as file:
            file.write(_line(record))


def _line(record: Mapping[str, float | None]) -> str:
    return strict_json(record) + "\n"
