"""Score a model, or each of a run's checkpoints, by retrieval, zero-shot or detection."""

import json
import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from open_clap.errors import InputError
from open_clap.huggingface import Location
from open_clap.inference import inferring
from open_clap.io.atomic import writing_to
from open_clap.io.cache import stamp_of_files
from open_clap.messages import printable
from open_clap.model import CLAP
from open_clap.weights.checkpoint import DamagedCheckpointError, read_state
from training.checkpoint.identity import of_code
from training.checkpoint.resolve import output_folder, pinned
from training.checkpoint.restore import starting_model
from training.data.source import warn_of_omissions
from training.data.sources.catalog import Catalog
from training.data.sources.datasets import name_datasets
from training.distributed.console import console
from training.distributed.join import join_world
from training.distributed.launcher import find_placement
from training.distributed.stopping import STOPPED
from training.distributed.world import World
from training.evaluation.contrastive import protocols_for, score_sets
from training.evaluation.outcome import flat_metrics
from training.evaluation.reports.details import (
    claim_details,
    describe_weights,
    provenance,
    result_file,
    write_csv,
    write_details,
)
from training.evaluation.reports.tables import aligned, headlines, results_table, weakest_classes
from training.evaluation.validation_set import ValidationSet, open_validation, with_frozen_towers
from training.optim.precision import Precision, resolve_precision
from training.reporting.trackers import Trackers
from training.settings.evaluation import DetectionConfig
from training.settings.flags import CLASSES, DEFAULTS, SCORING, WRITING, settings_from_keywords
from training.settings.from_weights import checkpoints_to_visit
from training.settings.schema import names_in
from training.settings.sections import Settings, public_settings

log = logging.getLogger(__name__)


def evaluate_model(model: CLAP | Location, data: Any, **flags: Any) -> dict[str, Any]:
    """Score a model by retrieval and, where the data has labels, by zero-shot classification.

    A model with a frame head is also scored by detection, where the data has events.
    Under `torchrun`, call it on every rank.

    Args:
        model: a `CLAP`, which is left as it is, or anything that `--pretrained` takes.
        data: anything that the `Trainer` takes as `val_data`.
        flags: those of `training.zero_shot`, as in `prompt="a {}"`, but for the ones that write.

    Returns:
        The metrics by `<set>/<metric>`, and under `provenance` how they were made.
    """
    built = model if isinstance(model, CLAP) else None
    given, datasets = name_datasets({**flags, "val_data": data})
    given |= {} if built else {"pretrained": model}
    names, rank = {*SCORING, *CLASSES, *names_in(DetectionConfig)} - WRITING, find_placement().rank
    defaults = {**DEFAULTS, "prompt": built.notes.prompts} if built else DEFAULTS
    settings = settings_from_keywords(given, names, built.config if built else None, defaults, rank)
    with join_world(settings.hardware) as world, console(world.is_main), ExitStack() as stack:
        if built:
            stack.callback(built.to, built.device)
        settings = with_precision(replace(settings, run=replace(settings.run, output=None)), world)
        protocols = protocols_for(settings.model)
        sets = world.run_on_all_ranks(lambda: open_sets(settings, protocols, world, datasets))
        return _evaluate(settings, protocols, sets, world, built)


def evaluate_weights(settings: Settings, protocol: str, every_checkpoint: bool) -> dict[str, Any]:
    """Do the work of the command `protocol`, such as `zero_shot`, on every rank."""
    with join_world(settings.hardware) as world, console(world.is_main):
        settings = with_precision(settings, world)
        if settings.run.name or settings.tracking.trackers:
            output = str(world.on_main(lambda: output_folder(settings)))
            settings = replace(settings, run=replace(settings.run, output=output))
        log.info("Opening the data")
        sets = world.run_on_all_ranks(lambda: open_sets(settings, [protocol], world))
        evaluate = partial(_evaluate, protocols=[protocol], sets=sets, world=world)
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


def with_precision(settings: Settings, world: World) -> Settings:
    precision = resolve_precision(settings.hardware.precision, world.device)
    return replace(settings, hardware=replace(settings.hardware, precision=precision))


