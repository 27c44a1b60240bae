"""Record how a model's weights came about, for its card.

A history is shared with its model, so it holds no secret, and of a path only the last part.
"""

import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from open_clap.config import (
    History,
    ModelConfig,
    Stage,
    TrainingNotes,
    flat_settings,
    same_tower,
)
from open_clap.errors import InputError, flag
from open_clap.huggingface import commit_of, split_revision
from open_clap.io.formats import parse_json
from open_clap.io.urls import file_name, without_secrets
from open_clap.messages import public_name
from open_clap.model import CLAP
from open_clap.weights.checkpoint import is_checkpoint, read_state

# ---- Names that may be shared.

HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"
NAMING_FILES = ("amodel", "tmodel", "tokenizer")
"""The model settings that may be paths."""


def hub_id(source: str) -> str | None:
    """Return a model's name on the Hub, without its revision, if it was fetched from there."""
    name = source.removeprefix("hf://")
    return split_revision(name)[0] if _is_hub_name(name) and commit_of(name) else None


def shared_name(source: object) -> str:
    """Name a model or a file by its name on the Hub, or else by its last part."""
    text = without_secrets(str(source))
    if _is_hub_name(name := text.removeprefix("hf://")):
        return name
    if "://" in text:
        return public_name(text.partition("#")[0])
    return PurePath(os.path.abspath(text).replace("\\", "/")).name  # noqa: PTH100


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(rf"{HUB_ID}(@\w[\w./-]*)?", name)) and not os.path.exists(name)  # noqa: PTH110


# ---- Keep a history true of its model.

TRAINING, BLEND, CHANGE, START = "Training", "Blend", "Change", "Starting weights"
MOVED, TAUGHT = "Embeddings moved", "Hash of the teacher's audio side"
UNRECORDED = {"Data and recipe": "Not recorded"}


def checksum(tensors: Mapping[str, Any]) -> int:
    """Sum up names and values. Loading does this, only to notice a later change, so it is quick."""
    total = 0
    for name in sorted(name for name in tensors if isinstance(tensors[name], Tensor)):
        values = tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy()
        total = zlib.crc32(values.data, zlib.crc32(name.encode(), total))
    return total


def history_of(model: CLAP) -> History:
    """Return a model's history, with a last stage for any change since that was recorded."""
    history = model.history
    if not history.stages:
        return History(
            stages=(Stage(START, {"Made": "In Python", **UNRECORDED}),),
            hub_models=hub_towers(model.config, ["amodel", "tmodel"]),
        )
    if history.checksum is None or history.config is None:
        return history
    facts = changed_settings(history.config, model.config)
    if history.checksum != checksum(model.state_dict()):
        facts["Weights"] = "Changed outside the trainer, in a way that was not recorded"
    return history.then(Stage(CHANGE, facts)) if facts else history


def attach(model: CLAP, history: History) -> None:
    """Give a model a history that is true of its present weights and settings."""
    model.history = replace(history, checksum=checksum(model.state_dict()), config=model.config)


def joined(histories: Iterable[History], last: Stage) -> History:
    """Join the histories of the models that went into one. A stage that they share comes once."""
    some = [*histories]
    stages = [stage for history in some for stage in history.stages]
    return History(
        stages=(*(one for at, one in enumerate(stages) if one not in stages[:at]), last),
        name=some[0].name if some else None,
        hub_models=tuple(dict.fromkeys(name for one in some for name in one.hub_models)),
        hub_datasets=tuple(dict.fromkeys(name for one in some for name in one.hub_datasets)),
    )


def hub_towers(config: ModelConfig, settings: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, (hub_id(getattr(config, name)) for name in settings)))


def changed_settings(before: ModelConfig, after: ModelConfig) -> dict[str, str]:
    """Describe the changed settings that an embedding may depend on, as a stage's fact."""
    then = flat_settings(before)
    changes = [
        f"{flag(name)} {_spelt(now)} in place of {_spelt(then[name])}"
        for name, now in flat_settings(after).items()
        if name != "drop_path"
        and not (same_tower(then[name], now) if name in NAMING_FILES else then[name] == now)
    ]
    return {"Settings": "; ".join(changes)} if changes else {}


# ---- Describe a run.

