"""A folder of clips: beside their captions, in a subfolder for each label, or with tables."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, islice, product
from pathlib import Path
from typing import TypeVar

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import AudioError, InputError
from open_clap.io.cache import stamp_of_files
from open_clap.io.folders import walk
from open_clap.io.formats import parse_json
from training.data.source import Needs, Reading, cell_texts, split_suffix, tidy_texts
from training.data.sources.cache import IndexCache, Watch, counted
from training.data.sources.columns import TableLayout
from training.data.sources.evidence import find_splits, mostly
from training.data.sources.formats.cells import SCORE, Row
from training.data.sources.formats.rows import TABLE_SUFFIXES, open_rows, table_suffix
from training.data.sources.formats.text import open_text
from training.data.sources.formats.toolkits import KALDI_AUDIO, is_label_file
from training.data.sources.inference import ROWS_SAMPLED, header_of
from training.data.sources.metadata import makes_texts, metadata_roles, name_label
from training.data.sources.sidecars import (
    MAX_SIDECAR_BYTES,
    SIDECAR_SUFFIXES,
    TextChoice,
    clip_suffixes,
    describe,
    key_and_suffix,
)
from training.data.sources.spec import CLIP_SUFFIXES, RARER_SUFFIXES, id_in
from training.data.sources.tables import TableFiles
from training.data.table import ClipRow, ClipTable, Omitted, TableSource, build_table
from training.settings.data import ReadingConfig

# What Hugging Face and Kaldi call the table in a folder of audio.
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", KALDI_AUDIO)
# Of Hugging Face's `save_to_disk`: the list of a data set's files, and that of several's splits.
SAVED_FILES, SAVED_SPLITS = "state.json", "dataset_dict.json"
FOLDER_COLUMN, SPLIT_COLUMN = "folder", "split"
SPLIT = r"(?i)train(ing)?|test(ing)?|val(id|idation)?|dev(elopment)?|eval(uation)?"
PART = r"(?i)(fold|part|shard|batch|chunk|split|dis[ck]|cd|vol(ume)?)[ _-]?\d+"
WRAPPERS = ("audio", "clips", "data", "sounds", "wav", "wavs")
# These name the clips, and say nothing of what is heard.
CREDITS = (
    r"(?i)readme|licen[cs]e|attribution|credit|copyright|checksum|md5|sha\d|\.(m3u8?|log|html|py)$"
)
# A caption may begin like a label track that has spaces for its tabs.
SPACED = r" *[\d.,]+ +[\d.,]"
FILES_LOOKED_AT, FILES_PLACED, SUFFIX_TRIED, BYTES_SNIFFED = 100, 10_000, 5, 512
T = TypeVar("T")

Found = tuple[str, dict[str, str]]
"""A clip's path, and those of its sidecars by suffix."""
Labels = dict[str, tuple[str, ...]]
"""By each clip's id and file name, the labels that its subfolders give."""


