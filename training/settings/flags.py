"""The command line, and the order in which flags, the config and a pretrained model apply."""

import argparse
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, Literal, NoReturn, get_args, get_origin

from docstring_parser import parse_from_object

from open_clap.errors import InputError, flag
from open_clap.weights.description import find_model, read_config
from training.settings.config_file import read_config_file, shipped_configs
from training.settings.schema import TYPES, build, convert, sections, suggestion, takes_several
from training.settings.sections import Settings, flatten

# Two ways to say one thing: giving either clears the other from the layers below.
ALTERNATIVES = [
    ("batch_size", "global_batch_size"),
    ("epochs", "max_steps"),
    ("val_frequency", "val_every"),
    ("save_frequency", "save_every"),
]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def parse_settings(argv: Sequence[str], description: str | None = None) -> Settings:
    """Apply, in rising precedence: defaults, the pretrained model, the config, and flags."""
    # torchrun passes on the `--` that keeps it from reading our flags as its own.
    parsed, unknown = _parser(description).parse_known_args([a for a in argv if a != "--"])
    if unknown:
        name = unknown[0].partition("=")[0]
        kind = "unknown flag" if name.startswith("-") else "unexpected value"
        raise InputError(f"{kind} {name}{suggestion(name)}")
    given = dict(vars(parsed))
    config = given.pop("config", None)

    layers = [] if config is None else [read_config_file(config)]
    layers.append({name: convert(name, text, flag(name)) for name, text in given.items()})
    if pretrained := _merge(layers).get("pretrained"):
        layers.insert(0, flatten(read_config(find_model(pretrained))))
    return build(Settings, _merge(layers))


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


def _parser(description: str | None) -> Parser:
    # No abbreviations: a flag added later would break the scripts that relied on one.
    parser = Parser(
        usage="python -m training.main [--config NAME] [flags]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        help=f"A YAML file whose keys are flags' names, or one of {', '.join(shipped_configs())}.",
    )
    for section in sections():
        group = parser.add_argument_group(section.__doc__)
        texts = {doc.arg_name: doc.description for doc in parse_from_object(section).params}
        for setting in fields(section):
            if setting.name in TYPES:
                text = f"{texts[setting.name]}{_default(setting)}".replace("%", "%%")
                group.add_argument(flag(setting.name), help=text, **_form(setting))
    return parser


def _form(setting: Field[Any]) -> dict[str, Any]:
    """How a flag is written: as a switch, with several values, or with one."""
    if bool in (setting.type, *get_args(setting.type)):
        return {"action": argparse.BooleanOptionalAction}
    if takes_several(setting.name):
        return {"nargs": "*", "action": "extend", "metavar": "X"}
    if get_origin(setting.type) is Literal:
        return {"metavar": "{" + ",".join(get_args(setting.type)) + "}"}
    return {"metavar": "X"}


def _default(setting: Field[Any]) -> str:
    unremarkable = setting.default in (None, "", ()) or setting.default is False
    return "" if unremarkable else f" [{setting.default}]"
