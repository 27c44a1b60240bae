"""Find out what kind of source a location is, and open it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from open_clap.errors import InputError
from open_clap.io.connections import can_list, list_files
from open_clap.io.urls import file_name, folder_of, is_folder, redacted, within
from training.data.source import Needs, Source, Subset, require_few_absent
from training.data.sources.cache import IndexCache
from training.data.sources.columns import require_column
from training.data.sources.evidence import find_splits, require_training_rows, require_words
from training.data.sources.folder import FOLDER_COLUMN, METADATA_FILES, SPLIT_COLUMN, Folder
from training.data.sources.formats.conditions import Condition
from training.data.sources.formats.label_names import read_label_names
from training.data.sources.formats.rows import TABLE_SUFFIXES, table_suffix
from training.data.sources.metadata import ALWAYS_KNOWN, name_cells
from training.data.sources.remote import download_shards, expand_remote
from training.data.sources.sentences import as_sentences, index_sentences
from training.data.sources.shards import index_shards
from training.data.sources.sidecars import TextChoice
from training.data.sources.spec import SHARD_SUFFIXES, SYNTHETIC, Spec, expand, shards_in
from training.data.sources.synthetic import Synthetic
from training.data.sources.tables import TableFiles
from training.data.table import ClipTable, TableSource
from training.settings.data import DataConfig, ReadingConfig, usable_cores


@dataclass(frozen=True)
class Catalog:
    config: DataConfig
    cache: IndexCache
    datasets: Mapping[str, Any] = field(default_factory=dict)
    """The objects that `python:` locations stand for."""
    words: bool = True
    """False for a job that puts no label into a prompt, whatever each of its sources needs."""

    @classmethod
    def create(cls, config: DataConfig, datasets: Mapping[str, Any] | None = None) -> Self:
        return cls(config, IndexCache.create(config, workers=usable_cores()), datasets or {})

    def open(
        self,
        spec: Spec,
        where: Sequence[str] = (),
        training: bool = False,
        needs: Needs | None = None,
    ) -> Source:
        """Open a source for a job, which by default `needs` audio and a text of each row.

        Only for `training` are remote shards streamed, and augmented captions chosen.
        """
        needs = needs or Needs()
        needs = needs._replace(words=needs.words and self.words)
        if clips := spec.clips_of_scenes:
            # Only now, as this imports torch.
            from training.data.augment.scenes import Scenes

            source = self.open(clips, where, needs=needs._replace(texts=True, events=True))
            seeks = self.config.label_times == "follow"
            return Scenes(spec.name, source, self.config.read_timeout, seeks)
        conditions = [Condition.parse(text) for text in (*where, *spec.values("where"))]
        reading, selected = spec.reading(self.config.reading), {one.column for one in conditions}
        is_checked = needs.texts and needs.audio and not reading.literal_reading
        is_one_set = is_checked and not needs.everything
        folders = cache(lambda path: Folder(path, reading, needs))

        def require_one_split(paths: Iterable[Path | str]) -> None:
            if is_one_set and SPLIT_COLUMN not in selected:
                _require_one_split(spec, [*map(str, paths)])

        if needs.sentences and (sentences := self._sentences(spec, reading, training)):
            source = as_sentences(spec.name, sentences, needs.columns)
            return _selected(source, conditions) if conditions else source
        if table := self._table(spec, where, needs, folders):
            require_one_split(table.files)
            source = TableSource(spec.name, table.index(self.cache), needs.columns)
            if needs.texts:
                self._require_names_fit(spec, source)
            if is_checked:
                require_words(spec.name, source.table, reading, numbers=not needs.words)
            if is_one_set:
                config = replace(self.config, reading=reading)
                require_few_absent(source, source.table.source_rows, config)
            if (
                is_checked
                and not conditions
                and spec.is_path
                and (root := Path(spec.location).expanduser()).is_dir()
            ):
                folders(root.absolute()).compare(source, table.files)
            return source
        names = read_label_names(self.cache.local(path)) if (path := reading.label_names) else {}
        selection = self.config.text_augment_selection if training else None
        choice = TextChoice(selection, names, reading, needs._replace(words=True, everything=False))
        if spec.is_in_python:
            return self._dataset(spec, choice, conditions, training)
        if spec.location in SYNTHETIC:
            if column := next(iter([*needs.columns, *selected]), None):
                raise InputError(f"the column {column} is asked for, and {spec.name} has none")
            return Synthetic(spec.name, SYNTHETIC[spec.location])
        if spec.is_remote and training:
            # Only now, as this imports torch.
            from training.data.sources.stream import Stream

            stream = Stream(spec.name, spec.location, choice, self.config)
            require_one_split(redacted(url).partition("?")[0] for url in stream.urls)
            if conditions:
                stream.require_index("selecting by where")
            return stream
        if spec.is_remote:
            shards = download_shards(spec.location, self.cache)
        else:
            shards = shards_in(spec.location, any_suffix=self.config.dataset_type == "webdataset")
        require_one_split(shards)
        if shards:
            found = index_shards(shards, choice, self.cache)
        else:
            folder = folders(Path(spec.location).expanduser().absolute())
            if is_one_set and SPLIT_COLUMN not in selected:
                folder.require_one_split()
            found = folder.index(choice, self.cache)
        source = TableSource(spec.name, found, needs.columns)
        if spec.values("caption-column") and not len(source.column("captions").flatten()):
            raise InputError(f"no .json file of {spec.name} has {reading.caption_column[0]!r}")
        if needs.texts:
            known = [*dict.fromkeys([*ALWAYS_KNOWN, *reading.name_columns, *found.columns])]
            for name in {*reading.template_columns} - {*known, *[FOLDER_COLUMN] * (not shards)}:
                raise InputError(
                    f"{spec.name} has no column {name!r} for --caption-template; its columns are "
                    f"{', '.join(known)}"
                )
            self._require_names_fit(spec, source)
        if is_checked:
            # WebDataset's classes are numbers by convention.
            require_words(spec.name, found, reading, numbers=bool(shards) or not needs.words)
        return _selected(source, conditions) if conditions else source

    def table(
        self, spec: Spec, where: Sequence[str] = (), needs: Needs | None = None
    ) -> TableFiles | None:
        """The table at a location, if that is what it holds."""
        reading, wanted = spec.reading(self.config.reading), needs or Needs()
        return self._table(spec, where, wanted, lambda path: Folder(path, reading, wanted))

    def require_training_rows(self, source: Source, spec: Spec) -> None:
        """Refuse to train on held-out rows, unless the user chose among the splits.

        To select by a column that also selects the validation rows is to make splits of one's own.
        """
        config = self.config
        held_out = (text for one in config.val_data for text in Spec.parse(one).values("where"))
        own, others = (
            {Condition.parse(text).column for text in texts}
            for texts in (
                (*config.train_where, *spec.values("where")),
                (*config.val_where, *held_out),
            )
        )
        if len(source) and not (own & others or spec.reading(config.reading).literal_reading):
            require_training_rows(source.stored(), own)

    def _require_names_fit(self, spec: Spec, source: TableSource) -> None:
        """Refuse a `--name-pattern` that fits no clip. A run's test sets may have other names."""
        config, table = self.config, source.table
        is_test = config.train_data and spec in map(Spec.parse, config.val_data)
        pattern = spec.reading(config.reading).name_pattern
        if pattern and (spec.values("name-pattern") or not is_test):
            names = (name for row in table for name in (row.member or row.file, row.id))
            if not any(name_cells(pattern, name) for name in names):
                raise InputError(
                    f"--name-pattern {pattern!r} fits no name in {spec.name}, such as "
                    f"{table.row(0).id!r}; for one source alone, write SOURCE::name-pattern=..."
                )

    def _table(
        self, spec: Spec, where: Sequence[str], needs: Needs, folders: Callable[[Path], Folder]
    ) -> TableFiles | None:
        files: dict[Path, Path | str] = {}
        found_in, kind = None, self.config.dataset_type
        if spec.is_remote:
            files = {self.cache.download(url): folder_of(url) for url in self._remote_tables(spec)}
        elif (
            spec.is_path
            and kind != "webdataset"
            and (kind == "csv" or not shards_in(spec.location))
        ):
            paths = expand(spec.location)
            files = {path: path.parent for path in paths}
            if all(path.is_dir() for path in paths):
                found = [folders(path).tables for path in paths]
                if all(found) or len(paths) == 1:
                    files = {file: home for some in found for file, home in some.items()}
                    found_in = paths[0] if len(paths) == 1 and folders(paths[0]).is_deep else None
        reading, conditions = spec.reading(self.config.reading), (*where, *spec.values("where"))
        return TableFiles(files, reading, conditions, needs, found_in) if files else None

    def _sentences(self, spec: Spec, reading: ReadingConfig, training: bool) -> ClipTable | None:
        is_file = table_suffix(file_name(spec.location)) in (".txt", *TABLE_SUFFIXES)
        if not (is_file and (spec.is_path or spec.is_remote)) or re.search("[{*]", spec.location):
            return None
        path = self.cache.local(spec.location).absolute()
        return index_sentences(path, reading, self.cache, unless_audio=not training)

    def _dataset(
        self, spec: Spec, choice: TextChoice, conditions: Sequence[Condition], training: bool
    ) -> Source:
        if spec.location not in self.datasets:
            raise InputError(f"{spec.location} was a data set in Python: pass it to Trainer again")
        # Only now, as this imports torch.
        from training.data.sources.datasets import open_dataset

        dataset = self.datasets[spec.location]
        return open_dataset(spec.name, dataset, choice, conditions, training)

    def _remote_tables(self, spec: Spec) -> list[str]:
        location, kind, timeout = spec.location, self.config.dataset_type, self.cache.timeout
        if kind == "webdataset" or location.startswith("pipe:"):
            return []
        if not is_folder(location):
            is_table = table_suffix(file_name(location)) in TABLE_SUFFIXES
            return expand_remote(location, timeout) if is_table else []
        if not can_list(location):
            return []
        # A bucket that may be read need not allow listing, and then holds shards.
        with suppress(InputError):
            urls = {file_name(url): url for url in list_files(within(location, "*"), timeout)}
            if not any(name.endswith(SHARD_SUFFIXES) for name in urls):
                metadata = [urls[name] for name in METADATA_FILES[:-1] if name in urls]
                parts = [name for name in urls if name.endswith((".parquet", ".arrow"))]
                return metadata[:1] or [urls[name] for name in parts]
        return []


