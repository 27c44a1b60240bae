"""What `training.linear_probe` does: one probe, or one for each fold and checkpoint."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from urllib.parse import quote

from open_clap.errors import InputError
from training.checkpoint.resolve import output_folder
from training.checkpoint.restore import starting_model
from training.data.sources.catalog import Catalog
from training.data.sources.spec import Spec, training_specs
from training.distributed.console import console
from training.distributed.join import join_world
from training.distributed.stopping import STOPPED
from training.distributed.world import World
from training.evaluation.reports.details import claim_details, write_result
from training.evaluation.reports.tables import results_table
from training.jobs.evaluate import sweep
from training.run import run_training
from training.settings.from_weights import checkpoints_to_visit
from training.settings.sections import Settings
from training.tasks.probe import FineTuningTask, FrozenProbeTask, ProbeTask

log = logging.getLogger(__name__)

COMMAND = ProbeTask.command
MAX_FOLDS = 100
SUMMED = ("num_samples", "num_bad", "num_missing", "num_unlabelled", "num_shared")
AVERAGED = ("acc", "map", "mauc", "loss")


def run_probes(settings: Settings, every_checkpoint: bool = False) -> dict[str, Any]:
    """Train and score the probes that the settings ask for. Called on every rank."""
    with join_world(settings.hardware) as world, console(world.is_main):
        output = str(world.on_main(lambda: output_folder(settings)))
        settings = replace(settings, run=replace(settings.run, output=output))
        visit = partial(checkpoints_to_visit, settings.run.pretrained, every_checkpoint)
        if checkpoints := world.on_main(visit):
            probe = partial(_probe_weights, world=world, alone=False)
            result = sweep(settings, checkpoints, COMMAND, world, probe)
        else:
            result = _probe_weights(settings, world, alone=True)
    world.stop.pass_on_interrupt(result)
    return result


def _probe_weights(settings: Settings, world: World, alone: bool) -> dict[str, Any]:
    folds = settings.probe.fold_column
    load_model = cache(lambda: starting_model(settings.start))
    # Of many probes, each would otherwise hold a copy of the same frozen model.
    frozen = partial(FrozenProbeTask, load_model=load_model, copy_model=alone and not folds)

    def probe(own: Settings) -> dict[str, Any]:
        task = frozen if settings.probe.lp_freeze else FineTuningTask
        return run_training(own, task, world).result

    if not folds:
        return probe(settings)
    folder = Path(settings.run.output or "")
    world.on_main(lambda: claim_details(folder, COMMAND, []) if folder.exists() else None)
    if STOPPED not in (result := cross_validate(settings, world, probe)):
        world.on_main(lambda: write_result(folder, COMMAND, result))
        log.info("Mean and standard deviation over the folds:\n%s", results_table(result))
    return result


def cross_validate(
    settings: Settings, world: World, probe: Callable[[Settings], dict[str, Any]]
) -> dict[str, Any]:
    """Train a probe for each fold, in a folder of its own. Return the means over the folds."""
    column, results = settings.probe.fold_column, {}
    for fold in world.run_on_all_ranks(lambda: _folds(settings)):
        log.info("Holding out %s %s", column, fold)
        results[fold] = probe(_holding_out(settings, fold))
        if STOPPED in results[fold]:
            return results[fold]
    summary: dict[str, Any] = {}
    for key in {key: None for result in results.values() for key in result}:
        values = {fold: result[key] for fold, result in results.items() if key in result}
        if (metric := key.rpartition("/")[2]) in SUMMED:
            summary[key] = sum(values.values())
        elif metric in AVERAGED and len(values) == len(results):
            summary |= {key: fmean(values.values()), f"{key}_std": stdev(values.values())}
            summary |= {f"{key}_fold_{fold}": value for fold, value in values.items()}
    records = {fold: result["provenance"] for fold, result in results.items()}
    return {**summary, "provenance": {"fold_column": column, "folds": records}}


def _folds(settings: Settings) -> list[str]:
    column, catalog = settings.probe.fold_column or "", Catalog.create(settings.data)
    values: set[str] = set()
    for spec in training_specs(settings.data):
        if not (table := catalog.table(spec, settings.data.train_where)):
            raise InputError(f"--fold-column needs a table, which {spec.name} is not")
        values |= table.values(column)
    if odd := [value for value in values if not value or "," in value]:
        raise InputError(f"each row's {column} must be a value with no comma, got {odd[0]!r}")
    if not 2 <= len(values) <= MAX_FOLDS:
        raise InputError(
            f"--fold-column needs 2 to {MAX_FOLDS} folds in --train-data, found {len(values)}"
        )
    return sorted(values, key=lambda value: re.sub(r"\d+", lambda m: m[0].zfill(12), value))


def _holding_out(settings: Settings, fold: str) -> Settings:
    data, run, column = settings.data, settings.run, settings.probe.fold_column
    val_data, val_where = data.val_data, data.val_where
    if not val_data:
        specs = (Spec.parse(text).without("weight") for text in data.train_data)
        val_data, val_where = tuple(map(str, specs)), (*data.train_where, *val_where)
    data = replace(
        data,
        train_where=(*data.train_where, f"{column}!={fold}"),
        val_data=val_data,
        val_where=(*val_where, f"{column}={fold}"),
    )
    output = Path(run.output or "", f"fold-{quote(fold, safe='')}")
    plain = replace(settings.probe, fold_column=None)
    return replace(settings, data=data, probe=plain, run=replace(run, output=str(output)))
