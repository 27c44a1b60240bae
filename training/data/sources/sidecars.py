"""The small files that go with a clip, in a folder or in a shard, and say what it is."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from open_clap.errors import AudioError
from open_clap.io.formats import parse_json
from training.data.source import LOG_MEL_SUFFIX, Needs, split_suffix
from training.data.sources.columns import tidy_with_events
from training.data.sources.metadata import name_label, with_metadata
from training.data.sources.spec import CLIP_SUFFIXES, RARER_SUFFIXES, without_clip_suffix
from training.data.table import ClipRow
from training.settings.data import ReadingConfig

SIDECAR_SUFFIXES = (".json", ".txt")
CLASS_SUFFIX = ".cls"
MAX_SIDECAR_BYTES = 1 << 24
CAPTION_KEYS = ("text", "caption", "captions")
LABEL_KEYS = ("tag", "tags", "label", "labels")
EVENT_KEYS = ("onset", "offset", "label")
OWN_KEYS = (*CAPTION_KEYS, *LABEL_KEYS, "id", "events", "front_end")


class TextChoice(NamedTuple):
    """The settings that decide which texts a clip gets."""

    selection: str | None = None
    """`--text-augment-selection`."""
    class_names: Mapping[str, str] = {}
    """For the numbers in `.cls` members."""
    reading: ReadingConfig = ReadingConfig()
    """The columns that it names are a `.json` file's keys, where that has them."""
    needs: Needs = Needs()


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
    found = [suffix for suffix in found if suffix not in RARER_SUFFIXES] or found
    return [suffix for suffix in found if suffix != LOG_MEL_SUFFIX] or found


def describe(row: ClipRow, sidecars: Mapping[str, bytes], choice: TextChoice) -> ClipRow | None:
    """Add to a clip what its sidecars say, or return None if it is of no use to this job.

    The `AudioError` for bad ones names no clip. Any labels of `row` stand in for theirs.
    """
    try:
        return _described(row, sidecars, choice)
    except AudioError:
        if choice.needs.texts:
            raise
        return row


def _described(row: ClipRow, sidecars: Mapping[str, bytes], choice: TextChoice) -> ClipRow | None:
    selection, names, reading, needs = choice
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

    cells = {key.strip().lower(): one for key, one in fields.items()}
    cells |= packed if isinstance(packed := cells.pop("columns", None), dict) else {}

    def named(columns: Sequence[str | None]) -> list[str]:
        return [
            text for key in filter(None, columns) for text in _first(cells, [key.strip().lower()])
        ]

    keys: tuple[str, ...] = CAPTION_KEYS
    if selection in ("all", "augment_only") and "text_augment_all" in fields:
        keys = ("text_augment_all" if selection == "all" else "text_augment_t5", *keys)
    captions = named(reading.caption_column) or _first(fields, keys) or lines
    labels = named(reading.label_column) or _first(fields, LABEL_KEYS)
    labels = labels or [name_label(label, names) for label in classes]
    name = next(iter(named([reading.id_column]) or _first(fields, ["id"])), "") or row.id
    added: dict[str, Any] = {}
    if reading.uses_metadata:
        # A shard's members may be numbered, with each clip's name as its id.
        path, known = (not row.member and row.file) or name, {"folder": row.labels, **cells}
        given = reading, path, known, captions, labels, names, row.labels
        captions, labels, from_name = with_metadata(*given)
        used = (cells.keys() & reading.template_columns) - {"label", "labels", "caption"}
        added = {key: cells[key] for key in sorted(used)} | from_name
    if not (found := tidy_with_events(captions, labels, lambda: _events(fields, labels), needs)):
        return None
    others = cells.keys() - {*OWN_KEYS} | {name.strip().lower() for name in needs.columns}
    packed, front_end = packed if isinstance(packed, dict) else {}, fields.get("front_end")
    return row._replace(
        id=name,
        captions=found[0],
        labels=found[1] if found[1] or found[2] is not None else row.labels,
        events=found[2],
        front_end=json.dumps(front_end) if isinstance(front_end, dict) else "",
        # A corpus's own files often nest all that its site knew of a clip.
        cells={
            key: one
            for key, one in cells.items()
            if key in others and (key in packed or not isinstance(one, dict | list))
        }
        | added,
    )


def _events(fields: Mapping[str, Any], labels: Sequence[str]) -> list[list[Any]] | None:
    """Read the events that `pack` wrote, which name the clip's labels. Others' are not ours."""
    try:
        events = [[one[key] for key in EVENT_KEYS] for one in fields["events"]]
        is_ours = isinstance(fields["events"], list) and {*labels} == {one[2] for one in events}
    except (KeyError, TypeError):
        return None
    return events if is_ours else None


def _first(fields: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """The texts under the first of the keys that has any."""
    for key in keys:
        values = fields.get(key) if isinstance(fields.get(key), list) else [fields.get(key)]
        if texts := [str(value) for value in values or [] if isinstance(value, str | int | float)]:
            return texts
    return []