def _selected(source: TableSource, conditions: Sequence[Condition]) -> Source:
    """Keep the clips of a folder or shards whose ids, labels and other fields meet conditions."""

    def holds(clip: int) -> bool:
        ((_, about, cells),) = source.source_rows(clip)
        row = {"id": source.table.row(clip).id, "label": about.labels, **cells}
        return all(one.holds(row) for one in conditions)

    try:
        for condition in conditions:
            require_column(
                condition.column, sorted({"id", "label", *source.table.columns}), "selecting"
            )
        kept = np.flatnonzero([*map(holds, range(len(source)))])
    except ValueError as error:
        raise InputError(f"{source.name} {error}") from error
    if not len(kept):
        raise InputError(f"no clip of {source.name} meets the conditions on {conditions[0].column}")
    return Subset(source, kept)


def _require_one_split(spec: Spec, paths: Sequence[str]) -> None:
    """Refuse tables or shards of several splits, unless the location's braces spell them out."""
    # Each download lies in a folder of its own.
    are_copies = spec.is_remote and all(path.startswith("/") for path in paths)
    splits = find_splits(map(file_name, paths) if are_copies else paths)
    spelt = "".join(re.findall(r"\{.*?\}", spec.location)).lower()
    if all(word in spelt for word in splits.values()):
        return
    firsts = {word: place for place, word in reversed(splits.items())}
    choices = [
        place if place not in paths and not are_copies else _pattern(place)
        for _, place in sorted(firsts.items())
    ]
    raise InputError(
        f"{redacted(spec.location)} holds splits: name one, as in {' or '.join(choices)}"
    )


def _pattern(path: str) -> str:
    """Spell `data/train-0-of-4.parquet` as `'data/train-*.parquet'`."""
    folder, slash, name = path.rpartition("/")
    wild = re.sub(r"\d[^.]*", "*", name)
    return path if wild == name else f"'{folder}{slash}{wild}'"
