"""Print docs/flags.md, from the dataclasses that the flags themselves are made of."""

import re
from collections.abc import Container
from dataclasses import Field, fields
from typing import Any

from open_clap.errors import choices_of, flag
from training.cli import data, evaluate, train
from training.settings.flags import IN_BULK, LAION_TITLE, PRETRAINING, SCORING, USUAL, USUAL_TITLE
from training.settings.laion import ITS_OWN
from training.settings.schema import NESTED, TYPES, descriptions, is_switch, sections, takes_several

COMMANDS: dict[str, Container[str]] = {
    "train": PRETRAINING,
    "probe": train.PROBE,
    "zero-shot": evaluate.ZERO_SHOT,
    "retrieval": SCORING,
    "detection": evaluate.DETECTION,
    "compare": evaluate.COMPARE,
    "score": data.SCORE,
    "embed": IN_BULK,
    "pack": data.PACK,
    "check": data.CHECK,
}
HEAD = """\
# Flags

<!-- Written by `make docs`, from the docstrings of the settings. -->

Each is also a key in a [config](training.md#settings), without its leading dashes. The defaults are
those of `train`, or of `probe` for its own flags. A command's `--help-all` shows its own defaults,
and the few flags that are not settings, such as `--config` and `--shard-size`.
"""
COLUMNS = "| Flag | Default | Meaning | Commands |\n|---|---|---|---|\n"
# Or Markdown would take them for markup.
CODE_LIKE = r"`[^`]*`|--[a-z][a-z0-9-]*|\S*[<>*|]\S*(?<![.,;])"


def flag_reference() -> str:
    settings = {one.name: (section, one) for section in sections() for one in fields(section)}
    titles = {USUAL_TITLE: [*USUAL]}
    for section in sections():
        own = (one.name for one in fields(section) if one.name in TYPES)
        titles[section.__doc__ or ""] = [name for name in own if name not in {*USUAL, *ITS_OWN}]
    titles[LAION_TITLE] = [name for name in settings if name in ITS_OWN]
    parts = [HEAD]
    for title, names in titles.items():
        if rows := "".join(_row(*settings[name]) for name in names):
            parts.append(f"## {_marked(title)}\n\n{COLUMNS}{rows}")
    return "\n".join(parts)


def _row(section: type, setting: Field[Any]) -> str:
    name, default = setting.name, setting.default
    if name not in PRETRAINING:
        default = train.probe_defaults({}).get(name, default)
    if name in NESTED:
        usage, default = f"{name}:", None
    elif is_switch(name):
        usage, default = flag(name), "on" if default else None
    else:
        usage = f"{flag(name)} {'X...' if takes_several(name) else 'X'}"
    shown = " ".join(default) if isinstance(default, tuple) else default
    meaning = _marked(descriptions(section)[name])
    if choices := choices_of(setting.type):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    users = [command for command, names in COMMANDS.items() if name in names]
    commands = "all" if len(users) == len(COMMANDS) else ", ".join(users)
    shown = "" if shown in (None, "") else f"`{shown}`"
    return f"| `{usage}` | {shown} | {meaning} | {commands} |\n"


def _marked(text: str) -> str:
    return re.sub(CODE_LIKE, lambda match: f"`{match[0].strip('`')}`", " ".join(text.split()))


if __name__ == "__main__":
    print(flag_reference(), end="")
