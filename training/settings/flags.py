"""Turn a command line into settings: flags, then the config, then a pretrained model."""

import argparse
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import Field, fields
from typing import Any

from open_clap.config import ModelConfig, flat_settings, with_defaults, with_implied
from open_clap.errors import InputError, choices_of, flag
from open_clap.plugins import refuse_code
from training.settings.config_file import (
    LIFTED_BY,
    Layer,
    earlier_defaults,
    inherited,
    merge,
    nested_value,
    read_config_file,
    shipped_configs,
    shipped_name,
)
from training.settings.data import LayoutConfig
from training.settings.evaluation import ProbeConfig
from training.settings.laion import ITS_OWN, SETTINGS, add_laion_flags, translate
from training.settings.methods import student_side_in
from training.settings.parser import Parser
from training.settings.schema import (
    NESTED,
    READING,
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
from training.settings.sections import PRETRAINED, BulkSettings, Settings

# ---- The command line, and the order in which flags, the config and a pretrained model apply.

PRETRAINING = TYPES.keys() - names_in(ProbeConfig) - {"truncate_dim"}
USUAL = (
    *("train_data", "val_data", "output", "pretrained", "teacher"),
    *("audio_root", "caption_column", "label_column", "prompt", "lp_freeze", "lp_loss"),
    *("batch_size", "global_batch_size", "micro_batch_size", "epochs", "max_steps", "lr", "warmup"),
    *("precision", "workers", "seed", "report_to"),
)
"""What help shows first: twenty flags of training, and two of the probe."""
USUAL_TITLE, LAION_TITLE = "What most runs need", "For LAION-CLAP's scripts"


def parse_settings(
    argv: Sequence[str],
    command: str = "python -m training.main",
    description: str | None = None,
    announce: bool = False,
    rank: int = 0,
) -> Settings:
    """Apply, in rising precedence: defaults, the pretrained model, the config, and flags."""
    parser = Parser(usage=f"{command} [--config NAME] [flags]", description=description)
    settings, _ = parse_command(
        argv, parser, PRETRAINING, pretraining=True, announce=announce, rank=rank
    )
    return settings


def settings_from_keywords(
    keywords: Mapping[str, Any],
    names: Container[str],
    model: ModelConfig | None = None,
    defaults: Layer | None = None,
    rank: int = 0,
) -> Settings:
    """Spell Python's keywords as flags and parse those, so that the two cannot disagree.

    Args:
        model: of a model that is built already, which takes the place of any pretrained one.
    """
    argv, values = [], {}
    if model:
        values = flat_settings(model) | dict.fromkeys([*PRETRAINED, "init"])
        if clashing := [name for name in values if keywords.get(name) is not None]:
            raise InputError(f"{clashing[0]}= has no effect on a model that is built already")
    for name, value in keywords.items():
        if name == "help":
            raise InputError("there is no help=: docs/flags.md lists the keywords")
        if name in names and name in NESTED:
            values[name] = nested_value(name, value)
        elif name in names and value is None:
            values[name] = convert(name, None, name)
        elif isinstance(value, bool):
            argv.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple) and (name not in TYPES or takes_several(name)):
            argv += [f"{flag(name)}={one}" for one in value] or [flag(name)]
        elif value is not None or name != "config":
            argv.append(f"{flag(name)}={value}")
    options: dict[str, Any] = {"pretraining": names is PRETRAINING, "rank": rank, "typed": values}
    return parse_command(argv, Parser(), names, defaults=lambda _: defaults or {}, **options)[0]


def parse_command(
    argv: Sequence[str],
    parser: Parser,
    names: Container[str],
    overrides: Layer | None = None,
    defaults: Callable[[Layer], Layer] = lambda _: {},
    pretraining: bool = False,
    announce: bool = False,
    rank: int = 0,
    typed: Layer | None = None,
) -> tuple[Settings, dict[str, Any]]:
    """Parse a command that has flags for the settings in `names`. Also return its own arguments.

    Args:
        overrides: the command's own values, which win over a config written for training.
        defaults: from the settings that were given, the command's defaults for the others.
        pretraining: whether a checkpoint of the run can stand in for its starting weights.
        announce: whether to say, once the flags are read, that the slow imports come next.
        rank: of this process. Only rank 0 speaks.
        typed: values that no flag can spell, with the flags' precedence.
    """

    def say(text: str) -> None:
        if rank == 0:
            print(text, file=sys.stderr, flush=True)

    _add_flags(parser, names, {**defaults({}), **(overrides or {})}, "--help-all" in argv)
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
        say(f"note: {note}")
    given = {name: text for name, text in own.items() if name in names}
    own = {name: value for name, value in own.items() if name not in (*given, *SETTINGS)}
    config = own.pop("config", None)

    layers = [{} if config is None else read_config_file(config), dict(overrides or {})]
    layers.append({name: convert(name, text, flag(name)) for name, text in given.items()})
    if shipped := shipped_name(config):
        for name, lifting in LIFTED_BY.items():
            if any(map(layers[-1].get, lifting)):
                layers[0].pop(name, None)
    layers[-1] |= typed or {}
    layers = [with_implied(layer) for layer in layers]
    chosen = merge(layers)
    if "fork_from" in names:
        # Above a shipped config, which may have changed too, and below all that the user gave.
        layers.insert(bool(shipped), earlier_defaults(chosen, shipped))
        layers.insert(0, inherited(chosen))
    merged = merge([dict(defaults(merge(layers))), *layers])
    has_weights = any(merged.get(name) for name in PRETRAINED) or student_side_in(merged)
    if announce:
        say("Loading PyTorch, and finding the weights" if has_weights else "Loading PyTorch")
    if has_weights:
        # Only now, as this imports torch.
        from training.settings.from_weights import inferred_settings, saved_progress

        stand_in = saved_progress(merged) if pretraining else None
        merged = inferred_settings(merged, own.get("every_checkpoint", False), stand_in) | merged
    if not merged.get("trust_code"):
        refuse_code({k: one for k, one in merged.items() if k not in chosen}, "the starting model")
    return build(Settings, with_defaults(merged)), own


