"""The command line, and the order in which flags, the config and a pretrained model apply."""

import argparse
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import Field, fields
from typing import Any

from open_clap.commands.parser import Parser
from open_clap.errors import InputError, choices_of, flag
from open_clap.presets import with_defaults, with_implied
from training.distributed.launcher import find_placement
from training.settings.config_file import read_config_file, shipped_configs
from training.settings.evaluation import ProbeConfig
from training.settings.laion import SETTINGS, add_laion_flags, translate
from training.settings.layers import Layer, inherited, merge
from training.settings.schema import (
    NESTED,
    TYPES,
    build,
    convert,
    descriptions,
    is_switch,
    names_in,
    sections,
    suggestion,
    takes_several,
)
from training.settings.sections import PRETRAINED, Settings

PRETRAINING = TYPES.keys() - names_in(ProbeConfig)


def parse_settings(
    argv: Sequence[str],
    command: str = "python -m training.main",
    description: str | None = None,
    announce: bool = False,
) -> Settings:
    """Apply, in rising precedence: defaults, the pretrained model, the config, and flags."""
    parser = Parser(usage=f"{command} [--config NAME] [flags]", description=description)
    return parse_command(argv, parser, PRETRAINING, pretraining=True, announce=announce)[0]


def parse_command(
    argv: Sequence[str],
    parser: Parser,
    names: Container[str],
    overrides: Layer | None = None,
    defaults: Callable[[Layer], Layer] = lambda _: {},
    pretraining: bool = False,
    announce: bool = False,
) -> tuple[Settings, dict[str, Any]]:
    """For a command with flags for just some settings. Also return its parser's own arguments.

    Args:
        overrides: the command's own values, which win over a config written for training.
        defaults: from the settings that were given, the command's defaults for the others.
        pretraining: whether a checkpoint of the run can stand in for its starting weights.
        announce: whether to say, once the flags are read, that the slow imports come next.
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
    for note in notes:
        _say(f"note: {note}")
    given = {name: text for name, text in own.items() if name in names}
    own = {name: value for name, value in own.items() if name not in (*given, *SETTINGS)}
    config = own.pop("config", None)

    layers = [{} if config is None else read_config_file(config), dict(overrides or {})]
    layers.append({name: convert(name, text, flag(name)) for name, text in given.items()})
    layers = [with_implied(layer) for layer in layers]
    if "fork_from" in names:
        layers.insert(0, inherited(merge(layers)))
    merged = merge([dict(defaults(merge(layers))), *layers])
    if not any(merged.get(name) for name in PRETRAINED):
        settings = build(Settings, with_defaults(merged))
        if announce:
            _say("Loading PyTorch")
        return settings, own
    if announce:
        _say("Loading PyTorch, and finding the weights")
    # Only now, as this imports torch.
    from training.starting_model import inferred_settings, saved_progress

    stand_in = saved_progress(merged) if pretraining else None
    merged = inferred_settings(merged, own.get("every_checkpoint", False), stand_in) | merged
    return build(Settings, with_defaults(merged)), own


def _say(text: str) -> None:
    if find_placement().rank == 0:
        print(text, file=sys.stderr, flush=True)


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
                text = f"{descriptions(section)[setting.name]}{shown}".replace("%", "%%")
                group.add_argument(flag(setting.name), help=text, **_form(setting))
            elif setting.name in SETTINGS:
                group.add_argument(flag(setting.name), help=argparse.SUPPRESS, **_form(setting))
    add_laion_flags(parser)


def _form(setting: Field[Any]) -> dict[str, Any]:
    """How a flag is written: as a switch, with several values, or with one."""
    if is_switch(setting.name):
        return {"action": argparse.BooleanOptionalAction}
    if takes_several(setting.name):
        return {"nargs": "*", "action": "extend", "metavar": "X"}
    if choices := choices_of(setting.type):
        return {"metavar": "{" + ",".join(choices) + "}"}
    return {"metavar": "X"}


def _default(value: Any) -> str:
    unremarkable = value in (None, "", ()) or value is False
    return "" if unremarkable else f" [{' '.join(value) if isinstance(value, tuple) else value}]"
