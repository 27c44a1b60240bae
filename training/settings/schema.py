"""The flat view of the nested sections: names, types, and conversion from text."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, get_args, get_origin

from docstring_parser import parse_from_object
from pydantic import ConfigDict, TypeAdapter, ValidationError

from open_clap.errors import InputError, flag
from training.settings.data import ReadingConfig
from training.settings.sections import Settings


def sections(section: Any = Settings) -> Iterator[type]:
    """Every dataclass within `section`, in order."""
    for setting in fields(section):
        if isinstance(setting.type, type) and is_dataclass(setting.type):
            yield setting.type
            yield from sections(setting.type)


TYPES: dict[str, Any] = {
    setting.name: setting.type
    for section in sections()
    for setting in fields(section)
    if not is_dataclass(setting.type)
}

NESTED = {"groups", "callbacks", "losses"}
"""These have no flags."""


def names_in(*some: type) -> set[str]:
    """The settings of these sections, and of those within them."""
    nested = [inner for section in some for inner in (section, *sections(section))]
    return {setting.name for section in nested for setting in fields(section)} & TYPES.keys()


# The flags of every command that reads a whole source.
READING = {
    *names_in(ReadingConfig) - {"train_num_samples", "shard_sizes"},
    *("dataset_type", "read_timeout", "index_folder", "workers"),
}


@cache
def descriptions(section: type) -> dict[str, str]:
    """The docstring of each of a section's fields."""
    return {doc.arg_name: doc.description or "" for doc in parse_from_object(section).params}


def is_switch(name: str) -> bool:
    return bool in (TYPES[name], *get_args(TYPES[name]))


def takes_several(name: str) -> bool:
    return get_origin(TYPES[name]) is tuple


def convert(name: str, text: str | list[str] | None, spelling: str) -> Any:
    """Give a value, as it was typed, the type of its setting. Errors call it `spelling`."""
    value: Any = text
    if takes_several(name):
        value = [text] if isinstance(text, str) else text or []
    elif type(None) in get_args(TYPES[name]) and text in ("none", "None"):
        value = None
    try:
        return _adapter(TYPES[name]).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input ").split(", unable")[0]
        raise InputError(f"{spelling} {reason}, got {text!r}") from error


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))


def suggestion(unknown: str, names: Container[str] = TYPES) -> str:
    """A hint to append to the message about an unknown name; empty if none is close."""
    known = [name for name in TYPES if name in names]
    close = get_close_matches(unknown.lstrip("-").replace("-", "_"), known, n=1, cutoff=0.7)
    return f" (did you mean {flag(close[0])}?)" if close else ""


def build(section: Any, values: Mapping[str, Any]) -> Any:
    """Make a section, and those within it, from flat values; defaults fill the gaps."""
    arguments = {}
    for setting in fields(section):
        if is_dataclass(setting.type):
            arguments[setting.name] = build(setting.type, values)
        elif setting.name in values:
            arguments[setting.name] = values[setting.name]
    return section(**arguments)
