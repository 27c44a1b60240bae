"""Convert a user's table into a clip table: read its rows, and find each one's audio."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import numpy as np

from open_clap.audio.excerpt import Excerpt
from open_clap.audio.frames import Header
from open_clap.errors import AudioError, InputError
from open_clap.io.cache import stamp
from open_clap.io.urls import is_url, redacted
from training.data.source import Needs, Reading, cell_text
from training.data.sources.cache import IndexCache, Watch, counted
from training.data.sources.columns import (
    SEGMENT_ID,
    TIMES,
    YOUTUBE_ID,
    Names,
    TableLayout,
    find_layout,
    require_column,
)
from training.data.sources.evidence import (
    AUDIOSET_ID,
    are_flags,
    captions_of,
    labels_of,
    require_same_clips,
)
from training.data.sources.finder import EmbeddedAudio, Finder, Origins
from training.data.sources.formats.cells import CHANNEL, ORIGIN, PROBLEM, SCORE, Row
from training.data.sources.formats.conditions import Condition
from training.data.sources.formats.label_names import (
    AUDIOSET_FILES,
    STRONG_NAMES,
    find_audioset_names,
    list_names_files,
    read_label_names,
)
from training.data.sources.formats.rows import files_of, open_rows
from training.data.sources.formats.toolkits import KALDI_AUDIO, LHOTSE, MADE_FROM, Command
from training.data.sources.inference import ROWS_SAMPLED, Durations, Sample, as_flags, header_of
from training.data.sources.metadata import metadata_roles
from training.data.sources.remote import in_threads
from training.data.sources.spec import id_in, local_or_remote
from training.data.table import ClipRow, ClipTable, Omitted, build_table, excerpt_of
from training.settings.data import ReadingConfig

# Stretches of one recording, and its captions, are rarely further apart than this many names.
NAMES_REMEMBERED = 1 << 16
ROWS_THAT_FIND_THE_ROOT = 100
VALUES_SHOWN = 20
# A column of 0 and 1 with such a name does not say what is heard.
NO_CLASS = r"(labels?|class|category|tags?|target|y|truth|present|presence)([ _]?(id|idx|index))?"
YOUTUBE_FILE = r"[/ ]Y[\w-]{11}(_[\d.]+)*(\.\w+)? is absent$"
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
        found_in: Path | None = None,
    ) -> None:
        """Nothing is read yet. Each of the `files` comes with its folder, which may be a URL.

        Args:
            found_in: the folder that they stand for, anywhere in which their audio may lie.
        """
        self._homes, self.files, self._config, self._where = files, [*files], config, where
        self._conditions, self._needs = [Condition.parse(text) for text in where], needs
        self._root = local_or_remote(config.audio_root) if config.audio_root else None
        self._found_in, self._selected = found_in, {one.column for one in self._conditions}
        self._header = lru_cache(ROWS_SAMPLED)(header_of)
        self._layout: TableLayout | None = None
        """Of the last build's first file, as its rows completed it."""
        self._reading = Reading()

    def index(self, cache: IndexCache) -> ClipTable:
        roots = [self._root or home for home in self._homes.values()]
        inputs = [path for file in self.files for path in files_of(file)]
        key = "table", inputs, roots, self._config, [*self._where], self._needs, self._found_in
        copies = cache.entry(key, [*map(stamp, inputs)]) / "clips.audio"

        def build(watch: Watch) -> ClipTable:
            for path in inputs:
                watch(path)
            read = partial(self._build, cache, watch, copies)
            table = read(by_id := False)
            # The paths may be those of another machine, or name the members of shards.
            if not len(table) and (self._root or self._found_in):
                joined = read(by_id := True)
                table = joined if len(joined) or joined.omissions().bad else table
            self._require_most_present(table)
            if (layout := self._layout) and len(table):
                if self._is_one_class(layout, table):
                    table = read(by_id, as_flags(layout, self._config))
                with _naming(self.files[0]):
                    require_same_clips(table, layout, self._config, self._selected)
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
        rows = (row for file in self.files for row in self._rows(file, condition.column))
        cells = (layout.with_name_cells(row) for layout, *_, row in rows)
        return {value for row in cells for value in condition.values_in(row)}

    def first_rows(self) -> list[tuple[TableLayout, Row]]:
        return [(one[0], one[-1]) for one in islice(self._rows(self.files[0]), ROWS_SAMPLED)]

    def _build(
        self,
        cache: IndexCache,
        watch: Watch,
        copies: Path,
        by_id: bool,
        changes: Mapping[str, Any] | None = None,
    ) -> ClipTable:
        """Read all rows, with any `changes` to the layout that the first ones give."""
        self._layout, self._reading = None, Reading()
        with ExitStack() as stack:
            embedded = EmbeddedAudio(copies, stack, self._config.run_commands, cache.timeout)
            # Label tracks are a table for each recording, and share their folder.
            finder = lru_cache(None)(lambda root: Finder(root, cache, watch))
            found = chain.from_iterable(
                self._entries(file, cache, watch, embedded, finder, by_id, {**(changes or {})})
                for file in self.files
            )
            count = stack.enter_context(counted(None, self.files[0], "rows")).update
            table = build_table(found, self._needs.columns, count)
        if embedded.used:
            watch(copies)
            cache.entries.note_added(copies.stat().st_size)
        absent = [one.reason for one in table.omitted if not one.lost]
        if absent and all(re.search(YOUTUBE_FILE, reason) for reason in absent):
            self._reading = replace(self._reading, from_youtube=True)
        return replace(table, reading=self._reading)

    def _entries(
        self,
        file: Path,
        cache: IndexCache,
        watch: Watch,
        embedded: EmbeddedAudio,
        finder: Callable[[Path | str], Finder],
        by_id: bool,
        changes: dict[str, Any],
    ) -> Iterator[tuple]:
        """Yield each row for `build_table`. This loop is what the index of a large table costs."""
        rows, config = self._rows(file), self._config
        if not (first := list(islice(rows, ROWS_THAT_FIND_THE_ROOT))):
            return
        given, top = first[0][0], first[0][-1]
        audio_column = given.audio or ""
        root = self._root or _root_of(file, self._homes[file], given, [row for *_, row in first])
        root = self._root or (by_id and self._found_in) or root
        origins = self._origins if ORIGIN in top and not config.literal_reading else None
        find, at_path = _finding(finder(root), given, by_id, origins)
        is_remote = isinstance(root, str) or is_url(cell_text(top.get(audio_column)).strip())
        if is_remote and not by_id:
            rows = _fetched_ahead(chain(first, rows), find)
            first = [*islice(rows, len(first))]
        # Rows that hold their audio are too large to keep more of.
        if isinstance(top.get(audio_column, ""), str):
            first += islice(rows, ROWS_SAMPLED - len(first))
        sample = [row for *_, row in first]
        is_inferred = not config.literal_reading and SCORE not in top
        if not config.literal_reading:
            header = partial(self._header_in, audio_column, find)
            with _naming(file):
                changes = Sample(sample, config, self._selected, header).complete(given) | changes
        layout = replace(given, **changes)
        names_file, label_names = self._label_names(file, layout, sample, root, cache, watch)
        has_audio = self._needs.audio or layout.audio or layout.template or self._root
        length_column = _length_column(layout, config) if is_inferred else None
        durations = Durations(self._header)
        self._note(layout, top, names_file, length_column)
        self._layout = self._layout or (layout if is_inferred else None)
        for latest, unit, number, row in chain(first, rows):
            if latest is not given:
                given, layout = latest, replace(latest, **changes)
            try:
                if PROBLEM in row:
                    raise AudioError(row[PROBLEM])
                if not (meaning := layout.read(row, label_names)):
                    continue
                start, end, captions, labels, events, channel, cells = meaning
                cell, audio = row.get(audio_column), None
                if not has_audio:
                    audio = ClipRow(str(number), str(file), 0, number, file.name)
                elif not isinstance(cell, str):
                    audio = embedded.add(cell, f"{file}, {unit} {number}")
                elif at_path and "." in cell:
                    audio = at_path(cell)
                if not (audio := audio or find(row)):
                    if not (origins and origins.is_passed_over(row[ORIGIN])):
                        name = redacted(min(layout.names(row).options, key=len).strip())
                        yield Omitted(f"{file}, {unit} {number}: {name} is absent", lost=0)
                    continue
                name, path, size, offset, member = audio[:5]
                name = (layout.id and id_in(layout.id_of(row))) or name
                if length_column and end is None and not start:
                    end = durations.end_of(audio, layout, row, length_column)
                if channel == 0 and self._header(excerpt_of(audio)).channels == 1:
                    channel = None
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
                    audio.front_end,
                    events,
                    channel,
                    cells,
                )
            except AudioError as error:
                yield Omitted(f"{file}, {unit} {number}: {error}")

    def _header_in(
        self, column: str, find: Callable[[Row], ClipRow | None], row: Row
    ) -> Header | None:
        """Read the header of a row's audio, if that is there and takes no command to make."""
        cell = row.get(column)
        if isinstance(cell, dict) and cell.get("array") is not None:
            with suppress(ArithmeticError, TypeError, ValueError):
                rate, samples = float(cell["sampling_rate"]), max(np.shape(cell["array"]))
                return Header(int(rate), 1, samples / rate, True)
        if isinstance(content := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
            return header_of(Excerpt.of(content))
        audio = None if isinstance(cell, Command) else find(row)
        return audio and self._header(excerpt_of(audio))

    @cached_property
    def _origins(self) -> Origins:
        rows = (row for file in self.files for *_, row in self._rows(file))
        return Origins({row[ORIGIN] for row in rows if ORIGIN in row}, self._root)

    def _note(
        self, layout: TableLayout, row: Row, names_file: Path | None, length_column: str | None
    ) -> None:
        """Add to the `Reading` how one of the files is read."""
        roles = {name: role for name, role in layout.roles().items() if name != CHANNEL}
        for added, own in row.get(MADE_FROM, {}).items():
            roles |= dict.fromkeys(own, roles[added]) if added in roles else {}
        notes = [f"names of labels from {names_file.name}"] if names_file else []
        notes += [f"{name!r} in units of {unit:g} s" for name, unit in layout.units.items()]
        notes += ["channels counted from 1"] * layout.first_channel
        if layout.presence or layout.label_form in ("flags", "vector"):
            notes.append("rows with no label that is heard are left out")
        roles |= {length_column: "duration"} if length_column else {}
        roles = metadata_roles(self._config) | roles
        earlier = self._reading
        self._reading = Reading(
            earlier.columns | roles,
            notes=[*dict.fromkeys([*earlier.notes, *notes])],
            from_youtube=layout.id in (*YOUTUBE_ID, SEGMENT_ID),
        )

    def _is_one_class(self, layout: TableLayout, table: ClipTable) -> bool:
        """Whether the one column of labels has only 0 and 1, and so its name is the label."""
        if len(layout.labels) != 1 or layout.label_form != "text" or not self._needs.words:
            return False
        is_class = not re.fullmatch(NO_CLASS, layout.labels[0])
        return is_class and are_flags(labels_of(table)) and not captions_of(table)

    def _rows(self, file: Path, *needed: str) -> Iterator[tuple[TableLayout, str, int, Row]]:
        """Yield each selected row, after the layout, what its number counts, and that number."""
        config, conditions = self._config, self._conditions
        how = config.columns, config.sheet, config.literal_reading
        with open_rows(file, self._is_header, *how) as (columns, rows, unit):
            if not columns:
                raise InputError(f"the table {file} is empty")
            with _naming(file):
                layout = find_layout(columns, config, self._needs)
                for name in (*needed, *(condition.column for condition in self._conditions)):
                    if name not in config.name_columns:
                        require_column(name, columns, "selecting rows")
            selected, seen, width = False, set[str](), len(columns)
            for number, row in rows:
                # In JSON, the first stretch may come after thousands of whole files.
                if len(columns) != width:
                    wider, width = find_layout(columns, config, self._needs), len(columns)
                    layout = replace(layout, **{x: getattr(wider, x) for x in (*TIMES, "others")})
                cells = layout.with_name_cells(row) if conditions else row
                try:
                    is_wanted = not conditions or all(one.holds(cells) for one in conditions)
                except ValueError as error:
                    raise InputError(f"{file}, {unit} {number}: {error}") from None
                if is_wanted:
                    selected = True
                    yield layout, unit, number, row
                elif not selected and len(seen) < VALUES_SHOWN:
                    seen |= {f"{c.column}={v}" for c in conditions for v in c.values_in(cells)}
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
        rows: Sequence[Row],
        root: Path | str,
        cache: IndexCache,
        watch: Watch,
    ) -> tuple[Path | None, dict[str, str]]:
        """Find the file that names the labels, if they are ids, and read it."""
        if given := self._config.label_names:
            watch(path := cache.local(given))
            return path, read_label_names(path)
        labels: set[str] = set()
        for row in rows:
            with suppress(AudioError):
                labels |= {label.strip() for label in layout.labels_of(row)} - {""}
        are_audiosets = any(re.match(AUDIOSET_ID, label) for label in labels)
        known = (STRONG_NAMES, *AUDIOSET_FILES) if layout.id == SEGMENT_ID else AUDIOSET_FILES
        folders = [file.parent, Path(root), *filter(None, [self._found_in])]
        if "positive_labels" in layout.labels or (layout.id == SEGMENT_ID and are_audiosets):
            watch(path := find_audioset_names(file, Path(root), known))
            return path, read_label_names(path)
        are_ids = all(re.fullmatch(r"\S*\d\S*", label) for label in labels) and not layout.captions
        is_plain = self._config.literal_reading or ORIGIN in rows[0] or layout.label_form == "flags"
        if is_plain or not labels or not (are_audiosets or are_ids):
            return None, {}
        found = {}
        for path in list_names_files(dict.fromkeys(folders), self.files):
            with suppress(InputError):
                watch(path)
                if {*labels} <= (names := read_label_names(path)).keys():
                    found[tuple(names[label] for label in sorted(labels))] = path, names
        found.pop(tuple(sorted(labels)), None)
        # The names may be put there later.
        for folder in () if found or not self._needs.words else folders:
            watch(folder)
        if len(found) > 1:
            one, other = [path for path, _ in found.values()][:2]
            raise InputError(
                f"{one} and {other} both name the labels of {file}: give --label-names"
            )
        return next(iter(found.values()), (None, {}))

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


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file} {error}") from error


