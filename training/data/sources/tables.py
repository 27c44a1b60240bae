"""Convert a user's table into a clip table: read its rows, and find each one's audio."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from open_clap.errors import AudioError, InputError
from open_clap.io.cache import stamp
from open_clap.io.urls import redacted
from training.data.source import Needs, cell_text
from training.data.sources.cache import IndexCache, Watch, counted
from training.data.sources.columns import (
    EVENT_LABEL,
    SEGMENT_ID,
    TIMES,
    Condition,
    Names,
    TableLayout,
    find_layout,
    require_column,
)
from training.data.sources.finder import EmbeddedAudio, Finder
from training.data.sources.formats.cells import PROBLEM, Row
from training.data.sources.formats.rows import files_of, open_rows
from training.data.sources.formats.toolkits import KALDI_AUDIO, LHOTSE, Command
from training.data.sources.spec import id_in, local_or_remote
from training.data.table import ClipRow, ClipTable, Omitted, build_table
from training.settings.data import ReadingConfig

log = logging.getLogger(__name__)

# Stretches of one recording, and its captions, are rarely further apart than this many names.
NAMES_REMEMBERED = 1 << 16
ROWS_THAT_FIND_THE_ROOT = 100
VALUES_SHOWN = 20
AUDIOSET_FILES = ("class_labels_indices.csv", "ontology.json")
STRONG_NAMES, AUDIOSET_ID = "mid_to_display_name.tsv", r"\s*/[gmt]/\w+"
IDS = ("mid", "id", "index", "label")
NAMES = ("display_name", "name")
# Asking a server about more clips than this at every start would take too long.
MIN_REMOTE_CLIPS_KEPT = 1000


class TableFiles:
    """One or more files with the same kind of rows."""

    def __init__(
        self,
        files: Mapping[Path, Path | str],
        config: ReadingConfig,
        where: Sequence[str],
        needs: Needs,
    ) -> None:
        """Nothing is read yet. Each of the `files` comes with its folder, which may be a URL."""
        self._homes, self.files, self._config, self._where = files, [*files], config, where
        self._conditions, self._needs = [Condition.parse(text) for text in where], needs
        self._root = local_or_remote(config.audio_root) if config.audio_root else None

    def index(self, cache: IndexCache) -> ClipTable:
        roots = [self._root or home for home in self._homes.values()]
        inputs = [path for file in self.files for path in files_of(file)]
        key = "table", inputs, roots, self._config, [*self._where], self._needs
        copies = cache.entry(key, [*map(stamp, inputs)]) / "clips.audio"

        def build(watch: Watch) -> ClipTable:
            for path in inputs:
                watch(path)
            table = self._build(cache, watch, copies, by_id=False)
            # The paths may be those of another machine, or name the members of shards.
            if not len(table) and self._root:
                joined = self._build(cache, watch, copies, by_id=True)
                table = joined if len(joined) or joined.omissions().bad else table
            self._require_most_present(table)
            return table

        is_remote = any(isinstance(root, str) for root in roots)
        return cache.index(
            key, build, 0 if copies.exists() else MIN_REMOTE_CLIPS_KEPT if is_remote else None
        )

    def ids(self) -> set[str] | None:
        """Every id that the rows' audio may have; None for a table that gives paths."""
        ids: set[str] = set()
        for file in self.files:
            for layout, _, _, row in self._rows(file):
                names = layout.names(row)
                if names.are_paths or isinstance(
                    row.get(layout.audio or ""), dict | bytes | Command
                ):
                    return None
                ids.update(map(id_in, names.options))
        return ids - {""}

    def values(self, column: str) -> set[str]:
        """What the selected rows have in a column, spelt as a condition would select it."""
        condition = Condition(column.strip().lower())
        rows = (row for file in self.files for *_, row in self._rows(file, condition.column))
        return {value for row in rows for value in condition.values_in(row)}

    def _build(self, cache: IndexCache, watch: Watch, copies: Path, by_id: bool) -> ClipTable:
        with ExitStack() as stack:
            embedded = EmbeddedAudio(copies, stack, self._config.run_commands, cache.timeout)
            # Label tracks are a table for each recording, and share their folder.
            finder = lru_cache(None)(lambda root: Finder(root, cache, watch))
            found = chain.from_iterable(
                self._entries(file, cache, watch, embedded, finder, by_id) for file in self.files
            )
            count = stack.enter_context(counted(None, self.files[0], "rows")).update
            table = build_table(found, self._needs.columns, count)
        if embedded.used:
            watch(copies)
            cache.entries.note_added(copies.stat().st_size)
        return table

    def _entries(
        self,
        file: Path,
        cache: IndexCache,
        watch: Watch,
        embedded: EmbeddedAudio,
        finder: Callable[[Path | str], Finder],
        by_id: bool,
    ) -> Iterator[tuple]:
        """Yield each row for `build_table`. This loop is what the index of a large table costs."""
        rows = self._rows(file)
        if not (first := list(islice(rows, ROWS_THAT_FIND_THE_ROOT))):
            return
        layout = first[0][0]
        root = self._root or _root_of(file, self._homes[file], layout, [row for *_, row in first])
        find = _finding(finder(root), layout, by_id)
        label_names = self._label_names(file, layout, first[0][-1], root, cache, watch)
        audio_column = layout.audio or ""
        has_audio = self._needs.audio or layout.audio or layout.template or self._root
        says_events = EVENT_LABEL in layout.labels or (self._needs.events and layout.event_times)
        if layout.ignored_start and not (by_id or says_events):
            log.warning(
                f"{file} has the column {layout.ignored_start}, but each clip is a whole file. If "
                "they are stretches, give --start-column and --end-column; else --start-column ''"
            )
        for layout, unit, number, row in chain(first, rows):
            try:
                if PROBLEM in row:
                    raise AudioError(row[PROBLEM])
                if not (meaning := layout.read(row, label_names)):
                    continue
                start, end, captions, labels, events, cells = meaning
                cell, audio = row.get(audio_column), None
                if not has_audio:
                    audio = ClipRow(str(number), str(file), 0, number, file.name)
                elif not isinstance(cell, str):
                    audio = embedded.add(cell, f"{file}, {unit} {number}")
                if not (audio := audio or find(row)):
                    name = redacted(min(layout.names(row).options, key=len).strip())
                    yield Omitted(f"{file}, {unit} {number}: {name} is absent", lost=0)
                    continue
                name, path, size, offset, member, _, _, _, _, front_end, _, _ = audio
                name = (layout.id and id_in(layout.id_of(row))) or name
                yield (
                    name,
                    path,
                    size,
                    offset,
                    member,
                    start,
                    end,
                    captions,
                    labels,
                    front_end,
                    events,
                    cells,
                )
            except AudioError as error:
                yield Omitted(f"{file}, {unit} {number}: {error}")

    def _rows(self, file: Path, *needed: str) -> Iterator[tuple[TableLayout, str, int, Row]]:
        """Yield each selected row, after the layout, what its number counts, and that number."""
        config, conditions = self._config, self._conditions
        with open_rows(file, self._is_header, config.columns, config.sheet) as (
            columns,
            rows,
            unit,
        ):
            if not columns:
                raise InputError(f"the table {file} is empty")
            try:
                layout = find_layout(columns, config, self._needs)
                for name in (*needed, *(condition.column for condition in self._conditions)):
                    require_column(name, columns, "selecting rows")
            except InputError as error:
                raise InputError(f"{file} {error}") from error
            selected, seen, width = False, set[str](), len(columns)
            for number, row in rows:
                # In JSON, the first stretch may come after thousands of whole files.
                if len(columns) != width:
                    wider, width = find_layout(columns, config, self._needs), len(columns)
                    layout = replace(layout, **{x: getattr(wider, x) for x in (*TIMES, "others")})
                try:
                    is_wanted = not conditions or all(one.holds(row) for one in conditions)
                except ValueError as error:
                    raise InputError(f"{file}, {unit} {number}: {error}") from None
                if is_wanted:
                    selected = True
                    yield layout, unit, number, row
                elif not selected and len(seen) < VALUES_SHOWN:
                    seen |= {f"{c.column}={v}" for c in self._conditions for v in c.values_in(row)}
        if not selected and len(self.files) == 1:
            reason = f" with {' and '.join(self._where)}; it has {', '.join(sorted(seen))}"
            raise InputError(f"{file} has no row{reason if seen else ''}")

    def _is_header(self, columns: Sequence[str]) -> bool:
        with suppress(InputError):
            return bool(find_layout(columns, self._config, self._needs._replace(columns=())))
        return False

    def _label_names(
        self,
        file: Path,
        layout: TableLayout,
        row: Row,
        root: Path | str,
        cache: IndexCache,
        watch: Watch,
    ) -> dict[str, str]:
        has_ids = any(re.match(AUDIOSET_ID, label) for label in layout.labels_of(row))
        if self._config.label_names:
            path = cache.local(self._config.label_names)
        elif "positive_labels" in layout.labels:
            path = find_audioset_names(file, Path(root))
        elif layout.id == SEGMENT_ID and has_ids:
            path = find_audioset_names(file, Path(root), (STRONG_NAMES, *AUDIOSET_FILES))
        else:
            return {}
        watch(path)
        return read_label_names(path)

    def _require_most_present(self, table: ClipTable) -> None:
        omissions = table.omissions()
        missing, allowed = omissions.missing, self._config.allow_missing and len(table)
        if missing > len(table) and not allowed:
            root = redacted(str(self._root or self._homes[self.files[0]]))
            raise InputError(
                f"{missing} of the {missing + len(table)} audio files of a table are not under "
                f"{root} ({omissions.absent[0]}); --audio-root says where they are"
                + (", and --allow-missing goes on without them" if len(table) else "")
            )


