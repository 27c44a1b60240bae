"""The command line, and the order in which flags, the config and a pretrained model apply."""

import argparse
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import Field, fields
from functools import cache
from pathlib import Path
from typing import Any, get_args

from docstring_parser import parse_from_object

from open_clap.commands.parser import Parser
from open_clap.errors import InputError, choices_of, flag
from open_clap.presets import with_defaults, with_implied
from training.distributed.launcher import find_placement
from training.settings.config_file import CONFIG_FILE, read_config_file, shipped_configs
from training.settings.evaluation import ProbeConfig
from training.settings.laion import SETTINGS, add_laion_flags, translate
from training.settings.schema import (
    NESTED,
    TYPES,
    build,
    convert,
    names_in,
    sections,
    suggestion,
    takes_several,
)
from training.settings.sections import PRETRAINED, RunConfig, Settings, default_run_name

# Two ways to say one thing: giving either clears the other from the layers below.
ALTERNATIVES = [
    ("batch_size", "global_batch_size"),
    ("epochs", "max_steps"),
    ("val_frequency", "val_every"),
    ("save_frequency", "save_every"),
]
PRETRAINING = TYPES.keys() - names_in(ProbeConfig)
# What a fork does not take over from the run that it starts from.
OWN_TO_A_RUN = (
    *("output", "logs", "name", "fork_from", "callbacks", "wandb_id"),
    *("device", "dist_backend", "parallel"),
)

Layer = Mapping[str, Any]


def parse_settings(
    argv: Sequence[str], command: str = "python -m training.main", description: str | None = None
) -> Settings:
    """Apply, in rising precedence: defaults, the pretrained model, the config, and flags."""
    parser = Parser(usage=f"{command} [--config NAME] [flags]", description=description)
    return parse_command(argv, parser, PRETRAINING)[0]


def parse_command(
    argv: Sequence[str],
    parser: Parser,
    names: Container[str],
    overrides: Layer | None = None,
    defaults: Callable[[Layer], Layer] = lambda _: {},
) -> tuple[Settings, dict[str, Any]]:
    """For a command with flags for just some settings. Also return its parser's own arguments.

    Args:
        overrides: the command's own values, which win over a config written for training.
        defaults: from the settings that were given, the command's defaults for the others.
    """
    _add_flags(parser, names, {**defaults({}), **(overrides or {})})
    # torchrun passes on the `--` that keeps it from reading our flags as its own.
    parsed, unknown = parser.parse_known_args([a for a in argv if a != "--"])
    if unknown:
        name = unknown[0].partition("=")[0]
        kind = "unknown flag" if name.startswith("-") else "unexpected value"
        raise InputError(f"{kind} {name}{suggestion(name, names)}")
    own, notes = translate(vars(parsed), names)
    if unused := [flag(name) for name in own if name in SETTINGS and name not in names]:
        notes.append(f"this command has no use for {', '.join(unused)}")
    for note in notes if find_placement().rank == 0 else []:
        print(f"note: {note}", file=sys.stderr)
    given = {name: text for name, text in own.items() if name in names}
    own = {name: value for name, value in own.items() if name not in (*given, *SETTINGS)}
    config = own.pop("config", None)

    layers = [{} if config is None else read_config_file(config), dict(overrides or {})]
    layers.append({name: convert(name, text, flag(name)) for name, text in given.items()})
    layers = [with_implied(layer) for layer in layers]
    if "fork_from" in names:
        layers.insert(0, _inherited(_merge(layers)))
    merged = _merge([dict(defaults(_merge(layers))), *layers])
    if any(merged.get(name) for name in PRETRAINED):
        # Only now, as this imports torch.
        from training.starting_model import inferred_settings

        merged = inferred_settings(merged, own.get("every_checkpoint", False)) | merged
    return build(Settings, with_defaults(merged)), own


def _inherited(given: Layer) -> dict[str, Any]:
    """The settings of the run that a fork starts from."""
    if not (source := given.get("fork_from")):
        return {}
    folders = [Path(source)]
    # The fork must still resume once that run has dropped the checkpoint.
    if name := given.get("name") or default_run_name():
        folders.append(Path(given.get("logs") or RunConfig.logs, name))
    if output := given.get("output"):
        folders[1:] = [Path(output)]
    for path in (folder.expanduser() / CONFIG_FILE for folder in folders):
        if path.is_file():
            return {k: v for k, v in read_config_file(str(path)).items() if k not in OWN_TO_A_RUN}
    raise InputError(f"--fork-from {source} is not a checkpoint, such as RUN/checkpoints/step_N")


def _merge(layers: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for pair in ALTERNATIVES:
            chosen = [name for name in pair if layer.get(name) is not None]
            if len(chosen) == 2:
                raise InputError(f"give {flag(pair[0])} or {flag(pair[1])}, not both")
            if chosen:
                merged |= dict.fromkeys(pair)
        if layer.get("name") or layer.get("logs"):
            merged["output"] = None
        merged |= layer
    return merged


def _add_flags(parser: Parser, names: Container[str], defaults: Layer) -> None:
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument(
        "--config",
        help=f"A YAML file whose keys are flags' names, or one of {', '.join(shipped_configs())}.",
    )
    for section in sections():
        group = parser.add_argument_group(section.__doc__)
        for setting in fields(section):
            if setting.name in names and setting.name not in NESTED:
                shown = _default(defaults.get(setting.name, setting.default))
                text = f"{_help(section)[setting.name]}{shown}".replace("%", "%%")
                group.add_argument(flag(setting.name), help=text, **_form(setting))
            elif setting.name in SETTINGS:
                group.add_argument(flag(setting.name), help=argparse.SUPPRESS, **_form(setting))
    add_laion_flags(parser)


@cache
def _help(section: type) -> dict[str, str | None]:
    return {doc.arg_name: doc.description for doc in parse_from_object(section).params}


def _form(setting: Field[Any]) -> dict[str, Any]:
    """How a flag is written: as a switch, with several values, or with one."""
    if bool in (setting.type, *get_args(setting.type)):
        return {"action": argparse.BooleanOptionalAction}
    if takes_several(setting.name):
        return {"nargs": "*", "action": "extend", "metavar": "X"}
    if choices := choices_of(setting.type):
        return {"metavar": "{" + ",".join(choices) + "}"}
    return {"metavar": "X"}


def _default(value: Any) -> str:
    unremarkable = value in (None, "", ()) or value is False
    return "" if unremarkable else f" [{' '.join(value) if isinstance(value, tuple) else value}]"