RECIPE = (
    *("loss", "losses", "optimizer", "lr", "warmup", "schedule", "wd", "global_batch_size"),
    *("epochs", "max_steps", "min_steps", "early_stop_patience", "precision", "seed", "mixup"),
    *("freeze_audio", "freeze_text", "freeze_projections", "train_where", "exclude"),
)
"""The settings that every recipe has, where they are set."""
SOURCES = {
    "pretrained": "Base model",
    "pretrained_audio": "Audio tower from",
    "pretrained_text": "Text tower from",
    "fork_from": "Continued from",
    "teacher": "Teacher",
    "lora_rank": "LoRA rank, merged",
}
OF_FRAMES = ("frame_map", "psds1")
AGREEMENT = tuple(f"teacher_{side}_{x}" for side in ("audio", "text") for x in ("cosine", "R@1"))
SCORES = (
    *("zero_shot_acc", "text_to_audio_R@1", "audio_to_text_R@1", "text_to_audio_mAP@10"),
    *OF_FRAMES,
    *AGREEMENT,
)
COUNTS = ("num_samples", "num_shared")


def with_run(
    history: History, settings: Mapping[str, Any], more: Iterable[str] = (), clips: int = 0
) -> History:
    """Add the stage of a run, which `at_step` completes.

    Args:
        settings: the run's, flat.
        more: the names of those that belong in its recipe, besides `RECIPE`.
    """
    settings = without_secrets(settings)
    facts = {label: _spelt(settings[name]) for name, label in SOURCES.items() if settings.get(name)}
    facts = {"Base model": history.name} | facts if history.name else facts
    sources = settings["train_data"]
    names = [*map(_data_name, sources), *map(_spelt, settings.get("datasetnames", ()))]
    facts["Data"] = (", ".join(names) or "Synthetic sounds") + f" ({clips:,} clips)" * bool(clips)
    usual = [name for name in RECIPE if settings.get(name) or _is_number(settings.get(name))]
    given = [name for name in dict.fromkeys([*usual, *more]) if name not in SOURCES]
    shown = [name for name in given if name != "loss" or not settings.get("losses")]
    facts["Recipe"] = " ".join(_as_flag(name, settings[name]) for name in shown)
    datasets = re.findall(r"hf://datasets/([\w.-]+/[\w.-]+)", " ".join(sources))
    return replace(
        history.then(Stage(TRAINING, facts)),
        hub_datasets=tuple(dict.fromkeys([*history.hub_datasets, *datasets])),
    )


def at_step(
    history: History,
    step: int,
    results: Mapping[str, Any] | None,
    start_results: Mapping[str, Any] | None,
    ema: bool = False,
    moved: str = "",
) -> History:
    """Complete a run's stage for the weights of one step, or for their moving average."""
    *earlier, run = history.stages
    facts = run.facts | {"Weights": f"{'The moving average (EMA) at' if ema else 'Of'} step {step}"}
    facts |= {MOVED: moved} if moved else {}
    run = Stage(run.kind, facts, main_scores(results, ema), main_scores(start_results), step)
    return replace(history, stages=(*earlier, run))


def as_student(history: History, audio_weights: str) -> History:
    """Record in the last stage the hash of the audio side whose embeddings it learned to give."""
    *earlier, last = history.stages
    return replace(
        history, stages=(*earlier, replace(last, facts=last.facts | {TAUGHT: audio_weights}))
    )


def with_scores(
    history: History, results: Mapping[str, Any], start_results: Mapping[str, Any] | None
) -> History:
    """Give the last stage the scores of an evaluation, in place of any that it has."""
    *earlier, last = history.stages
    last = replace(last, scores=main_scores(results), start_scores=main_scores(start_results))
    return replace(history, stages=(*earlier, last))


def main_scores(results: Mapping[str, Any] | None, ema: bool = False) -> dict[str, float]:
    """Pick a few of an evaluation's scores: the model's own, or else its moving average's."""
    results, scores = results or {}, {}
    for key, value in results.items():
        name, _, metric = key.rpartition("/")
        own = f"{name.removesuffix('-ema')}/{metric}"
        is_average = own != key and own in results
        if metric in (*SCORES, *COUNTS) and is_average == ema and _is_number(value):
            scores[without_secrets(own if ema else key)] = value
    return scores


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _data_name(source: str) -> str:
    """Shorten `[NAME=]LOCATION[::option=value...]`, and keep the options that choose its clips."""
    head, *options = re.split(r"::(?=[A-Za-z_-]+=)", source)
    prefix, location = re.findall(r"^((?:[^/:=]+=)*(?:scenes:)?)(.*)", head, re.DOTALL)[0]
    if location.startswith("pipe:"):
        location = file_name(location) or "a stream"
    elif found := re.match(r"hf://datasets/[\w.-]+/[\w.-]+", location):
        return prefix + found[0]
    # Of shards, the folder's name says more than their numbers.
    name = shared_name(re.sub(r"/[^/?]*[{*].*", "", location, flags=re.DOTALL) or location)
    kept = [_spelt(one) for one in options if one.startswith(("where=", "weight="))]
    return "::".join([prefix + name, *kept])


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    if name == "losses":
        # A user's own term may take anything as its arguments.
        value = [
            {key: one for key, one in term.items() if key in ("name", "class", "weight")}
            if "class" in term or ":" in term["name"]
            else term
            for term in value
        ]
    return f"{flag(name)} {_spelt(value)}"


