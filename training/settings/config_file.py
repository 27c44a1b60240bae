"""Read and write configs, and lay one layer of settings over another."""

import json
import math
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from open_clap.errors import InputError, flag
from open_clap.io.formats import MAX_DEPTH
from training.settings.installation import shipped_folder
from training.settings.methods import LossConfig, kind_of
from training.settings.optim import GROUPS, OF_A_GROUP
from training.settings.schema import NESTED, TYPES, convert, suggestion
from training.settings.sections import RunConfig, default_run_name

# ---- YAML configs: read one by its path or its shipped name, and write a run's.

CONFIG_FILE, RUN_FILE = "config.yaml", "run.json"
PROVENANCE = "provenance"
MAX_REPEATED = 1_000_000
NULL = "tag:yaml.org,2002:null"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("configs").glob("*.yaml"))}


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as YAML 1.2 does."""


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Double-quote what is not printable, or U+0085 would be read back as a space."""
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
yaml.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, "-+.0123456789", _Loader, _Dumper)


def config_text(settings: Mapping[str, Any], provenance: Mapping[str, object]) -> str:
    config = {name.replace("_", "-"): value for name, value in settings.items()}
    config[PROVENANCE] = provenance
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_config_file(name: str) -> dict[str, Any]:
    """Return the settings that the file gives, typed, by field name."""
    path = _find(name)
    try:
        root = _compose(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(
            f"cannot read the config {path}: {' '.join(str(error).split())}"
        ) from error
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines of `flag-name: value`")

    return _settings(root, path, TYPES)


def nested_value(name: str, value: Any) -> Any:
    """Check a setting that has no flag, given in Python, and return it as a config's would be."""
    if name != "groups":
        several = isinstance(value, list | tuple)
        return [_entry(name, one) for one in (value if several else [value]) if one is not None]
    try:
        node = yaml.compose(json.dumps(value), yaml.SafeLoader)
    except TypeError as error:
        raise InputError(f"groups must be a dict of dicts of plain values: {error}") from error
    assert node
    return _groups(node, Path("groups"))


@lru_cache(maxsize=8)  # A run reads its own config each time that it updates its report.
def _compose(content: bytes) -> yaml.Node | None:
    """Parse to nodes, which keep each value as it was typed.

    So `name: 007` and `lr: 1e-4` mean what they would as flags, and a repeated key is seen.
    """
    _require_small(content)
    return yaml.compose(content, _Loader)


def _require_small(content: bytes) -> None:
    """Refuse YAML that is nested, or that its aliases would expand, past our limits."""
    # Each anchor's size and depth; and for each open collection, its anchor, start and depth.
    anchors: dict[str | None, tuple[float, int]] = {}
    opened: list[list[Any]] = [[None, 0, 0]]
    size = repeated = 0.0
    for event in yaml.parse(content, _Loader):
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, size, 0])
            # An alias within its own anchor never ends.
            anchors[event.anchor], size = (math.inf, 0), size + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, within = opened.pop()
            anchors[anchor] = size - start, (depth := within + 1)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor], size = (len(event.value) + 1, 0), size + len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            added, depth = anchors.get(event.anchor, (0, 0))
            size, repeated = size + added, repeated + added
        opened[-1][2] = max(opened[-1][2], depth)
        if len(opened) - 1 + depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        if repeated > MAX_REPEATED:
            raise yaml.YAMLError(f"its aliases repeat more than {MAX_REPEATED:,} characters")


