"""Train on part of a source: `--exclude` and `--dataset-proportion`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import AudioError
from open_clap.io.formats import parse_json
from open_clap.io.urls import file_name
from training.data.source import Item, Needs, Source, cell_texts
from training.data.sources.catalog import Catalog
from training.data.sources.formats.rows import table_suffix
from training.data.sources.formats.text import AS_WRITTEN, open_text
from training.data.sources.spec import Spec, id_in

# Each with the name of its table.
WAVCAPS_PARTS = {
    "audioset": "asfinal",
    "bbcsoundeffects": "bbcfinal",
    "freesound": "fsdfinal",
    "soundbible": "sbfinal",
}


@dataclass(frozen=True)
class Exclusions:
    ids: frozenset[str]
    clips: dict[str, list[Item]]
    """Of test sets, by id. Splits often reuse ids such as `1`, so their audio must match too."""
    parts: dict[str, frozenset[str]] = field(default_factory=dict)
    """The numeric ids that JSON lists under a key, such as WavCaps' `FreeSound`, by that key."""

    @classmethod
    def read(cls, texts: Sequence[str], catalog: Catalog) -> Self:
        ids: set[str] = set()
        clips: dict[str, list[Item]] = {}
        parts: dict[str, frozenset[str]] = {}
        for spec in map(Spec.parse, texts):
            listed = None
            if (by_key := _listed_ids(spec, catalog)) is not None:
                listed = by_key.pop("", set())
                for key, some in by_key.items():
                    numbers = {one for one in some if one.isdecimal()}
                    parts[key] = parts.get(key, frozenset()) | numbers
                    listed |= some - numbers
            if listed is None and (table := catalog.table(spec, needs=Needs(texts=False))):
                listed = table.ids()
            if listed is not None:
                ids |= listed
                continue
            source = catalog.open(spec, needs=Needs(texts=False))
            for item in map(source.item, range(len(source))):
                for name in _names(item):
                    clips.setdefault(name, []).append(item)
        return cls(frozenset(ids), clips, parts)

    def covers(self, item: Item) -> bool:
        names = _names(item)
        others = (other for name in names for other in self.clips.get(name, ()))
        return bool(names & self.ids) or any(_same_audio(item, other) for other in others)

    def apply(self, source: Source, spec: Spec | None = None, specs: Sequence[Spec] = ()) -> Source:
        """Drop the excluded clips from the source that `spec` names, which is one of `specs`.

        Parts of a corpus reuse numbers. So those under a key hold for the sources that it names
        or, if it names none, for all that are not known to be another part.
        """
        is_a_part = spec and any(_is_part(key, spec) for key in (*self.parts, *WAVCAPS_PARTS))
        keys = [
            key
            for key in self.parts
            if (spec and _is_part(key, spec))
            or not (is_a_part or any(_is_part(key, other) for other in specs))
        ]
        own = replace(self, ids=self.ids.union(*(self.parts[key] for key in keys)))
        return source.without(own.covers, own._suspects) if own.ids or own.clips else source

    def _suspects(self, source: Source) -> Sequence[int]:
        """Pick out with Arrow, from millions of clips, the few that are worth a closer look."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if source.column("file") is None:
            return range(len(source))
        wanted = pa.array([name.encode(errors="replace") for name in {*self.ids, *self.clips}])
        found = np.zeros(len(source), dtype=bool)
        for name in ("id", "file", "member"):
            values = source.column(name).cast(pa.large_binary())
            if name != "id":
                values = pc.replace_substring_regex(values, r"^(?:.*/)? *(.*?) *\.\w+$", r"\1")
            found |= np.asarray(pc.is_in(values, wanted))
        return found.nonzero()[0].tolist()


def _listed_ids(spec: Spec, catalog: Catalog) -> dict[str, set[str]] | None:
    """Read the ids in a text file, or in JSON's lists by their keys; None for anything else."""
    suffix = table_suffix(file_name(spec.location) if spec.is_remote else spec.location)
    if suffix not in (".txt", ".json"):
        return None
    with open_text(catalog.cache.local(spec.location)) as file:
        text = file.read()
    if suffix == ".txt":
        return {"": {id_in(line) for line in text.splitlines() if line.strip()}}
    try:
        content = parse_json(text, **AS_WRITTEN)
    except ValueError:
        return None
    lists = content if isinstance(content, dict) else {"": content}
    for some in lists.values():
        if not isinstance(some, list) or any(isinstance(one, dict) for one in some):
            return None
    return {key: set(map(id_in, cell_texts(some))) for key, some in lists.items()}


def _is_part(key: str, spec: Spec) -> bool:
    """Whether a key, such as `AudioSet`, begins a source's name or its file's or folder's."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.casefold())

    names = [spec.name, *Path(spec.absolute().location).parts[-2:]]
    starts = (plain(key), WAVCAPS_PARTS.get(plain(key), plain(key)))
    return bool(plain(key)) and any(plain(name).startswith(starts) for name in names)


def _names(item: Item) -> set[str]:
    return {item.id, id_in(item.file_name)} - {""}


def _same_audio(one: Item, other: Item) -> bool:
    first, second = one.audio, other.audio
    if not isinstance(first, Excerpt) or not isinstance(second, Excerpt):
        return one.id == other.id
    if None not in (first.channel, second.channel) and first.channel != second.channel:
        return False
    if max(first.start, second.start) >= min(first.end or np.inf, second.end or np.inf):
        return False
    try:
        same_place = (first.file, first.place) == (second.file, second.place)
        return same_place or first.content() == second.content()
    except AudioError:
        return False
