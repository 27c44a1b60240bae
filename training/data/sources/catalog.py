"""Find out what kind of source a location is, and open it."""

import glob
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from open_clap.errors import InputError
from open_clap.io.connections import can_list, list_files
from open_clap.io.folders import walk
from open_clap.io.formats import parse_json
from open_clap.io.urls import file_name, folder_of, is_folder, within
from training.data.source import Needs, Source, Subset
from training.data.sources.cache import IndexCache
from training.data.sources.columns import Condition, require_column
from training.data.sources.folder import index_folder, warn_of_splits
from training.data.sources.formats.rows import TABLE_SUFFIXES, table_suffix
from training.data.sources.formats.text import open_text
from training.data.sources.formats.toolkits import KALDI_AUDIO, is_label_file
from training.data.sources.remote import Stream, download_shards, expand_remote
from training.data.sources.shards import index_shards
from training.data.sources.sidecars import TextChoice
from training.data.sources.spec import SHARD_SUFFIXES, SYNTHETIC, Spec, expand, shards_in
from training.data.sources.synthetic import Synthetic
from training.data.sources.tables import TableFiles, read_label_names
from training.data.table import TableSource
from training.settings.data import DataConfig, usable_cores

# What Hugging Face and Kaldi call the table in a folder of audio.
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", KALDI_AUDIO)
# Of Hugging Face's `save_to_disk`: the list of a data set's files, and that of several's splits.
SAVED_FILES, SAVED_SPLITS = "state.json", "dataset_dict.json"
TEXTS_LOOKED_AT = 100


@dataclass(frozen=True)
class Catalog:
    config: DataConfig
    cache: IndexCache
    datasets: Mapping[str, Any] = field(default_factory=dict)
    """The objects that `python:` locations stand for."""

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
        if clips := spec.clips_of_scenes:
            # Only now, as this imports torch.
            from training.data.augment.scenes import Scenes

            source = self.open(clips, where, needs=Needs(events=True, columns=needs.columns))
            return Scenes(spec.name, source, self.config.read_timeout)
        if table := self.table(spec, where, needs):
            return TableSource(spec.name, table.index(self.cache), needs.columns)
        conditions = [Condition.parse(text) for text in (*where, *spec.values("where"))]
        reading = spec.reading(self.config.reading)
        names = read_label_names(self.cache.local(path)) if (path := reading.label_names) else {}
        selection = self.config.text_augment_selection if training else None
        choice = TextChoice(selection, names, reading, needs)
        if spec.is_in_python:
            return self._dataset(spec, choice, conditions, training)
        if spec.location in SYNTHETIC or (spec.is_remote and training):
            if column := next(iter([*needs.columns, *(one.column for one in conditions)]), None):
                raise InputError(f"the column {column} is asked for, and {spec.name} has none")
            if spec.location in SYNTHETIC:
                return Synthetic(spec.name, SYNTHETIC[spec.location])
            choice = choice._replace(needs=Needs())
            return Stream(spec.name, spec.location, reading.train_num_samples, choice, self.config)
        if spec.is_remote:
            shards = download_shards(spec.location, self.cache)
        else:
            shards = shards_in(spec.location, any_suffix=self.config.dataset_type == "webdataset")
        if shards:
            found = index_shards(shards, choice, self.cache)
        else:
            found = index_folder(Path(spec.location).expanduser(), choice, self.cache)
        source = TableSource(spec.name, found, needs.columns)
        if spec.values("caption-column") and not len(source.column("captions").flatten()):
            raise InputError(f"no .json file of {spec.name} has {reading.caption_column[0]!r}")
        return _selected(source, conditions) if conditions else source

    def table(
        self, spec: Spec, where: Sequence[str] = (), needs: Needs | None = None
    ) -> TableFiles | None:
        """The table at a location, if that is what it holds."""
        files: dict[Path, Path | str] = {}
        if spec.is_path:
            files = {path: path.parent for path in self._tables(spec)}
        elif spec.is_remote:
            files = {self.cache.download(url): folder_of(url) for url in self._remote_tables(spec)}
        reading, conditions = spec.reading(self.config.reading), (*where, *spec.values("where"))
        return TableFiles(files, reading, conditions, needs or Needs()) if files else None

    def _dataset(
        self, spec: Spec, choice: TextChoice, conditions: Sequence[Condition], training: bool
    ) -> Source:
        if spec.location not in self.datasets:
            raise InputError(f"{spec.location} was a data set in Python: pass it to Trainer again")
        # Only now, as this imports torch.
        from training.data.sources.datasets import open_dataset

        dataset = self.datasets[spec.location]
        return open_dataset(spec.name, dataset, choice, conditions, training)

    def _tables(self, spec: Spec) -> list[Path]:
        paths, kind = expand(spec.location), self.config.dataset_type
        if kind == "webdataset" or (kind != "csv" and shards_in(spec.location)):
            return []
        if not all(path.is_dir() for path in paths):
            return paths
        found = [_tables_in(folder) for folder in paths]
        return [path for some in found for path in some] if all(found) or len(paths) == 1 else paths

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
                warn_of_splits(location, (name.partition("-")[0] for name in parts))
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


def _tables_in(folder: Path) -> list[Path]:
    """List the tables that stand for a folder; none if its clips speak for themselves."""
    if (folder / SAVED_SPLITS).is_file():
        splits = " or ".join(str(path.parent) for path in sorted(folder.glob(f"*/{SAVED_FILES}")))
        raise InputError(f"{folder} holds splits: name one, as in {splits}")
    if (state := folder / SAVED_FILES).is_file() and any(folder.glob("*.arrow")):
        try:
            return [
                folder / one["filename"] for one in parse_json(state.read_bytes())["_data_files"]
            ]
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{state} does not list the data set's files") from error
    if metadata := [folder / name for name in METADATA_FILES if (folder / name).is_file()]:
        return metadata[:1]
    if _has_label_files(folder):
        texts = (Path(parent, name) for parent, names in walk(folder) for name in names)
        return [path for path in texts if path.suffix.lower() == ".txt" and _is_labels(path)]
    parquet = sorted(glob.glob("*.parquet", root_dir=folder))  # noqa: PTH207
    warn_of_splits(folder, (name.removesuffix(".parquet").partition("-")[0] for name in parquet))
    return [folder / name for name in parquet]


def _has_label_files(folder: Path) -> bool:
    """Whether the text files right in a folder are Audacity's or Raven's, and not captions."""
    for path in islice(folder.glob("[!.]*.txt"), TEXTS_LOOKED_AT):
        with suppress(InputError):
            if is_label_file(_first_line(path)):
                return True
    return False


def _is_labels(path: Path) -> bool:
    return not (line := _first_line(path)) or is_label_file(line)


def _first_line(path: Path) -> str:
    with open_text(path) as file:
        return next(filter(str.strip, file), "")
