"""What `training.zero_shot` and `training.retrieval` do, from settings to a result."""

import json
import logging
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from open_clap.atomic import writing_to
from open_clap.errors import InputError
from open_clap.inference import inferring
from open_clap.model import CLAP
from training.data.catalog import Catalog
from training.data.omissions import warn_of_omissions
from training.distributed.join import join_world
from training.distributed.world import World
from training.evaluation.contrastive import score_sets
from training.evaluation.outcome import flat_metrics
from training.evaluation.reports.details import result_file, write_details
from training.evaluation.reports.provenance import describe_weights, provenance
from training.evaluation.reports.tables import results_table, weakest_classes
from training.evaluation.sweep import sweep
from training.evaluation.validation_set import ValidationSet, open_validation
from training.optim.precision import Precision, resolve_precision
from training.reporting.trackers import Trackers
from training.run.console import console
from training.run.resolve import output_folder, pinned
from training.settings.sections import Settings
from training.starting_model import checkpoints_to_visit, starting_model

log = logging.getLogger(__name__)


def evaluate_weights(settings: Settings, protocol: str, every_checkpoint: bool) -> dict[str, Any]:
    """Called on every rank. `protocol` is `zero_shot` or `retrieval`."""
    with join_world(settings.hardware) as world, console(world.is_main):
        precision = resolve_precision(settings.hardware.precision, world.device)
        settings = replace(settings, hardware=replace(settings.hardware, precision=precision))
        if settings.run.name or settings.tracking.trackers:
            output = str(world.on_main(lambda: output_folder(settings)))
            settings = replace(settings, run=replace(settings.run, output=output))
        log.info("Opening the data")
        sets = world.together(lambda: _open(settings, protocol, world))
        evaluate = partial(_evaluate, protocol=protocol, sets=sets, world=world)
        visit = partial(checkpoints_to_visit, settings.run.pretrained, every_checkpoint)
        checkpoints = world.on_main(visit)
        result = (
            sweep(settings, checkpoints, protocol, world, evaluate)
            if checkpoints
            else evaluate(settings)
        )
        if settings.tracking.trackers:
            world.on_main(lambda: _track(settings, result))
        return result


def _track(settings: Settings, result: dict[str, Any]) -> None:
    """Each checkpoint's metrics at its step, or else at its place among them."""
    with writing_to(folder := Path(settings.run.output or "")):
        trackers = Trackers(folder, uuid.uuid4().hex, settings, last_step=-1)
    for place, row in enumerate(result.get("checkpoints", [result])):
        trackers.log(row.get("step") or place, {key: row[key] for key in row if "/" in key})
    trackers.close()


def _open(settings: Settings, protocol: str, world: World) -> list[ValidationSet]:
    if not (sets := open_validation(settings, Catalog.create(settings.data), world)):
        raise InputError("nothing to evaluate on: give --val-data")
    for data in sets:
        warn_of_omissions(data.source)
        if protocol == "zero_shot":
            data.require_classes()
            data.warn_of_strays()
        else:
            data.note_shared_captions()
    return sets


def _evaluate(
    settings: Settings, protocol: str, sets: list[ValidationSet], world: World
) -> dict[str, Any]:
    folder = Path(settings.run.output).expanduser() if settings.run.output else None
    log.info("Building the model")
    model = world.together(lambda: _load(settings, sets))
    weights = world.on_main(lambda: describe_weights(model, pinned(settings.run.pretrained)))
    record = provenance(weights, settings, sets, texts=protocol == "zero_shot")
    if folder and (earlier := world.on_main(lambda: _earlier(folder, protocol, record))):
        log.info("%s\nThis result was in %s already.", results_table(earlier), folder)
        return earlier

    precision = Precision(settings.hardware.precision, world.device)
    with inferring(model.to(world.device), gradients=False), precision.autocast():
        outcomes = score_sets(model, sets, [protocol])
    for data in sets:
        if not (outcomes[data.name].retrieved or outcomes[data.name].classified):
            raise InputError(
                f"{data.name} cannot be scored: its usable clips have no class, or the embeddings "
                f"are not finite in --precision {settings.hardware.precision}"
            )
    result = {**flat_metrics(outcomes), "provenance": record}
    for name, outcome in outcomes.items():
        classes = weakest_classes(outcome.classified) if outcome.classified else ""
        log.info("%s", "\n".join([results_table(flat_metrics({name: outcome})), classes]).rstrip())
    if folder:
        world.on_main(lambda: write_details(folder, protocol, result, sets, outcomes))
    return result


def _load(settings: Settings, sets: list[ValidationSet]) -> CLAP:
    model = starting_model(settings)
    for data in sets:
        data.require_usable_clip(model)
    return model


def _earlier(folder: Path, protocol: str, record: dict[str, Any]) -> dict[str, Any] | None:
    """A result for just these weights, data and settings, which a requeued job need not redo."""
    with writing_to(folder), suppress(FileNotFoundError, KeyError, TypeError, ValueError):
        result = json.loads(result_file(folder, protocol).read_bytes())
        complete = not any(value for key, value in result.items() if key.endswith("/num_bad"))
        if result["provenance"] == record and complete:
            return result
    return None