def _settings(node: yaml.Node, path: Path, names: Container[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in _entries(node, path):
        where, setting = _where(key, path), str(key.value).replace("-", "_")
        if setting == PROVENANCE:
            continue
        if setting not in names:
            raise InputError(f"{where} unknown key {key.value!r}{suggestion(setting, names)}")
        if setting in values:
            raise InputError(f"{where} {key.value} is given twice")
        if setting in NESTED:
            values[setting] = (
                _groups(value, path) if setting == "groups" else _listed(setting, value, path)
            )
        else:
            values[setting] = convert(setting, _text(value, where), f"{where} {key.value}")
    return values


def _groups(node: yaml.Node, path: Path) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for key, value in _entries(node, path):
        if key.value not in GROUPS or key.value in groups:
            raise InputError(f"{_where(key, path)} the groups are {', '.join(GROUPS)}, each once")
        # As lists, they compare equal to what a run's JSON gives back.
        own = _settings(value, path, OF_A_GROUP).items()
        groups[key.value] = {name: [*one] if isinstance(one, tuple) else one for name, one in own}
    return groups


def _listed(name: str, node: yaml.Node, path: Path) -> list[dict[str, Any]]:
    """Read `callbacks` or `losses`, whose values are the arguments of users' classes."""
    try:
        listed = json.loads(json.dumps(yaml.SafeLoader("").construct_document(node) or []))
        entries = [_entry(name, one) for one in listed]
        if isinstance(listed, list) and all(isinstance(kind_of(one), str) for one in entries):
            return entries
    except (InputError, TypeError, yaml.YAMLError):
        pass
    raise InputError(
        f"{_where(node, path)} {name} is a list, each of file.py:Name or of that as `class` "
        "with plain values as its arguments"
    )


def _entry(name: str, given: Any) -> dict[str, Any]:
    entry = dict(given) if isinstance(given, Mapping) else {"class": given}
    if "class" not in entry and not (name == "losses" and "name" in entry):
        raise InputError(f"each dict in {name} needs a class, got {entry}")
    return entry


def _entries(node: yaml.Node, path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode) and node.tag != NULL:
        raise InputError(f"{_where(node, path)} expected lines of `name: value`")
    return [] if node.tag == NULL else node.value


def _where(node: yaml.Node, path: Path) -> str:
    return f"{path}, line {node.start_mark.line + 1}:"


def _find(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.is_file():
        return path
    if name.removesuffix(".yaml") in shipped:
        return shipped[name.removesuffix(".yaml")]
    raise InputError(f"--config {name} is neither a file nor one of {', '.join(shipped)}")


def _text(node: yaml.Node, where: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == NULL else node.value
    if all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise InputError(
        f"{where} expected a value or a list of values; only groups, losses and callbacks nest"
    )


# ---- Layers of settings, such as a config or the flags, and how one is laid over another.

# Two ways to say one thing: giving either clears the other from the layers below.
ALTERNATIVES = [
    ("batch_size", "global_batch_size"),
    ("epochs", "max_steps"),
    ("val_frequency", "val_every"),
    ("save_frequency", "save_every"),
]
# What a fork does not take over from the run that it starts from.
OWN_TO_A_RUN = (
    *("output", "logs", "name", "fork_from", "callbacks", "wandb_id", "trust_code"),
    *("device", "dist_backend", "parallel", "remote_sync"),
)

# What held before these settings were added.
FORMER_DEFAULTS: dict[str, Any] = {
    "max_warmup_share": None,
    "long_clips": "centre",
    "label_times": "ignore",
    "literal_reading": True,
    "shared_captions": "compete",
}
# What the shipped configs had then, where they have changed since.
_UNANCHORED = {"anchor": 0.0, "general_negatives": 0.0, "freeze_text_side": False}
_UNANCHORED |= {"label_captions": False}
FORMER_CONFIGS: dict[str, dict[str, Any]] = {
    "finetune": {
        **_UNANCHORED,
        **{"lr": 1e-5, "epochs": 10, "batch_size": 32, "groups": {}},
        **{"frozen_dropout": True, "freeze_audio_layers": 0, "time_masks": 2, "mel_masks": 2},
    },
    "finetune-frozen": {
        **_UNANCHORED,
        **{"lr": 1e-3, "epochs": 60, "val_frequency": 20, "save_frequency": 20},
    },
}
# A shipped config's settings that hold a side to its start, each with the flags that lift it:
# those that replace that side, or say how to tune it.
_NEW_TEXT = ("tmodel", "pretrained_text", "skip_mismatch")
LIFTED_BY = {
    "anchor": ("amodel", "pretrained_audio", "skip_mismatch"),
    "general_negatives": _NEW_TEXT,
    "freeze_text_side": (*_NEW_TEXT, "freeze_text_layers", "freeze_text_after", "lora_towers"),
    "freeze_audio_layers": (
        "amodel",
        "pretrained_audio",
        "skip_mismatch",
        "pretrained",
        "freeze_audio",
        "lora_rank",
    ),
    "groups": ("split_opt", "layer_decay", "amodel", "pretrained_audio"),
}

Layer = Mapping[str, Any]


def shipped_name(config: str | None) -> str | None:
    """Return the name of the shipped config that `--config` stands for, if it is one."""
    path = None if config is None else _find(config).resolve()
    return next((name for name, one in shipped_configs().items() if one.resolve() == path), None)


def merge(layers: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for pair in ALTERNATIVES:
            chosen = [name for name in pair if layer.get(name) is not None]
            if len(chosen) == 2:
                raise InputError(f"give {flag(pair[0])} or {flag(pair[1])}, not both")
            if chosen:
                merged |= dict.fromkeys(pair)
        # `--loss` is a list of one. A run's own config spells out both, with one of them unused.
        if layer.get("losses") or "loss" in layer:
            merged |= {"loss": LossConfig.loss, "losses": []}
        if "warmup" in layer:
            merged["max_warmup_share"] = None
        if layer.get("epochs") or layer.get("max_steps"):
            merged["min_steps"] = None
        if layer.get("name") or layer.get("logs"):
            merged["output"] = None
        merged |= layer
    return merged


def named_folder(given: Layer) -> Path | None:
    """The run folder, unless it is to be named after the time."""
    if output := given.get("output"):
        return Path(output).expanduser()
    name = given.get("name") or default_run_name()
    return Path(given.get("logs") or RunConfig.logs, name).expanduser() if name else None


def earlier_defaults(given: Layer, shipped: str | None = None) -> dict[str, Any]:
    """Return the settings that let a run go on as it began, if that was under other defaults.

    Such a run is also spared the checks of its data that came with the new ones.

    Args:
        shipped: the name of the shipped config that it is given.
    """
    folder = named_folder(given)
    # A probe may have a run for each checkpoint and fold.
    inside = ("", "fold-*/", "step_*/", "epoch_*/", "*_*/fold-*/")
    for path in (one for place in inside if folder for one in folder.glob(place + RUN_FILE)):
        with suppress(LookupError, OSError, TypeError, ValueError):
            recorded = json.loads(path.read_bytes())["settings"]
            has_saved = any(path.parent.glob("checkpoints/step_*")) or any(
                path.parent.glob("model")
            )
            if has_saved and FORMER_DEFAULTS.keys().isdisjoint(recorded):
                former = FORMER_DEFAULTS | FORMER_CONFIGS.get(shipped or "", {})
                return former | {name: recorded[name] for name in ("text_max_length", "drop_path")}
    return {}


def inherited(given: Layer) -> dict[str, Any]:
    """The settings of the run that a fork starts from."""
    if not (source := given.get("fork_from")):
        return {}
    # The fork must still resume once that run has dropped the checkpoint.
    for folder in filter(None, [Path(source).expanduser(), named_folder(given)]):
        if (path := folder / CONFIG_FILE).is_file():
            return {k: v for k, v in read_config_file(str(path)).items() if k not in OWN_TO_A_RUN}
    raise InputError(f"--fork-from {source} is not a checkpoint, such as RUN/checkpoints/step_N")
