"""A table whose rows give audio, and captions, labels or both. Rows with one audio are one clip."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from open_clap.errors import AudioError, InputError
from training.data.source import Annotations
from training.data.sources.cache import IndexCache, Watch, counted, stamp
from training.data.sources.index import Entry, Index, Omitted, build_index
from training.data.sources.locations import id_in
from training.data.tables.embedded import Embedded
from training.data.tables.finder import Finder
from training.data.tables.layout import Names, TableLayout, find_layout, require_column
from training.data.tables.rows import Row, cell_text, cell_texts, open_rows
from training.settings.data import ReadingConfig

VALUES_SHOWN = 20
AUDIOSET_FILES = ("class_labels_indices.csv", "ontology.json")
IDS = ("mid", "id", "index", "label")
NAMES = ("display_name", "name")


class Table:
    """One or more files with the same kind of rows."""

    def __init__(
        self, files: Sequence[Path], config: ReadingConfig, where: Sequence[str], column: str = ""
    ) -> None:
        """With a `column`, the index has each row's cell there in place of its labels."""
        self._column = column.strip().lower()
        self._files, self._config, self._where = files, config, where
        self._conditions = [Condition.parse(text) for text in where]
        root = config.audio_root
        self._root = Path(root).expanduser().absolute() if root else None

    def index(self, cache: IndexCache) -> Index:
        key = ["table", self._files, self._root, asdict(self._config), self._where]
        key += [self._column] if self._column else []
        copies = cache.path([key, [*map(stamp, self._files)]], ".audio")

        def build(watch: Watch) -> Index:
            index = self._build(cache, watch, copies, by_id=False)
            # The paths may be those of another machine, or name the members of shards.
            if not index.clips and self._root:
                joined = self._build(cache, watch, copies, by_id=True)
                index = joined if joined.clips or joined.omissions().bad else index
            self._require_most_present(index)
            return index

        return cache.index(key, build, exact=copies.exists())

    def with_column(self, column: str) -> "Table":
        return Table(self._files, self._config, self._where, column)

    def ids(self) -> set[str] | None:
        """Every id that the rows' audio may have; None for a table that gives paths."""
        ids: set[str] = set()
        for file in self._files:
            for layout, _, row in self._rows(file):
                names = layout.names(row)
                if names.are_paths or isinstance(row.get(layout.audio or ""), dict | bytes):
                    return None
                ids.update(map(id_in, names.options))
        return ids - {""}

    def values(self, column: str) -> set[str]:
        """What the selected rows have in a column, spelt as a condition would select it."""
        condition = Condition(column.strip().lower(), frozenset(), negated=True)
        rows = (row for file in self._files for _, _, row in self._rows(file, condition.column))
        return {value for row in rows for value in condition.values_in(row)}

    def _build(self, cache: IndexCache, watch: Watch, copies: Path, by_id: bool) -> Index:
        with ExitStack() as stack:
            embedded = Embedded(copies, stack)
            for file in self._files:
                watch(file)
            found = (
                one for f in self._files for one in self._entries(f, cache, watch, embedded, by_id)
            )
            index = build_index(counted(found, self._files[0], "rows"))
        if embedded.used:
            watch(copies)
        return index

    def _entries(
        self, file: Path, cache: IndexCache, watch: Watch, embedded: Embedded, by_id: bool
    ) -> Iterator[Entry | Omitted]:
        finder = Finder(self._root or file.parent, cache, watch)
        label_names: dict[str, str] | None = None
        for layout, where, row in self._rows(file):
            if label_names is None:
                label_names = self._label_names(file, layout, finder.root, watch)
            try:
                labels = [_named(label, label_names) for label in layout.labels_of(row)]
                texts = Annotations.checked(layout.captions_of(row), labels)
                (start, end), names = layout.stretch(row), layout.names(row)
                audio = embedded.add(row.get(layout.audio or ""), where)
                if audio := audio or _find(finder, names, by_id):
                    name = id_in(layout.id_of(row)) or audio.id
                    place = (*audio[1:5], start, end)
                    kept = [cell_text(row.get(self._column))] if self._column else texts.labels
                    yield Entry(name, *place, texts.captions, kept, audio.front_end)
                else:
                    yield Omitted(
                        f"{where}: {min(names.options, key=len).strip()} is absent", lost=0
                    )
            except AudioError as error:
                yield Omitted(f"{where}: {error}")

    def _rows(self, file: Path, *needed: str) -> Iterator[tuple[TableLayout, str, Row]]:
        """Each selected row, after the layout and its place."""
        with open_rows(file, self._is_header, self._config.columns) as (columns, rows, unit):
            if not columns:
                raise InputError(f"the table {file} is empty")
            try:
                layout = find_layout(columns, self._config)
                for name in (*needed, *(condition.column for condition in self._conditions)):
                    require_column(name, columns, "selecting rows")
                if self._column:
                    require_column(self._column, columns, "a loss term")
            except InputError as error:
                raise InputError(f"{file} {error}") from error
            selected, seen = False, set[str]()
            for number, row in rows:
                if all(condition.holds(row) for condition in self._conditions):
                    selected = True
                    yield layout, f"{file}, {unit} {number}", row
                elif not selected and len(seen) < VALUES_SHOWN:
                    seen |= {f"{c.column}={v}" for c in self._conditions for v in c.values_in(row)}
        if not selected and len(self._files) == 1:
            reason = f" with {' and '.join(self._where)}; it has {', '.join(sorted(seen))}"
            raise InputError(f"{file} has no row{reason if seen else ''}")

    def _is_header(self, columns: Sequence[str]) -> bool:
        with suppress(InputError):
            return bool(find_layout(columns, self._config))
        return False

    def _label_names(
        self, file: Path, layout: TableLayout, root: Path, watch: Watch
    ) -> dict[str, str]:
        if self._config.label_names:
            path = Path(self._config.label_names).expanduser().absolute()
        elif "positive_labels" in layout.labels:
            path = find_audioset_names(file, root)
        else:
            return {}
        watch(path)
        return read_label_names(path)

    def _require_most_present(self, index: Index) -> None:
        absent = index.omissions().absent
        # Rows, not clips, are absent: each clip may have five.
        missing = len({reason.partition(": ")[2] for reason in absent})
        if missing > index.clips:
            raise InputError(
                f"{missing} of the {missing + index.clips} audio files of a table are not under "
                f"{self._root or self._files[0].parent} ({absent[0]}); --audio-root says where "
                "they are"
            )