def _track(settings: Settings, result: dict[str, Any]) -> None:
    """Send the trackers each checkpoint's metrics, at its step or else at its place among them."""
    with writing_to(folder := Path(settings.run.output or "")):
        trackers = Trackers(
            folder, uuid.uuid4().hex, settings.tracking, public_settings(settings), last_step=None
        )
    for place, row in enumerate(result.get("checkpoints", [result])):
        trackers.log(row.get("step") or place, {key: row[key] for key in row if "/" in key})
    trackers.close()


def open_sets(
    settings: Settings,
    protocols: Sequence[str],
    world: World,
    datasets: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> list[ValidationSet]:
    """Open the sets and, unless `quiet`, check that they suit these ways of scoring."""
    catalog = Catalog.create(settings.data, datasets)
    timed = "detection" in protocols
    if not (sets := open_validation(catalog, settings.evaluation, settings.loop, world, timed)):
        raise InputError("nothing to evaluate on: give --val-data")
    for data in () if quiet else sets:
        warn_of_omissions(data.source)
        if "retrieval" in protocols:
            data.note_shared_captions()
        else:
            if timed:
                data.require_events()
            data.require_classes()
        if "zero_shot" in protocols or timed:
            data.warn_of_strays()
    return sets


def _evaluate(
    settings: Settings,
    protocols: Sequence[str],
    sets: list[ValidationSet],
    world: World,
    built: CLAP | None = None,
) -> dict[str, Any]:
    folder = Path(settings.run.output).expanduser() if settings.run.output else None
    log.info("Building the model")
    model = world.run_on_all_ranks(lambda: load_model(settings, sets, built))
    weights = world.on_main(lambda: describe_weights(model, pinned(settings.run.pretrained)))
    record = provenance(
        weights, settings.model, settings.hardware.precision, sets, texts="zero_shot" in protocols
    )
    if "detection" in protocols:
        texts = {data.name: data.phrase_texts for data in sets}
        record["detection"] = {**asdict(settings.evaluation.detection), "class_texts": texts}
    if folder:
        files = (path for data in sets for path in data.source.files())
        record["audio_stamp"] = world.on_main(lambda: stamp_of_files(files))
        record["tower_code"] = [*map(of_code, (settings.model.amodel, settings.model.tmodel))]
        if earlier := world.on_main(lambda: _earlier(folder, protocols[0], record)):
            log.info("%s\nThis result was in %s already.", results_table(earlier), folder)
            return earlier
        world.on_main(lambda: claim_details(folder, protocols[0], sets))

    precision = Precision(settings.hardware.precision, world.device)
    with inferring(model.to(world.device), gradients=False), precision.autocast():
        outcomes = score_sets(model, sets if built else with_frozen_towers(sets), protocols)
    for data in sets:
        outcome = outcomes[data.name]
        if not (outcome.retrieved or outcome.classified or outcome.detected):
            raise InputError(
                f"{data.name} cannot be scored: its usable clips have no class, or the embeddings "
                f"are not finite in --precision {settings.hardware.precision}"
            )
    result = {**flat_metrics(outcomes), "provenance": record}
    for name, outcome in outcomes.items():
        classes = weakest_classes(outcome.classified) if outcome.classified else ""
        log.info("%s", "\n".join([results_table(flat_metrics({name: outcome})), classes]).rstrip())
    if folder:
        world.on_main(lambda: write_details(folder, protocols[0], result, sets, outcomes))
        log.info("Wrote %s.json and its tables to %s", protocols[0], folder)
    return result


def load_model(settings: Settings, sets: list[ValidationSet], built: CLAP | None = None) -> CLAP:
    """Load the model to score, unless it is `built`, and check that it can hear the sets."""
    model = starting_model(settings.start) if built is None else built
    if dim := settings.evaluation.truncate_dim:
        model = (deepcopy(model) if built else model).truncate(dim)
    for data in sets:
        data.require_usable_clip(model)
    return model


def _earlier(folder: Path, protocol: str, record: dict[str, Any]) -> dict[str, Any] | None:
    """Find a result for these weights, data and settings, which a requeued job need not redo."""
    with writing_to(folder), suppress(FileNotFoundError, KeyError, TypeError, ValueError):
        result = json.loads(result_file(folder, protocol).read_bytes())
        complete = not any(value for key, value in result.items() if key.endswith("/num_bad"))
        if result["provenance"] == record and complete:
            return result
    return None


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
    """Read a checkpoint's step. Other programs' files have none."""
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
    write_csv(folder / f"{command}-checkpoints.csv", keys, ([*map(r.get, keys)] for r in rows))
