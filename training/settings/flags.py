"""The command line, and the order in which flags, the config and a pretrained model apply."""

import argparse
from collections.abc import Container, Mapping, Sequence
from dataclasses import Field, fields
from typing import Any, get_args

from docstring_parser import parse_from_object

from open_clap.commands.parser import Parser
from open_clap.errors import InputError, choices_of, flag
from open_clap.presets import with_defaults, with_implied
from training.settings.config_file import read_config_file, shipped_configs
from training.settings.schema import TYPES, build, convert, sections, suggestion, takes_several
from training.settings.sections import PRETRAINED, Settings

# Two ways to say one thing: giving either clears the other from the layers below.
ALTERNATIVES = [
    ("batch_size", "global_batch_size"),
    ("epochs", "max_steps"),
    ("val_frequency", "val_every"),
    ("save_frequency", "save_every"),
]


def parse_settings(
    argv: Sequence[str], command: str = "python -m training.main", description: str | None = None
) -> Settings:
    """Apply, in rising precedence: defaults, the pretrained model, the config, and flags."""
    parser = Parser(usage=f"{command} [--config NAME] [flags]", description=description)
    return parse_command(argv, parser)[0]


def parse_command(
    argv: Sequence[str],
    parser: Parser,
    names: Container[str] = TYPES,
    defaults: Mapping[str, Any] | None = None,
) -> tuple[Settings, dict[str, Any]]:
    """For a command with flags for just some settings. Also return its parser's own arguments.

    Args:
        defaults: the command's own, which win over a config that was written for training.
    """
    _add_flags(parser, names)
    # torchrun passes on the `--` that keeps it from reading our flags as its own.
    parsed, unknown = parser.parse_known_args([a for a in argv if a != "--"])
    if unknown:
        name = unknown[0].partition("=")[0]
        kind = "unknown flag" if name.startswith("-") else "unexpected value"
        raise InputError(f"{kind} {name}{suggestion(name, names)}")
    own = dict(vars(parsed))
    given = {name: own.pop(name) for name in vars(parsed) if name in names}
    config = own.pop("config", None)

    layers = [{} if config is None else read_config_file(config), dict(defaults or {})]
    layers.append({name: convert(name, text, flag(name)) for name, text in given.items()})
    merged = _merge([with_implied(layer) for layer in layers])
    if any(merged.get(name) for name in PRETRAINED):
        # Only now, as this imports torch.
        from training.starting_model import inferred_settings

        merged = inferred_settings(merged) | merged
    return build(Settings, with_defaults(merged)), own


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


def _add_flags(parser: Parser, names: Container[str]) -> None:
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument(
        "--config",
        help=f"A YAML file whose keys are flags' names, or one of {', '.join(shipped_configs())}.",
    )
    for section in sections():
        group = parser.add_argument_group(section.__doc__)
        texts = {doc.arg_name: doc.description for doc in parse_from_object(section).params}
        for setting in fields(section):
            if setting.name in names:
                text = f"{texts[setting.name]}{_default(setting)}".replace("%", "%%")
                group.add_argument(flag(setting.name), help=text, **_form(setting))


def _form(setting: Field[Any]) -> dict[str, Any]:
    """How a flag is written: as a switch, with several values, or with one."""
    if bool in (setting.type, *get_args(setting.type)):
        return {"action": argparse.BooleanOptionalAction}
    if takes_several(setting.name):
        return {"nargs": "*", "action": "extend", "metavar": "X"}
    if choices := choices_of(setting.type):
        return {"metavar": "{" + ",".join(choices) + "}"}
    return {"metavar": "X"}


def _default(setting: Field[Any]) -> str:
    unremarkable = setting.default in (None, "", ()) or setting.default is False
    shown = " ".join(setting.default) if isinstance(setting.default, tuple) else setting.default
    return "" if unremarkable else f" [{shown}]"