def _spelt(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {_spelt(one)}" for name, one in value.items()) + "}"
    if isinstance(value, list | tuple):
        return " ".join(map(_spelt, value))
    if isinstance(value, str) and re.search(r"[/\\]", value):
        return _data_name(value)
    return str(value)


# ---- Write a history, and read one. Older runs have none, so theirs is made from their files.

HISTORY_FILE = "history.json"
DAMAGE = (AttributeError, LookupError, OSError, TypeError, ValueError)


def as_json(history: History) -> str:
    saved = asdict(history)
    del saved["name"], saved["config"]
    return json.dumps(saved, indent=2) + "\n"


def from_json(text: str | bytes) -> History:
    """Read what `as_json` wrote. Anything else raises one of `DAMAGE`."""
    saved = parse_json(text)
    stages = [
        Stage(
            str(stage["kind"]),
            {name: str(fact) for name, fact in stage["facts"].items()},
            main_scores(stage["scores"]),
            main_scores(stage["start_scores"]),
            stage["step"],
        )
        for stage in saved["stages"]
    ]
    return History(
        stages=tuple(stages),
        checksum=saved["checksum"],
        **{  # type: ignore[arg-type]
            key: tuple(name for name in saved[key] if re.fullmatch(HUB_ID, name))
            for key in ("hub_models", "hub_datasets")
        },
    )


def read_history(folder: Path) -> History | None:
    """Read a folder's own record. In a checkpoint, `at_step` has yet to complete it."""
    path = folder / HISTORY_FILE
    try:
        history = from_json(path.read_bytes()) if path.exists() else None
        return history if history and history.stages else None
    except DAMAGE as error:
        raise InputError(f"cannot read {path}: {error!r}") from error


def history_in(folder: Path, notes: TrainingNotes, ema: bool) -> History:
    """Find the history of the weights in a model folder or a checkpoint."""
    history = read_history(folder)
    if history and (history.checksum is not None or not is_checkpoint(folder)):
        return history
    # Whoever reads the weights reports a damaged checkpoint.
    with suppress(*DAMAGE):
        return _of_run(folder.resolve(), history, notes, ema)
    return _unrecorded(notes)


def _of_run(folder: Path, history: History | None, notes: TrainingNotes, ema: bool) -> History:
    if is_checkpoint(folder):
        state, run = read_state(folder), folder.parent.parent
        start = state.get("start_results")
        if not history:
            history = _unrecorded(notes)
            with suppress(*DAMAGE):
                history = _older_run(run, state["run_id"])
                start = _records(run / "results.jsonl").get(0)
        return at_step(history, state["step"], state["results"], start, ema)
    run, ema = folder.parent, {"model": False, "model-ema": True}[folder.name]
    results = _records(run / "results.jsonl")
    step = max([*results, *_records(run / "train.jsonl")])
    return at_step(_older_run(run), step, results.get(step), results.get(0), ema)


def _older_run(run: Path, run_id: str | None = None) -> History:
    identity = parse_json((run / "run.json").read_bytes())
    if identity["command"] != "main" or run_id not in (None, identity["run_id"]):
        raise ValueError("these weights are not from that run")
    settings, commits = identity["settings"], identity["fingerprints"].get("hub_commits", ())
    fetched = {split_revision(name)[0] for name in commits}
    starts = (name for name in (*NAMING_FILES[:2], *SOURCES) if name != "teacher")
    names = (split_revision(str(settings.get(name)))[0] for name in starts)
    return with_run(History(hub_models=tuple(one for one in names if one in fetched)), settings)


def _unrecorded(notes: TrainingNotes) -> History:
    known = {SOURCES["pretrained"]: notes.base_model, SOURCES["lora_rank"]: notes.lora_rank}
    facts = {label: _spelt(value) for label, value in known.items() if value}
    # A base model from a folder was noted by its last part alone.
    base = split_revision(str(notes.base_model))[0]
    return History(
        stages=(Stage(TRAINING if facts else START, facts | UNRECORDED),),
        hub_models=(base,) if "/" in base and _is_hub_name(base) else (),
    )


def _records(path: Path) -> dict[int, dict[str, Any]]:
    return {one["step"]: one for one in map(parse_json, path.read_bytes().splitlines())}
