"""The rows of a scored table: one for each clip and caption, written so as to be a source."""

import io
import json
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from open_clap.audio.encode import encode_losslessly
from open_clap.audio.excerpt import Excerpt
from open_clap.inference import batched
from open_clap.io.atomic import new_file, writing_to
from open_clap.io.claims import SCORES, replacing
from training.data.source import Item, Needs
from training.data.sources.catalog import Catalog
from training.data.sources.columns import find_layout
from training.data.sources.finder import IN_SHARD
from training.data.sources.formats.cells import SCORE
from training.data.sources.spec import CLIP_SUFFIXES, Spec
from training.data.table import as_text
from training.evaluation.reports.details import write_csv
from training.settings.data import ReadingConfig

ROWS_AT_ONCE = 4096
OWN = ("audio", "start", "end", "channel", "caption", "label")


class Pair(NamedTuple):
    order: int
    """Of its row in the source."""
    own: dict[str, Any]
    """Its cells in the columns of `OWN`, which say what was scored."""
    others: dict[str, Any]


class ScoredSource:
    """A source, with the pairs of each clip."""

    def __init__(self, spec: Spec, catalog: Catalog) -> None:
        self._prompts, self._cache = catalog.config.prompt, catalog.cache.folder
        self.source, table = catalog.open(spec, needs=Needs(everything=True)), catalog.table(spec)
        self.files = table.files if table else []
        """Those of its table."""

    def of_clips(self, clips: Iterable[int], copies: Path) -> list[list[Pair]]:
        """List each clip's pairs. Audio that is in no lasting file goes to the shard `copies`."""
        items = {clip: self.source.item(clip) for clip in clips}
        names = {clip: self._lasting_name(item) for clip, item in items.items()}
        if fleeting := {clip: items[clip] for clip, name in names.items() if not name}:
            names |= _copy(fleeting, copies)
        return [[*self._pairs(clip, item, names[clip])] for clip, item in items.items()]

    def _pairs(self, clip: int, item: Item, name: str) -> Iterator[Pair]:
        audio, where = item.audio, {"audio": name}
        if isinstance(audio, Excerpt) and (audio.start or audio.end is not None):
            where["start"] = repr(audio.start)
            where["end"] = "" if audio.end is None else repr(audio.end)
        if isinstance(audio, Excerpt) and audio.channel is not None:
            where["channel"] = str(audio.channel)
        for order, about, cells in self.source.source_rows(clip):
            labels, cells = about.labels, cells if self.files else {"id": item.id, **cells}
            label = labels[0] if len(labels) == 1 else json.dumps(labels, ensure_ascii=False)
            for caption in about.texts(self._prompts):
                own = {**where, "caption": caption, **({"label": label} if labels else {})}
                yield Pair(order, own, dict(cells))

    def _lasting_name(self, item: Item) -> str:
        """Say where a clip's audio is, unless that is in memory or a cache, or cannot be spelt."""
        audio = item.audio
        if not (isinstance(audio, Excerpt) and isinstance(audio.file, str)):
            return ""
        name = audio.file + (IN_SHARD + item.file_name if audio.place else "")
        is_found = audio.file.endswith(".tar") if audio.place else item.suffix in CLIP_SUFFIXES
        is_lasting = is_found and name.isprintable() and self._cache not in Path(audio.file).parents
        return name if is_lasting else ""


def write_pairs(path: Path, pairs: Callable[[], Iterable[tuple[Pair, Mapping[str, Any]]]]) -> None:
    """Write CSV or Parquet. `pairs` yields each with its results, and is gone through twice."""
    own, others, results = set[str](), dict[str, pa.DataType](), dict[str, pa.DataType]()
    for some in batched(pairs(), ROWS_AT_ONCE):
        own.update(name for pair, _ in some for name in pair.own)
        _widen(others, [pair.others for pair, _ in some])
        _widen(results, [found for _, found in some])
    first = [name for name in OWN if name in own]
    renamed = _names_of_others(first, [name for name in others if name not in results])
    types = dict.fromkeys(first, pa.string()) | {new: others[old] for old, new in renamed.items()}
    types |= results
    rows = (
        {**{new: pair.others.get(old) for old, new in renamed.items()}, **pair.own, **found}
        for pair, found in pairs()
    )
    if path.suffix.lower() == ".csv":
        cells = (
            [row[SCORE] if n == SCORE else as_text(row.get(n)) or "" for n in types] for row in rows
        )
        return write_csv(path, [*types], cells, SCORES)
    schema = pa.schema(types)
    with replacing(path, SCORES) as partial, ParquetWriter(partial, schema) as file:
        for batch in batched(rows, ROWS_AT_ONCE):
            columns = ([_typed(row.get(name), types[name]) for row in batch] for name in types)
            file.write_table(pa.table([*columns], schema=schema))


def _names_of_others(own: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """Put `source_` before each column that a reader would take for one of the `own`."""
    names = {name: f"source_{name}" if name in own else name for name in others}
    while True:
        layout = find_layout([*own, *names.values()], ReadingConfig())
        taken = [*layout.captions, *layout.labels, layout.start, layout.end, layout.duration]
        # Beside a YouTube id, a start is not taken for a place within the file.
        taken += [layout.id] * ("start" in own and not layout.start)
        if not (misread := [old for old, new in names.items() if new in taken]):
            return names
        names |= {old: f"source_{names[old]}" for old in misread}


def _widen(types: dict[str, pa.DataType], rows: Sequence[Mapping[str, Any]]) -> None:
    """Give each column a type that holds these rows too, which may have to be text."""
    for name in {name: None for row in rows for name in row}:
        try:
            found = [types.get(name, pa.null()), pa.array([row.get(name) for row in rows]).type]
            schemas = [pa.schema({name: one}) for one in found]
            types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except (pa.ArrowException, OverflowError, UnicodeError):
            types[name] = pa.string()
        # Parquet cannot hold an empty object.
        types[name] = pa.string() if "struct<>" in str(types[name]) else types[name]


def _typed(cell: Any, kind: pa.DataType) -> Any:
    return as_text(cell) if kind == pa.string() else cell


def _copy(items: Mapping[int, Item], shard: Path) -> dict[int, str]:
    """Write the clips' audio files to a shard, and return how a table names each."""
    names, members = {}, dict[object, str]()
    with writing_to(shard.parent), new_file(shard) as path, tarfile.open(path, "w") as archive:
        for clip, item in items.items():
            audio = item.audio
            file = (audio.file, audio.place) if isinstance(audio, Excerpt) else clip
            if file not in members:
                if isinstance(audio, Excerpt):
                    # The decoder goes by a file's content, so any suffix of audio will do.
                    suffix = item.suffix if item.suffix in CLIP_SUFFIXES else ".wav"
                    content = audio.content()
                else:
                    suffix, content = encode_losslessly(audio.waveform[:, None], audio.rate)
                member = tarfile.TarInfo(members.setdefault(file, f"{clip}{suffix}"))
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            names[clip] = f"{shard}{IN_SHARD}{members[file]}"
    return names