def _length_column(layout: TableLayout, config: ReadingConfig) -> str | None:
    """Name the column that says how much of its file a row with no start is, as NeMo's does."""
    if config.duration_column is not None or "" in (config.start_column, config.end_column):
        return layout.duration if config.duration_column else None
    return "duration" if layout.audio == "audio_filepath" and "duration" in layout.others else None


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


def _finding(
    finder: Finder, layout: TableLayout, by_id: bool, origins: Origins | None
) -> tuple[Callable[[Row], ClipRow | None], Callable[[str], ClipRow | None] | None]:
    """Make the function that finds a row's audio, and any quicker one for its path alone.

    A path that comes again is not looked up.
    """

    def find(names: Names) -> ClipRow | None:
        if not names.options[0].strip():
            raise AudioError("names no audio")
        if names.are_paths and not by_id:
            return finder.by_path(names.options[0])
        return next(filter(None, map(finder.by_id, names.options)), None)

    column = "" if layout.template else layout.audio or ""
    if origins and not (column or layout.template):
        near = lru_cache(NAMES_REMEMBERED)(partial(origins.find, finder))
        return lambda row: near(layout.id_of(row), row[ORIGIN]), None
    at_path = lru_cache(NAMES_REMEMBERED)(lambda path: find(layout.names({column: path})))

    def find_in(row: Row) -> ClipRow | None:
        cell = row.get(column) if column else None
        # One with no dot may be a placeholder, which leaves it to the row's id.
        return at_path(cell) if isinstance(cell, str) and "." in cell else find(layout.names(row))

    return find_in, at_path if column else None


def _fetched_ahead(rows: Iterator[Any], find: Callable[[Row], object]) -> Iterator[Any]:
    """Download the audio of the next rows side by side. A failure is met again in its turn."""
    behind, ahead = tee(rows)
    for row, found in zip(behind, in_threads(find, (one[-1] for one in ahead)), strict=True):
        found.exception()
        yield row
