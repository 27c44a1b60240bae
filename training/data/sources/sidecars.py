"""The small files that go with a clip, in a folder or in a shard, and say what it is."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from open_clap.errors import AudioError
from open_clap.formats import parse_json
from training.data.source import LOG_MEL_SUFFIX, Annotations
from training.data.sources.locations import CLIP_SUFFIXES, split_suffix, without_clip_suffix

SIDECAR_SUFFIXES = (".json", ".txt")
CLASS_SUFFIX = ".cls"
MAX_SIDECAR_BYTES = 1 << 24
CAPTION_KEYS = ("text", "caption", "captions")
LABEL_KEYS = ("tag", "tags", "label", "labels")


class TextChoice(NamedTuple):
    """The settings that decide which texts a clip gets."""

    selection: str | None = None
    """`--text-augment-selection`."""
    class_names: Mapping[str, str] = {}
    """For the numbers in `.cls` members."""


class Description(NamedTuple):
    annotations: Annotations
    id: str | None
    front_end: str


def key_and_suffix(name: str) -> tuple[str, str]:
    """Split a file's name into its sample's key and its suffix.

    `a.wav`, `a.txt` and `a.wav.txt` share a key. Files of no use have no suffix.
    """
    stem, suffix = split_suffix(name)
    if suffix in SIDECAR_SUFFIXES:
        return without_clip_suffix(stem), suffix
    return stem, suffix if suffix in CLIP_SUFFIXES else ""


def clip_suffixes(suffixes: Iterable[str]) -> list[str]:
    """Pick the suffixes under one key that are clips. Beside audio, an array is something else."""
    found = [suffix for suffix in suffixes if suffix in CLIP_SUFFIXES]
    return [suffix for suffix in found if suffix != LOG_MEL_SUFFIX] or found


def describe(sidecars: Mapping[str, bytes], choice: TextChoice) -> Description:
    """Read a clip's sidecars, by suffix. The `AudioError` for bad ones names no clip."""
    selection, names = choice
    if any(len(content) > MAX_SIDECAR_BYTES for content in sidecars.values()):
        raise AudioError(f"has a caption file of more than {MAX_SIDECAR_BYTES >> 20} MB")
    try:
        texts = (sidecars.get(suffix, b"") for suffix in (".txt", CLASS_SUFFIX))
        lines, classes = (one.decode(json.detect_encoding(one)).splitlines() for one in texts)
        fields = parse_json(sidecars.get(".json", b"{}"))
    except UnicodeDecodeError as error:
        raise AudioError("has a caption file that is not UTF-8 or UTF-16") from error
    except ValueError as error:
        raise AudioError(f"has a .json file that is not JSON: {error}") from error
    fields = fields if isinstance(fields, dict) else {"text": fields}

    keys: tuple[str, ...] = CAPTION_KEYS
    if selection in ("all", "augment_only") and "text_augment_all" in fields:
        keys = ("text_augment_all" if selection == "all" else "text_augment_t5", *keys)
    labels = _first(fields, LABEL_KEYS) or [name_label(label, names) for label in classes]
    annotations = Annotations.checked(_first(fields, keys) or lines, labels)
    front_end = fields.get("front_end")
    return Description(
        annotations,
        next(iter(_first(fields, ["id"])), None),
        json.dumps(front_end) if isinstance(front_end, dict) else "",
    )


def name_label(label: str, names: Mapping[str, str]) -> str:
    """Look a label up in `--label-names`, if there are any."""
    if not names or not (label := label.strip()):
        return label
    if label not in names:
        raise AudioError(f"has the label {label}, which has no name")
    return names[label]


def _first(fields: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """The texts under the first of the keys that has any."""
    for key in keys:
        values = fields.get(key) if isinstance(fields.get(key), list) else [fields.get(key)]
        if texts := [str(value) for value in values or [] if isinstance(value, str | int | float)]:
            return texts
    return []
