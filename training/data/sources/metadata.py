"""Take columns from a file's name, and make captions from columns."""

import re
from collections.abc import Mapping, Sequence
from functools import cache

from open_clap.errors import AudioError, InputError
from training.data.captions import spoken
from training.data.source import cell_text, cell_texts
from training.data.sources.formats.cells import Row, unlisted
from training.data.sources.spec import id_in, without_clip_suffix
from training.settings.data import FIELD, ReadingConfig, columns_in

LABEL = ("label", "labels")
# A caption template may name these of any source.
ALWAYS_KNOWN = ("label", "labels", "caption", "name")


def name_cells(pattern: str, path: str) -> dict[str, str]:
    """Return the columns that `--name-pattern` takes from a name; none if it does not fit."""
    name = without_clip_suffix(path.replace("\\", "/"))
    name = "/".join(name.split("/")[-1 - pattern.count("/") :])
    first, other = (one.fullmatch(name) for one in _expressions(pattern))
    if not (first and other):
        return {}
    if first.groups() != other.groups():
        raise InputError(
            f"--name-pattern {pattern!r} fits {name!r} in several ways: put a + after the column "
            "that takes what is left over, as in {label+}"
        )
    cells = zip(columns_in(pattern), first.groups(), strict=True)
    return {column: cell for column, cell in cells if column}


@cache
def _expressions(pattern: str) -> list[re.Pattern[str]]:
    """Compile a pattern twice: with its parts as short as they can be, and as long."""
    texts = map(re.escape, re.split(FIELD, without_clip_suffix(pattern))[::2])
    takes_rest = [one.endswith("+}") for one in re.findall(r"\{.*?\}", pattern)]
    start, *ends = texts
    ways = [takes_rest, takes_rest if any(takes_rest) else [True] * len(ends)]
    parts = (zip(way, ends, strict=True) for way in ways)
    return [
        re.compile(start + "".join(f"([^/]+{'' if long else '?'}){end}" for long, end in some))
        for some in parts
    ]


def with_metadata(
    config: ReadingConfig,
    path: str,
    cells: Row,
    captions: Sequence[str],
    labels: Sequence[str],
    label_names: Mapping[str, str],
    folder_labels: Sequence[str] = (),
) -> tuple[list[str], list[str], dict[str, str]]:
    """Apply `--name-pattern` and `--caption-template` to a clip. The `AudioError` names no clip.

    What a table or a sidecar says wins over the name, and the name over the subfolder.

    Returns:
        The captions, the labels, and the other cells that the name adds.
    """
    captions, labels = [*filter(str.strip, captions)], [*filter(str.strip, labels)]
    named = name_cells(pattern, path) if (pattern := config.name_pattern) else {}
    if pattern and not named:
        if not (captions or labels):
            raise AudioError(f"has a name that does not fit --name-pattern {pattern!r}")
        return captions, labels, {}
    named = {name: cell for name, cell in named.items() if not cell_text(cells.get(name)).strip()}

    def from_name(columns: Sequence[str]) -> list[str]:
        return [named[one] for name in columns if (one := name.strip().lower()) in named]

    # A column that a flag names adds to the others that it names.
    if config.caption_column or not captions:
        captions += map(spoken, from_name(config.caption_column or ["caption"]))
    if config.label_column or not labels:
        labels += (name_label(one, label_names) for one in from_name(config.label_column or LABEL))
    labels = labels or [*folder_labels]
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[-.]", " ", id_in(path))
    values = {"name": words, "label": labels, "caption": captions[:1], **cells, **named}
    values |= {"labels": labels} | ({"label": labels} if label_names else {})
    made = (_filled(template, values) for template in config.caption_template)
    others = {name: cell for name, cell in named.items() if name not in (*LABEL, "caption")}
    return [*dict.fromkeys(filter(None, made))] or captions, labels, others


def makes_texts(config: ReadingConfig) -> bool:
    """Whether a clip gets a caption or a label from its name or its other columns."""
    columns = [*(config.caption_column or ["caption"]), *(config.label_column or LABEL)]
    is_named = any(name.strip().lower() in config.name_columns for name in columns)
    return is_named or bool(config.caption_template)


def metadata_roles(config: ReadingConfig) -> dict[str, str]:
    """Say which columns the templates use, and which of a name's are labels."""
    labels = [name.strip().lower() for name in config.label_column or LABEL]
    roles = dict.fromkeys(config.template_columns, "captions")
    return roles | {name: "labels" for name in config.name_columns if name in labels}


def _filled(template: str, values: Row) -> str:
    """Make a caption. A clip that has nothing in one of the template's columns gets none."""
    pieces = re.split(FIELD, template)
    cells = (cell_texts(unlisted(values.get(column))) for column in columns_in(template))
    pieces[1::2] = [", ".join(filter(None, map(spoken, texts))) for texts in cells]
    return "".join(pieces) if all(pieces[1::2]) else ""


def name_label(label: str, names: Mapping[str, str]) -> str:
    """Look a label up in `--label-names`, if there are any."""
    if not names or not (label := label.strip()):
        return label
    if label not in names:
        raise AudioError(f"has the label {label}, which has no name")
    return names[label]
