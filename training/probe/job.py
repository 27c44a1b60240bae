"""What `training.linear_probe` does: one probe, or one for each fold and checkpoint."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from open_clap.atomic import write_text
from training.command import STOPPED
from training.conduct import conduct
from training.distributed.join import join_world
from training.distributed.world import World
from training.evaluation.reports.details import result_file
from training.evaluation.reports.tables import results_table
from training.evaluation.sweep import sweep
from training.probe.experiment import COMMAND, Probing
from training.probe.features import Features
from training.probe.folds import cross_validate
from training.run.console import console
from training.run.resolve import output_folder
from training.settings.sections import Settings
from training.starting_model import checkpoints_to_visit, starting_model

log = logging.getLogger(__name__)


def run_probes(settings: Settings, every_checkpoint: bool = False) -> dict[str, Any]:
    """Called on every rank."""
    with join_world(settings.hardware) as world, console(world.is_main):
        output = str(world.on_main(lambda: output_folder(settings)))
        settings = replace(settings, run=replace(settings.run, output=output))
        visit = partial(checkpoints_to_visit, settings.run.pretrained, every_checkpoint)
        if checkpoints := world.on_main(visit):
            probe = partial(_probe_weights, world=world, alone=False)
            return sweep(settings, checkpoints, COMMAND, world, probe)
        return _probe_weights(settings, world, alone=True)


def _probe_weights(settings: Settings, world: World, alone: bool) -> dict[str, Any]:
    folds = settings.probe.fold_column
    # Of many probes, each would otherwise hold a copy of the same frozen model.
    plan = partial(Probing, frozen_model=_loaded_once(), copy_model=alone and not folds)
    probe = partial(conduct, world=world, plan=plan)
    if not folds:
        return probe(settings)
    if STOPPED not in (result := cross_validate(settings, world, probe)):
        path = result_file(Path(settings.run.output or ""), COMMAND)
        world.on_main(lambda: write_text(path, json.dumps(result, indent=2) + "\n"))
        log.info("Mean and standard deviation over the folds:\n%s", results_table(result))
    return result


def _loaded_once() -> Callable[[Settings], Features]:
    loaded: list[Features] = []

    def frozen_model(settings: Settings) -> Features:
        if not loaded:
            loaded.append(Features(starting_model(settings)))
        return loaded[0]

    return frozen_model