def _find(finder: Finder, names: Names, by_id: bool) -> Entry | None:
    if not names.options[0].strip():
        raise AudioError("names no audio")
    if names.are_paths and not by_id:
        return finder.by_path(names.options[0])
    return next(filter(None, map(finder.by_id, names.options)), None)


def _named(label: str, names: dict[str, str]) -> str:
    if not names or not (label := label.strip()):
        return label
    if label not in names:
        raise AudioError(f"has the label {label}, which has no name")
    return names[label]


@dataclass(frozen=True)
class Condition:
    column: str
    values: frozenset[str]
    negated: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (parts := re.fullmatch(r"(.+?)(!?)==?(.*)", text)):
            raise InputError(f"select rows by COLUMN=A,B or COLUMN!=A,B, got {text!r}")
        values = frozenset(map(_plain, parts[3].split(",")))
        return cls(parts[1].strip().lower(), values, bool(parts[2]))

    def holds(self, row: Row) -> bool:
        return self.values.isdisjoint(self.values_in(row)) == self.negated

    def values_in(self, row: Row) -> list[str]:
        return [*map(_plain, cell_texts(row.get(self.column)) or [""])]


def _plain(value: str) -> str:
    """Spell a cell in the one way that conditions compare.

    pandas writes the fold 1 as `1.0` once its column has a gap, and Excel `True` as `TRUE`.
    """
    return re.sub(r"^(-?\d+)\.0+$", r"\1", value.strip().casefold())


def find_audioset_names(table: Path, root: Path) -> Path:
    for path in (folder / name for folder in (table.parent, root) for name in AUDIOSET_FILES):
        if path.is_file():
            return path
    raise InputError(
        f"{table} has label ids: put {AUDIOSET_FILES[0]} beside it, or give --label-names"
    )


def read_label_names(path: Path) -> dict[str, str]:
    with open_rows(path, _is_header) as (columns, rows, _):
        if not _is_header(columns):
            raise InputError(
                f"{path} needs a column named one of {', '.join(IDS)}, and one named "
                f"{' or '.join(NAMES)}; its columns are {', '.join(columns)}"
            )
        name = next(name for name in NAMES if name in columns)
        return {
            cell_text(row[column]).strip(): cell_text(row.get(name))
            for _, row in rows
            for column in IDS
            if column in row
        }


def _is_header(columns: Sequence[str]) -> bool:
    return any(name in columns for name in IDS) and any(name in columns for name in NAMES)
