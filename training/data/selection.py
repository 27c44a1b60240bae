"""Train on part of a source: `--exclude` and `--dataset-proportion`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import AudioError
from open_clap.formats import parse_json
from training.data.catalog import Catalog
from training.data.source import Item, Source
from training.data.sources.locations import id_in
from training.data.spec import Spec
from training.data.tables.rows import AS_WRITTEN, cell_texts, open_text


@dataclass(frozen=True)
class Exclusions:
    ids: frozenset[str]
    clips: dict[str, list[Item]]
    """Of test sets, by id. Splits often reuse ids such as `1`, so their audio must match too."""

    @classmethod
    def read(cls, texts: Sequence[str], catalog: Catalog) -> Self:
        ids: set[str] = set()
        clips: dict[str, list[Item]] = {}
        for spec in map(Spec.parse, texts):
            listed = _listed_ids(Path(spec.location).expanduser())
            if listed is None and (table := catalog.table(spec)):
                listed = table.ids()
            if listed is not None:
                ids |= listed
                continue
            source = catalog.open(spec)
            for item in map(source.item, range(len(source))):
                for name in _names(item):
                    clips.setdefault(name, []).append(item)
        return cls(frozenset(ids), clips)

    def covers(self, item: Item) -> bool:
        names = _names(item)
        others = (other for name in names for other in self.clips.get(name, ()))
        return bool(names & self.ids) or any(_same_audio(item, other) for other in others)

    def apply(self, source: Source) -> Source:
        return source.without(self.covers, self._suspects) if self.ids or self.clips else source

    def _suspects(self, source: Source) -> Sequence[int]:
        """Pick out with Arrow, from millions of clips, the few that are worth a closer look."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if source.column("id") is None:
            return range(len(source))
        wanted = pa.array([name.encode(errors="replace") for name in {*self.ids, *self.clips}])
        found = np.zeros(len(source), dtype=bool)
        for name in ("id", "file", "member"):
            values = source.column(name).cast(pa.large_binary())
            if name != "id":
                values = pc.replace_substring_regex(values, r"^(?:.*/)? *(.*?) *\.\w+$", r"\1")
            found |= np.asarray(pc.is_in(values, wanted))
        return found.nonzero()[0].tolist()


def _listed_ids(path: Path) -> set[str] | None:
    """The ids in a text file, one on each line, or in lists of JSON; None for anything else."""
    if path.suffix.lower() not in (".txt", ".json"):
        return None
    with open_text(path) as file:
        text = file.read()
    if path.suffix.lower() == ".txt":
        return {id_in(line) for line in text.splitlines() if line.strip()}
    try:
        content = parse_json(text, **AS_WRITTEN)
    except ValueError:
        return None
    lists = list(content.values()) if isinstance(content, dict) else [content]
    if all(
        isinstance(some, list) and not any(isinstance(one, dict) for one in some) for some in lists
    ):
        return set(map(id_in, cell_texts(lists)))
    return None


def _names(item: Item) -> set[str]:
    return {item.id, id_in(item.file_name)} - {""}


def _same_audio(one: Item, other: Item) -> bool:
    first, second = one.audio, other.audio
    if not isinstance(first, Excerpt) or not isinstance(second, Excerpt):
        return one.id == other.id
    if max(first.start, second.start) >= min(first.end or np.inf, second.end or np.inf):
        return False
    try:
        same_place = (first.file, first.place) == (second.file, second.place)
        return same_place or first.content() == second.content()
    except AudioError:
        return False