class Folder:
    """Finds what describes a folder's clips. Its files are listed once, and only if need be."""

    def __init__(self, root: Path, config: ReadingConfig, needs: Needs) -> None:
        self._root, self._config, self._needs = root, config, needs
        self._by_subfolder = FOLDER_COLUMN in map(str.lower, config.label_column)
        self._infers = needs.texts and not (config.literal_reading or self._by_subfolder)
        self.is_deep = False
        """Whether its `tables` were found by a search through all of it."""

    @cached_property
    def tables(self) -> dict[Path, Path]:
        """The tables that stand for it, each with the folder that its paths start from.

        There are none if its clips speak for themselves.
        """
        root = self._root
        if (root / SAVED_SPLITS).is_file():
            splits = " or ".join(str(one.parent) for one in sorted(root.glob(f"*/{SAVED_FILES}")))
            raise InputError(f"{root} holds splits: name one, as in {splits}")
        if (state := root / SAVED_FILES).is_file() and any(root.glob("*.arrow")):
            try:
                listed = parse_json(state.read_bytes())["_data_files"]
                return {root / one["filename"]: root for one in listed}
            except (LookupError, TypeError, ValueError) as error:
                raise InputError(f"{state} does not list the data set's files") from error
        if self._by_subfolder:
            return {}
        if metadata := [root / name for name in METADATA_FILES if (root / name).is_file()]:
            return {metadata[0]: root}
        top = map(_first_line, islice(root.glob("[!.]*.txt"), FILES_LOOKED_AT))
        if any(is_label_file(line) and not re.match(SPACED, line) for line in top):
            return self._label_files()
        if parquet := sorted(root.glob("[!.]*.parquet")):
            return dict.fromkeys(parquet, root)
        if self._infers and self._has_label_files():
            return self._label_files()
        # A table wins over subfolders that could be labels only if it is their own metadata.
        names = {path.name for path, is_table in self._unread.items() if is_table}
        says_nothing = len({re.sub(r"\d+", "", label) for label in self._labels} - {""}) < 2
        if names.isdisjoint(METADATA_FILES) and not (len(names) == 1 and says_nothing):
            return {}
        wanted = names if names.isdisjoint(METADATA_FILES) else METADATA_FILES
        found = [Path(path) for path in self._listing[1] if path.rpartition("/")[2] in wanted]
        self.is_deep = True
        # Of several formats in one folder, the first.
        firsts = {path.parent: path for path in found[::-1]}
        return {path: path.parent for path in sorted(firsts.values())}

    def compare(self, source: TableSource, tables: Sequence[Path]) -> None:
        """Refuse its `tables` if they mix its splits, or pass over a part of it."""
        import pyarrow.compute as pc

        root, files = self._root, source.table.arrow["file"]
        some = map(os.fsdecode, files.take(_spread(range(len(files)), FILES_PLACED)).to_pylist())
        splits = find_splits(one.rpartition("/")[0] for one in some if one.startswith(f"{root}/"))
        if splits and not (self._needs.everything or SPLIT_COLUMN in source.table.columns):
            raise InputError(
                f"{root} holds splits, such as {min(splits)} and {max(splits)}: give the table "
                f"{tables[0]}, and --exclude the folders to leave out"
            )
        if self._config.audio_root:
            return
        if self.is_deep or tables[0].suffix.lower() == ".txt":
            self._count_left_out(source, tables)
        elif tables[0].name in METADATA_FILES:
            for other in root.glob(f"*/{tables[0].name}"):
                if not pc.any(pc.starts_with(files, os.fsencode(f"{other.parent}/"))).as_py():
                    raise InputError(f"{tables[0]} leaves out the clips of {other}: name tables")

    def _count_left_out(self, source: TableSource, tables: Sequence[Path]) -> None:
        """Note the audio that no row is about. Much of it shows a table to be for just a part."""
        clips, used = self._listing[0], {os.path.normpath(os.fsdecode(n)) for n in source.files()}
        left = [path for path, _ in clips if os.path.normpath(path) not in used]
        homes = tuple(f"{table.parent}/" for table in tables)
        if tables[0].name in METADATA_FILES:
            strays = [path for path in left if not path.startswith(homes)]
        else:
            strays = left if self.is_deep and 2 * len(left) >= len(clips) else []
        if strays:
            raise InputError(
                f"{strays[0]} is in no {tables[0].name}, as other clips in {self._root} are: add "
                f"it, or give the tables, as in '{self._root}/**/{tables[0].name}'"
            )
        notes = [f"read from {tables[0]}" + f" and {len(tables) - 1} more" * (len(tables) > 1)]
        notes += [f"{len(left)} audio files give no clip, such as {path}" for path in left[:1]]
        source.reading = replace(source.reading, notes=[*notes, *source.reading.notes])

    def require_one_split(self) -> None:
        if not self._splits:
            return
        words = sorted({*self._splits.values()})
        advice = f"select with ::where={SPLIT_COLUMN}={'train' if 'train' in words else words[0]}"
        if len(self._splits) == len(words):
            advice = f"name one, as in {' or '.join(sorted(self._splits))}, or {advice}"
        raise InputError(f"{self._root} holds splits ({', '.join(words)}): {advice}")

    def index(self, choice: TextChoice, cache: IndexCache) -> ClipTable:
        """Convert the clips, with their sidecars and their subfolders' names."""
        root, (clips, others) = self._root, self._listing
        if not clips:
            raise InputError(
                f"{root} has no audio, .npy, .tar or .parquet files; shards and tables are not "
                "looked for in subfolders"
            )
        captioned = any(sidecars for _, sidecars in clips) and not self._by_subfolder
        labels = self._labels
        if self._needs.texts:
            self._require_described(captioned or makes_texts(self._config))
        if captioned and (len(set(labels)) < 2 or not all(labels)):
            labels = [""] * len(clips)
        notes = ["texts from the .txt and .json files beside the clips"] * captioned
        tables = [path for path in others if split_suffix(path)[1] in TABLE_SUFFIXES]
        notes += [f"{len(tables)} tables not read, such as {path}" for path in tables[:1]]
        roles = metadata_roles(self._config)
        if any(labels) and (self._by_subfolder or "labels" not in roles.values()):
            roles[FOLDER_COLUMN] = "labels"
        reading = Reading(roles, notes=notes)

        def build(_: Watch) -> ClipTable:
            pairs = counted(zip(clips, labels, strict=True), root, "clips", len(clips))
            rows = (self._row(clip, label, captioned, choice) for clip, label in pairs)
            return build_table(filter(None, rows), choice.needs.columns)

        # Editing a file leaves its folder's time alone, so each must be looked at.
        files = (file for path, sidecars in clips for file in (path, *sidecars.values()))
        table = cache.index(["folder", root, choice, stamp_of_files(files)], build)
        return replace(table, reading=reading)

    def _require_described(self, captioned: bool) -> None:
        root, labels = self._root, self._labels
        advice = f"; --label-column {FOLDER_COLUMN} takes the subfolders for labels"
        advice *= len({*labels}) > 1
        if unread := sorted(self._unread, key=lambda path: not self._unread[path]):
            path, remedy = unread[0], "put each clip's captions in a .txt file beside it"
            if self._unread[path] or _is_table(path):
                remedy = f"give a table, as {path}::audio-root={root}"
            raise InputError(
                f"{path} seems to describe the clips in {root}, and would not be read: "
                f"{remedy}{advice}"
            )
        if captioned or (self._by_subfolder and any(labels)):
            return
        if not any(labels):
            raise InputError(
                f"the clips in {root} have no captions or labels: put a .txt or .json file beside "
                "each, sort them into a subfolder for each label, or give a table"
            )
        # Such a lone subfolder is `audio/` or the like, and no label.
        if len(set(labels)) == 1 and (tables := sorted(root.glob("*.csv"))):
            raise InputError(f"the clips in {root} have no captions: give a table, as {tables[0]}")
        if self._infers and all(re.fullmatch(PART, label) for label in {*labels} - {""}):
            raise InputError(
                f"the clips in {root} have no captions, and {max(labels)} is no label: give a "
                f"table{advice}"
            )

    def _row(
        self, clip: Found, label: str, captioned: bool, choice: TextChoice
    ) -> ClipRow | Omitted | None:
        path, sidecars = clip
        try:
            if self._infers and label.isdecimal():
                label = name_label(label, choice.class_names)
            has_more = captioned or self._config.uses_metadata
            labels = tidy_texts([], [label], needed=choice.needs.texts and not has_more)[1]
            row = ClipRow(id_in(path), path, Path(path).stat().st_size, labels=labels)
            found = {suffix: _read(file) for suffix, file in sidecars.items()} if captioned else {}
            described = describe(row, found, choice) if has_more else row
        except AudioError as error:
            return Omitted(f"{path}: {error}")
        except OSError as error:
            return Omitted(f"{error.filename}: {error.strerror}")
        if described and self._splits:
            words = (self._splits.get(str(one)) for one in Path(path).parents)
            cells = {**(described.cells or {}), SPLIT_COLUMN: next(filter(None, words), "")}
            return described._replace(cells=cells)
        return described

    @cached_property
    def _listing(self) -> tuple[list[Found], list[str]]:
        """The clips with their sidecars, and all other files."""
        clips: list[Found] = []
        others: list[str] = []
        is_literal = self._config.literal_reading
        for folder, names in counted(walk(self._root), self._root, "folders"):
            by_key: dict[str, dict[str, str]] = {}
            for name in names:
                key, suffix = key_and_suffix(name)
                files = by_key.setdefault(key, {})
                if not suffix or (is_literal and suffix in RARER_SUFFIXES):
                    others.append(f"{folder}/{name}")
                else:
                    files[suffix] = f"{folder}/{name}"
            for files in by_key.values():
                sidecars = {one: files[one] for one in SIDECAR_SUFFIXES if one in files}
                suffixes = clip_suffixes(files)
                clips += ((files[suffix], sidecars) for suffix in suffixes)
                others += () if suffixes else sidecars.values()
        return (clips, others) if is_literal else _with_other_audio(clips, others)

    @cached_property
    def _splits(self) -> dict[str, str]:
        if self._config.literal_reading or self._by_subfolder:
            return {}
        folders = {path.rpartition("/")[0] for path, _ in self._listing[0]}
        words = {Path(place).name: word for place, word in find_splits(folders).items()}
        # A class may have clips in just one of the splits.
        places = (place for one in folders if words for place in (Path(one), *Path(one).parents))
        within = (place for place in places if place.name in words and self._root in place.parents)
        return {str(place): words[place.name] for place in within}

    @cached_property
    def _labels(self) -> list[str]:
        """Each clip's first subfolder that is neither a split nor just a wrapper."""
        root, clips = self._root, self._listing[0]
        names_of = {}
        for folder in {path.rpartition("/")[0]: None for path, _ in clips}:
            parts = folder[len(str(root)) :].lstrip("/").split("/")
            places = accumulate(parts, "{}/{}".format, initial=str(root))
            pairs = zip(parts, islice(places, 1, None), strict=True)
            names_of[folder] = [part for part, place in pairs if part and place not in self._splits]
        folders, depth = [*names_of.values()], 0
        skips_parts = self._infers and not any(sidecars for _, sidecars in clips)
        while folders:
            names = sorted({"".join(parts[depth : depth + 1]) for parts in folders})
            are_splits = all(re.fullmatch(SPLIT, name) for name in names) and not self._by_subfolder
            is_wrapper = are_splits or (len(names) == 1 and names[0] in (root.name, *WRAPPERS))
            is_wrapper |= skips_parts and all(re.fullmatch(PART, name) for name in names)
            has_more = len(folders[0]) > depth + 1 or (are_splits and len(names) > 1)
            if not (is_wrapper and has_more):
                break
            depth += 1
        return ["".join(names_of[path.rpartition("/")[0]][depth : depth + 1]) for path, _ in clips]

    # ---- Label tracks, tables and other annotations, at any depth.

    def _has_label_files(self) -> bool:
        """Whether more of its text files are Audacity's or Raven's than are captions."""
        clips, others = self._listing
        beside = [sidecars[".txt"] for _, sidecars in clips if ".txt" in sidecars]
        apart = [path for path in others if path.lower().endswith(".txt")]
        lines = [line for path in _spread(beside) if (line := _first_line(Path(path)))]
        if lines:
            return mostly(map(is_label_file, lines))
        return any(is_label_file(_first_line(Path(path))) for path in _spread(apart))

    def _label_files(self) -> dict[Path, Path]:
        """List them, each with the nearest folder above it that has audio. An empty one counts."""
        texts = (Path(parent, name) for parent, names in walk(self._root) for name in names)
        found = [one for one in texts if one.suffix.lower() == ".txt" and _is_labels(one)]
        if self._config.literal_reading:
            return {path: path.parent for path in found}
        folders = {Path(path.rpartition("/")[0]) for path, _ in self._listing[0]}
        homes = {above for one in folders for above in (one, *one.parents)}
        return {
            path: next((one for one in path.parents if one in homes), path.parent) for path in found
        }

    @cached_property
    def _unread(self) -> dict[Path, bool]:
        """The files that say more of the clips than their subfolders do; is each a usable table?"""
        if not self._infers:
            return {}
        clips, others = self._listing
        if 2 * sum(bool(sidecars) for _, sidecars in clips) >= len(clips) or not others:
            return {}
        runs = tuple(path.removesuffix("run.json") for path in others if path.endswith("/run.json"))
        by_suffix: dict[str, list[str]] = {}
        for path in others:
            name = path.rpartition("/")[2]
            if not (re.search(CREDITS, name) or path.startswith(runs)):
                by_suffix.setdefault(split_suffix(name)[1], []).append(path)
        paths = [Path(path) for some in by_suffix.values() for path in _spread(some)]
        paths = [one for one in paths if one.is_file() and (_is_table(one) or _is_text(one))]
        labels: Labels = {}
        for (path, _), label in zip(clips, self._labels, strict=True) if paths else ():
            for name in (path.rpartition("/")[2], id_in(path)):
                if label not in (known := labels.get(name, ())):
                    labels[name] = (*known, label)
        verdicts = {path: self._describes(path, labels) for path in paths}
        return {path: is_table for path, is_table in verdicts.items() if is_table is not None}

    def _describes(self, path: Path, labels: Labels) -> bool | None:
        """Say if a file describes clips as a usable table, or otherwise; None if it does not."""
        with suppress(InputError):
            rows = TableFiles({path: path.parent}, self._config, (), Needs()).first_rows()
            if said := [*filter(None, (_said_of(*one, labels) for one in rows))]:
                is_ours = SCORE in rows[0][1]
                return None if is_ours or {*said} == {"same"} else True
            if path.name in METADATA_FILES:
                return True
        if path.name.partition(".")[0] in labels or id_in(path.stem) in labels:
            return False
        for cells in _lines(path):
            words = {word for cell in cells for word in (cell, *cell.split())}
            # A number would be found in any table.
            names = {re.split(r"[/\\]", word)[-1] for word in words if not word.isdecimal()}
            own = {_plain(label) for name in names & labels.keys() for label in labels[name]}
            is_a_list = len(cells) == 1 and re.split(r"[/\\]", cells[0])[-1] in labels
            if own and not is_a_list and own.isdisjoint(map(_plain, {*cells, *words})):
                return False
        return None