def _add_flags(parser: Parser, names: Container[str], defaults: Layer, shows_all: bool) -> None:
    """Add the settings' flags. Help shows only the `USUAL` ones, unless it `shows_all`."""
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("--help-all", action="help", help="List every flag, by subject.")
    parser.add_argument(
        "--config",
        help=f"A YAML file whose keys are flags' names, or one of {', '.join(shipped_configs())}.",
    )
    usual = parser.add_argument_group(USUAL_TITLE)
    groups = {section: parser.add_argument_group(section.__doc__) for section in sections()}
    for_laion = parser.add_argument_group(LAION_TITLE)
    settings = [(section, setting) for section in groups for setting in fields(section)]
    places = {name: place for place, name in enumerate(USUAL)}
    for section, setting in sorted(settings, key=lambda one: places.get(one[1].name, len(USUAL))):
        name, text = setting.name, argparse.SUPPRESS
        is_own = name in names and name not in NESTED
        if is_own and (shows_all or name in USUAL):
            shown = _default(defaults.get(name, setting.default))
            text = f"{descriptions(section)[name]}{shown}".replace("%", "%%")
        if is_own or name in SETTINGS:
            group = usual if name in places else for_laion if name in ITS_OWN else groups[section]
            group.add_argument(flag(name), help=text, **_form(setting))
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


# ---- The command line of the evaluation commands. Imports no torch.

# A config that was written for training must not make an evaluation log to its trackers.
UNTRACKED = {"report_to": ""}
DEFAULTS = {"precision": "fp32", "bootstrap": 1000}
CLASSES = {"class_label_path", "class_descriptions"}
WRITING = {
    *("output", "logs", "name", "report_to"),
    *("wandb_project", "wandb_group", "wandb_notes", "wandb_id"),
}
SCORING = {
    *READING,
    *names_in(LayoutConfig, ModelConfig)
    - {"datasetinfos", "full_train_dataset", "drop_path", "frame_head"},
    *("pretrained", "trust_code", "val_data", "val_where", "prompt", "long_clips"),
    "shared_captions",
    *("device", "precision", "dist_backend", "parallel", "hang_timeout", "join_timeout"),
    *("eval_batch_size", "truncate_dim", "bootstrap", "prefetch_factor", "threads"),
    *WRITING,
}
IN_BULK = SCORING - WRITING - names_in(LayoutConfig) - {"val_data", "val_where", "bootstrap"}
IN_BULK = IN_BULK - {"workers", "prefetch_factor", "long_clips", "shared_captions"} | {"kernels"}


def parse_evaluation(
    spelling: str,
    argv: Sequence[str],
    description: str | None,
    names: Container[str],
    rank: int,
    defaults: Callable[[Layer], Layer] = lambda _: DEFAULTS,
    overrides: Layer = UNTRACKED,
) -> tuple[Settings, bool]:
    """Return the settings, and whether `--every-checkpoint` was given."""
    usage = f"{spelling} --pretrained MODEL [flags]"
    parser = Parser(usage=usage, description=description)
    parser.add_argument(
        "--every-checkpoint",
        action="store_true",
        help="Evaluate each checkpoint of the run folder in --pretrained, for one table.",
    )
    settings, own = parse_with_model(parser, names, rank, argv, defaults, overrides)
    return settings, own["every_checkpoint"]


def parse_bulk(
    parser: Parser, argv: Sequence[str], names: Container[str], rank: int
) -> tuple[BulkSettings, dict[str, Any]]:
    """Parse a command that runs a model over a whole source."""
    whole, own = parse_with_model(parser, names, rank, argv)
    return BulkSettings(whole.start, whole.data, whole.evaluation, whole.hardware), own


def parse_with_model(
    parser: Parser,
    names: Container[str],
    rank: int,
    argv: Sequence[str],
    defaults: Callable[[Layer], Layer] = lambda _: DEFAULTS,
    overrides: Layer = UNTRACKED,
) -> tuple[Settings, dict[str, Any]]:
    """Parse a command that needs `--pretrained`. Also return the parser's own arguments."""
    settings, own = parse_command(
        argv, parser, names, overrides, defaults, announce=True, rank=rank
    )
    if not settings.run.pretrained:
        raise InputError("give --pretrained: the weights to evaluate")
    return settings, own
