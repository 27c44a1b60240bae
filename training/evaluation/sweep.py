"""Evaluate every checkpoint of a run, and lay the results out as one table."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from open_clap.atomic import writing_to
from open_clap.errors import InputError
from open_clap.messages import printable
from open_clap.weights.checkpoint import DamagedCheckpointError, read_state
from training.command import STOPPED
from training.distributed.world import World
from training.evaluation.reports.spreadsheet import write_csv
from training.evaluation.reports.tables import aligned, headlines
from training.settings.sections import Settings

log = logging.getLogger(__name__)


def sweep(
    settings: Settings,
    checkpoints: list[Path],
    command: str,
    world: World,
    evaluate: Callable[[Settings], dict[str, Any]],
) -> dict[str, Any]:
    """Return the last checkpoint's result, with a row for each under `checkpoints`."""
    run, rows = settings.run, []
    for path in checkpoints:
        log.info("Checkpoint %s", path)
        output = run.output and str(Path(run.output, path.stem))
        try:
            step = world.on_main(lambda: _step(path))  # noqa: B023
        except DamagedCheckpointError as error:
            log.warning("skipped: %s", error)
            continue
        result = evaluate(replace(settings, run=replace(run, pretrained=str(path), output=output)))
        if STOPPED in result:
            return result
        metrics = {key: value for key, value in result.items() if "/" in key}
        rows.append({"checkpoint": path.name, "step": step, **metrics})
    if not rows:
        raise InputError(f"no checkpoint in {run.pretrained} can be read")
    log.info("%s", _table(rows))
    if run.output:
        world.on_main(lambda: _write(Path(run.output or "").expanduser(), command, rows))
    return {**result, "checkpoints": rows}


def _step(path: Path) -> int | None:
    """Other programs' files have none."""
    return read_state(path, verify=True)["step"] if path.is_dir() else None


def _table(rows: list[dict[str, Any]]) -> str:
    keys = list({key: None for row in rows for key in headlines(row)})
    lines = [["checkpoint", *map(printable, keys)]]
    for row in rows:
        cells = (f"{row[key]:.3f}" if key in row else "" for key in keys)
        lines.append([printable(row["checkpoint"]), *cells])
    return "\n".join(aligned(lines))


def _write(folder: Path, command: str, rows: list[dict[str, Any]]) -> None:
    keys = list({key: None for row in rows for key in row})
    with writing_to(folder):
        write_csv(folder / f"{command}-checkpoints.csv", keys, ([*map(r.get, keys)] for r in rows))