def _said_of(layout: TableLayout, row: Row, labels: Labels) -> str:
    """Say whether a row gives a clip the `same` label as its subfolder, or `more`; else nothing."""
    known = (labels.get(id_in(name)) for name in layout.names(row).options)
    if not (own := {*map(_plain, next(filter(None, known), ()))}):
        return ""
    given = {*map(_plain, layout.labels_of(row))}
    # A table may number the classes that the subfolders name.
    are_numbered = "".join(given).isdecimal() and min(own).isalpha() and min(own) not in WRAPPERS
    return "same" if (own & given or are_numbered) and not layout.captions else "more"


def _with_other_audio(clips: list[Found], others: list[str]) -> tuple[list[Found], list[str]]:
    """Move to the clips the files of any other suffix that decode, unless they are copies."""
    by_suffix: dict[str, list[str]] = {}
    for path in others:
        stem, suffix = split_suffix(path)
        # Such as `a.wav.bak`.
        is_copy = split_suffix(stem)[1] in CLIP_SUFFIXES
        if suffix not in (*SIDECAR_SUFFIXES, *TABLE_SUFFIXES) and not is_copy:
            by_suffix.setdefault(suffix, []).append(path)
    found: list[str] = []
    for suffix, paths in by_suffix.items():
        if any(map(_decodes, _spread(paths, SUFFIX_TRIED))):
            found += paths if suffix else filter(_decodes, paths)
    if not found:
        return clips, others
    rest, stems = dict.fromkeys(others), {split_suffix(path)[0] for path, _ in clips}
    for path in (path for path in found if split_suffix(path)[0] not in stems):
        names = product((path, split_suffix(path)[0]), SIDECAR_SUFFIXES)
        sidecars = {suffix: name + suffix for name, suffix in names if name + suffix in rest}
        clips.append((path, sidecars))
        for name in (path, *sidecars.values()):
            rest.pop(name, None)
    return clips, [*rest]


