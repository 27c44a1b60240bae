"""Find out what kind of source a location is, and open it."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from open_clap.errors import InputError
from training.data.source import Source
from training.data.sources.cache import IndexCache
from training.data.sources.folder import index_folder
from training.data.sources.index import IndexedSource
from training.data.sources.locations import expand, shards_in
from training.data.sources.remote_shards import download_shards
from training.data.sources.shards import index_shards
from training.data.sources.stream import Stream
from training.data.sources.synthetic import Synthetic
from training.data.spec import SYNTHETIC, Spec
from training.data.tables.table import Table
from training.settings.data import DataConfig, usable_cores

# What Hugging Face calls the table in a folder of audio.
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
COMPRESSED_SHARDS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


@dataclass(frozen=True)
class Catalog:
    config: DataConfig
    cache: IndexCache
    datasets: Mapping[str, Any] = field(default_factory=dict)
    """The objects that `python:` locations stand for."""

    @classmethod
    def create(cls, config: DataConfig, datasets: Mapping[str, Any] | None = None) -> Self:
        return cls(
            config, IndexCache.create(config.index_folder, workers=usable_cores()), datasets or {}
        )

    def open(
        self,
        spec: Spec,
        where: Sequence[str] = (),
        training: bool = False,
        columns: Sequence[str] = (),
    ) -> Source:
        """Open a source, whose items are to have their cells in `columns`.

        Only for `training` are remote shards streamed, and augmented captions chosen.
        """
        selection = self.config.text_augment_selection if training else None
        if table := self.table(spec, where):
            cells = {name: table.with_column(name).index(self.cache) for name in columns}
            return IndexedSource(spec.name, table.index(self.cache), cells)
        if where or spec.values("where"):
            raise InputError(f"rows can be selected only in a table, which {spec.name} is not")
        if spec.is_in_python:
            return self._dataset(spec, columns, training)
        if columns:
            raise InputError(f"a loss term reads the column {columns[0]}, and {spec.name} has none")
        if spec.location in SYNTHETIC:
            return Synthetic(spec.name, SYNTHETIC[spec.location])
        if spec.is_remote and training:
            count = spec.reading(self.config.reading).train_num_samples
            return Stream(spec.name, spec.location, count, self.config)
        if spec.is_remote:
            shards = download_shards(spec.location, self.cache, self.config.read_timeout)
        else:
            shards = shards_in(spec.location, any_suffix=self.config.dataset_type == "webdataset")
        if shards:
            return IndexedSource(spec.name, index_shards(shards, selection, self.cache))
        folder = Path(spec.location).expanduser()
        return IndexedSource(spec.name, index_folder(folder, selection, self.cache))

    def table(self, spec: Spec, where: Sequence[str] = ()) -> Table | None:
        """The table at a location, if that is what it holds."""
        if not spec.is_path or not (files := self._tables(spec)):
            return None
        return Table(files, spec.reading(self.config.reading), (*where, *spec.values("where")))

    def _dataset(self, spec: Spec, columns: Sequence[str], training: bool) -> Source:
        if spec.location not in self.datasets:
            raise InputError(f"{spec.location} was a data set in Python: pass it to Trainer again")
        # Only now, as this imports torch.
        from training.data.sources.datasets import open_dataset

        dataset = self.datasets[spec.location]
        return open_dataset(spec.name, dataset, self.config.reading, columns, training)

    def _tables(self, spec: Spec) -> list[Path]:
        paths, kind = expand(spec.location), self.config.dataset_type
        if paths[0].name.endswith(COMPRESSED_SHARDS):
            raise InputError(
                f"{paths[0]} is compressed, so its clips cannot be addressed: unpack it to .tar, "
                "or stream it as 'pipe:cat FILE'"
            )
        if kind == "webdataset" or (kind != "csv" and shards_in(spec.location)):
            return []
        if len(paths) > 1 or not paths[0].is_dir():
            return paths
        metadata = [paths[0] / name for name in METADATA_FILES if (paths[0] / name).is_file()]
        parquet = sorted(glob.glob("*.parquet", root_dir=paths[0]))  # noqa: PTH207
        return metadata[:1] or [paths[0] / name for name in parquet]
