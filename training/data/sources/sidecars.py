"""The small files that go with a clip, in a folder or in a shard, and say what it is."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from open_clap.errors import AudioError
from open_clap.formats import parse_json
from training.data.source import LOG_MEL_SUFFIX, Annotations
from training.data.sources.locations import CLIP_SUFFIXES, split_suffix, without_clip_suffix

SIDECAR_SUFFIXES = (".json", ".txt")
MAX_SIDECAR_BYTES = 1 << 24
CAPTION_KEYS = ("text", "caption", "captions")
LABEL_KEYS = ("tag", "tags", "label", "labels")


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


def describe(sidecars: Mapping[str, bytes], selection: str | None) -> Description:
    """Read a clip's sidecars, by suffix. The `AudioError` for bad ones names no clip.

    Args:
        selection: `--text-augment-selection`.
    """
    if any(len(content) > MAX_SIDECAR_BYTES for content in sidecars.values()):
        raise AudioError(f"has a caption file of more than {MAX_SIDECAR_BYTES >> 20} MB")
    try:
        text = sidecars.get(".txt", b"")
        lines = text.decode(json.detect_encoding(text)).splitlines()
        fields = parse_json(sidecars.get(".json", b"{}"))
    except UnicodeDecodeError as error:
        raise AudioError("has a caption file that is not UTF-8 or UTF-16") from error
    except ValueError as error:
        raise AudioError(f"has a .json file that is not JSON: {error}") from error
    fields = fields if isinstance(fields, dict) else {"text": fields}

    keys: tuple[str, ...] = CAPTION_KEYS
    if selection in ("all", "augment_only") and "text_augment_all" in fields:
        keys = ("text_augment_all" if selection == "all" else "text_augment_t5", *keys)
    annotations = Annotations.checked(_first(fields, keys) or lines, _first(fields, LABEL_KEYS))
    front_end = fields.get("front_end")
    return Description(
        annotations,
        next(iter(_first(fields, ["id"])), None),
        json.dumps(front_end) if isinstance(front_end, dict) else "",
    )


def _first(fields: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """The texts under the first of the keys that has any."""
    for key in keys:
        values = fields.get(key) if isinstance(fields.get(key), list) else [fields.get(key)]
        if texts := [str(value) for value in values or [] if isinstance(value, str | int | float)]:
            return texts
    return []