def _decodes(path: str) -> bool:
    # A playlist is text.
    if not Path(path).is_file() or _is_text(Path(path)):
        return False
    header = header_of(Excerpt.of(path))
    return bool(header.rate and header.channels)


def _spread(many: Sequence[T], count: int = FILES_LOOKED_AT) -> list[T]:
    return [*many[:: math.ceil(len(many) / count) or 1]]


def _plain(label: str) -> str:
    return re.sub(r"[\W_]+", "", label.casefold())


def _is_table(path: Path) -> bool:
    return table_suffix(path.name) in TABLE_SUFFIXES


def _is_text(path: Path) -> bool:
    with suppress(InputError, OSError), open_text(path) as file:
        return "\0" not in file.read(BYTES_SNIFFED)
    return False


def _lines(path: Path) -> Iterator[list[str]]:
    """Yield the cells of a file's first rows, whatever its columns are."""
    with suppress(InputError):
        if table_suffix(path.name) in {*TABLE_SUFFIXES} - {".csv", ".tsv"}:
            with open_rows(path, any) as (_, rows, _):
                for _, row in islice(rows, ROWS_SAMPLED):
                    cells = [text for cell in row.values() for text in cell_texts(cell)]
                    # JSON may have each clip's name as a key.
                    yield from ([key, str(cell)] for key, cell in row.items() if "." in key)
                    yield cells
            return
        with open_text(path) as file:
            for line in islice(file, ROWS_SAMPLED):
                yield [cell.strip() for cell in re.split(r'[,;\t|"<>]', line) if cell.strip()]


def _is_labels(path: Path) -> bool:
    with open_text(path) as file:
        line = next(filter(str.strip, file), "")
    return not line or is_label_file(line)


def _first_line(path: Path) -> str:
    with suppress(InputError), open_text(path) as file:
        return next(filter(str.strip, file), "")
    return ""


def _read(path: str) -> bytes:
    """Read a sidecar, up to one byte more than the limit."""
    with Path(path).open("rb") as file:
        return file.read(min(Path(path).stat().st_size, MAX_SIDECAR_BYTES + 1))