def _root_of(file: Path, home: Path | str, layout: TableLayout, rows: list[Row]) -> Path | str:
    """Find where a table's relative paths start: in its folder, unless a toolkit wrote them.

    Those count from where its recipe was run, which is above the manifest or else here.
    """
    by_toolkit = file.name == KALDI_AUDIO or layout.audio == "audio_filepath" or LHOTSE in rows[0]
    if isinstance(home, str) or not by_toolkit:
        return home
    names = [layout.names(row).options[0] for row in rows]
    folders = [home, *home.parents, Path.cwd()]
    return max(folders, key=lambda one: sum(stamp(one / name) is not None for name in names))


def _finding(finder: Finder, layout: TableLayout, by_id: bool) -> Callable[[Row], ClipRow | None]:
    """Make the function that finds a row's audio. A path that comes again is not looked up."""

    def find(names: Names) -> ClipRow | None:
        if not names.options[0].strip():
            raise AudioError("names no audio")
        if names.are_paths and not by_id:
            return finder.by_path(names.options[0])
        return next(filter(None, map(finder.by_id, names.options)), None)

    column = "" if layout.template else layout.audio or ""
    at_path = lru_cache(NAMES_REMEMBERED)(lambda path: find(layout.names({column: path})))

    def find_in(row: Row) -> ClipRow | None:
        cell = row.get(column) if column else None
        # One with no dot may be a placeholder, which leaves it to the row's id.
        return at_path(cell) if isinstance(cell, str) and "." in cell else find(layout.names(row))

    return find_in


