"""Settle the settings that depend on the machine, the clock or an earlier attempt."""

import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from open_clap.errors import InputError
from open_clap.io.urls import is_url
from open_clap.plugins import pinned_plugin
from training.checkpoint.identity import Identity
from training.data.sources.spec import REMOTE, Spec
from training.distributed.world import World
from training.optim.precision import has_bf16, resolve_precision
from training.settings.config_file import named_folder
from training.settings.data import DataConfig
from training.settings.sections import PRETRAINED, Settings

TIMED = r"\d{8}-\d{6}-"


def output_folder(settings: Settings) -> Path:
    run, model = settings.run, settings.model
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{Path(model.amodel).name}-{Path(model.tmodel).name}"
    return (named_folder(vars(run)) or Path(run.logs, name).expanduser()).absolute()


def timed_folder(run: Path) -> Path | None:
    """Return the folder that `output_folder` named after the time, if a run is in one."""
    # A probe's runs lie below it, by checkpoint and fold.
    return next((one for one in (run, *run.parents[:2]) if re.match(TIMED, one.name)), None)


def resolve(settings: Settings, folder: Path, world: World, earlier: Identity | None) -> Settings:
    """Return settings that describe the same run from any folder and on any number of ranks."""
    run, hardware, fork = settings.run, settings.hardware, settings.run.fork_from
    loss, precision = settings.loss, hardware.precision
    if precision == "auto" and earlier:
        precision = earlier.settings["precision"]
    elif precision == "auto" and settings.runs_towers_once:
        # As in the other commands, with which their outputs are then shared.
        precision = "fp32"
    elif precision == "auto" and settings.optim.on_non_finite == "stop":
        # float16 finds its loss scale by overflowing.
        precision = "bf16" if has_bf16(world.device) else "fp32"
    precision = resolve_precision(precision, world.device)
    global_batch_size = _global_batch_size(settings, world, earlier)
    before = earlier.settings if earlier else {}
    sources: dict[str, Any] = {n: pinned(getattr(run, n), before.get(n)) for n in PRETRAINED}
    return replace(
        settings,
        run=replace(
            run,
            output=str(folder),
            fork_from=fork and str(Path(fork).expanduser().absolute()),
            callbacks=[*map(_pinned_entry, run.callbacks)],
            **sources,
        ),
        loss=replace(
            loss,
            loss=pinned_plugin(loss.loss),
            losses=[*map(_pinned_entry, loss.losses)],
            teacher=tuple(pinned(one) or one for one in loss.teacher),
        ),
        evaluation=replace(
            settings.evaluation,
            class_label_path=_absolute(settings.evaluation.class_label_path),
            class_descriptions=_absolute(settings.evaluation.class_descriptions),
        ),
        augment=replace(
            settings.augment,
            noise_folder=_absolute(settings.augment.noise_folder),
            reverb_folder=_absolute(settings.augment.reverb_folder),
        ),
        data=_from_any_folder(settings.data),
        loop=replace(settings.loop, batch_size=None, global_batch_size=global_batch_size),
        hardware=replace(hardware, precision=precision),
    )


def _pinned_entry(entry: dict[str, Any]) -> dict[str, Any]:
    key = "class" if "class" in entry else "name"
    return {**entry, key: pinned_plugin(entry[key])}


def _from_any_folder(data: DataConfig) -> DataConfig:
    specs: dict[str, Any] = {
        name: tuple(str(Spec.parse(text).absolute()) for text in getattr(data, name))
        for name in ("train_data", "val_data", "exclude")
    }
    reading, layout = data.reading, data.layout
    return replace(
        data,
        **specs,
        index_folder=_absolute(data.index_folder),
        audio_cache=_absolute(data.audio_cache),
        download_cache=_absolute(data.download_cache),
        reading=replace(
            reading,
            shard_sizes=_absolute(reading.shard_sizes),
            audio_root=_absolute(reading.audio_root),
            label_names=_absolute(reading.label_names),
        ),
        layout=replace(layout, datasetpath=_absolute(layout.datasetpath) or ""),
    )


def _global_batch_size(settings: Settings, world: World, earlier: Identity | None) -> int:
    loop = settings.loop
    size = loop.global_batch_size or (loop.batch_size or 0) * world.size
    if earlier and loop.batch_size and loop.batch_size == earlier.batch_size:
        size = earlier.settings["global_batch_size"]
    if size < 2:
        raise InputError("a batch size of 1 leaves a pair nothing to be told apart from")
    if size % world.size and not settings.embeds_once:
        raise InputError(
            f"a global batch size of {size} cannot be split evenly over {world.size} processes"
        )
    return size


def pinned(source: str | None, before: str | None = None) -> str | None:
    """Make a source of weights absolute, if it is a path.

    What is not a path, and was not that path `before`, is a name on the Hub.
    """
    if is_url(source):
        return source
    path = _absolute(source)
    return path if path and (path == before or Path(path).exists()) else source


def _absolute(path: str | None) -> str | None:
    if not path or re.match(REMOTE, path):
        return path or None
    return str(Path(path).expanduser().resolve())