def find_audioset_names(table: Path, root: Path, names: Sequence[str] = AUDIOSET_FILES) -> Path:
    for path in (folder / name for folder in (table.parent, root) for name in names):
        if path.is_file():
            return path
    raise InputError(f"{table} has label ids: put {names[0]} beside it, or give --label-names")


def read_label_names(path: Path) -> dict[str, str]:
    header = "mid,display_name" if path.name.endswith(STRONG_NAMES) else None
    with open_rows(path, _is_header, header) as (columns, rows, _):
        if not _is_header(columns):
            raise InputError(
                f"{path} needs a column named one of {', '.join(IDS)}, and one named "
                f"{' or '.join(NAMES)}; its columns are {', '.join(columns)}"
            )
        name = next(name for name in NAMES if name in columns)
        names = {
            # pandas writes the id 1 as `1.0` once its column has a gap.
            spelling: cell_text(row.get(name)).strip()
            for _, row in rows
            for given in (cell_text(row[column]).strip() for column in IDS if column in row)
            for spelling in (given, re.sub(r"^(\d+)\.0+$", r"\1", given))
        }
    if not (names := {key: name for key, name in names.items() if name}):
        raise InputError(f"{path} names no label")
    return names


def _is_header(columns: Sequence[str]) -> bool:
    return any(name in columns for name in IDS) and any(name in columns for name in NAMES)
