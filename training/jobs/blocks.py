"""Embed a source in blocks of clips, whose results wait in files and so take no memory.

The files are made anew by each job. One that was stopped finds its embeddings in the store.
"""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from open_clap.errors import InputError
from open_clap.inference import inferring
from open_clap.io.atomic import new_file
from open_clap.io.claims import locked
from open_clap.messages import bar
from open_clap.model import CLAP
from open_clap.outputs import WHOLE, TowerOutputs, Wanted, recordings_at_once
from open_clap.towers.swin import use_kernels
from training.checkpoint.restore import starting_model
from training.data.clip_reader import ClipReader
from training.data.source import Source, listed
from training.distributed.world import World
from training.evaluation.embed import windows_of
from training.optim.precision import Precision, resolve_precision
from training.settings.sections import BulkSettings

log = logging.getLogger(__name__)

MOST_BLOCKS = 4096

Describe = Callable[[range, Mapping[int, Tensor]], dict[str, Any]]
"""From a block, and its usable clips' embeddings (dim,), to Arrow columns with a row for each."""
Work = Callable[[range], tuple[dict[str, Any], list[str]]]
"""From a block to such columns, and the problems of its other clips."""


@dataclass(frozen=True)
class Blocks:
    """A job's model, and the folder beside its output in which the finished blocks wait."""

    model: CLAP
    settings: BulkSettings
    world: World
    folder: Path
    outputs: TowerOutputs

    def num_cached(self) -> int:
        """Count the clips so far that the audio tower was spared. Called on every rank."""
        return sum(self.world.gather_objects(self.outputs.num_cached))

    def run(self, source: Source, name: str, describe: Describe) -> tuple[pa.Table, list[str]]:
        """Embed a source, and return what `map` does. It is an error if no clip is usable."""
        reader = ClipReader.create(self.model, [source], self.settings.data.read_timeout)

        def work(block: range) -> tuple[dict[str, Any], list[str]]:
            rows, problems = self._embed_block(source, reader, block)
            return describe(block, rows), problems

        table, problems = self.map(source, name, work)
        if len(problems) == len(source):
            raise InputError(f"no clip of {source.name} is usable; {problems[0]}")
        return table, problems

    def map(self, source: Source, name: str, work: Work) -> tuple[pa.Table, list[str]]:
        """Go through a source, whose files are to begin with `name`. Called on every rank.

        The blocks and their batches do not depend on the number of ranks.

        Returns:
            The columns for all usable clips, mapped from disk; and why the others are not usable.
        """
        world, count = self.world, len(source)
        least = recordings_at_once(self.model)
        size = least * -(-count // (least * MOST_BLOCKS))
        starts = range(0, count, size)
        paths = {range(at, min(at + size, count)): self.folder / f"{name}-{at}" for at in starts}
        own, turns = [*paths][world.rank :: world.size], range(-(-len(paths) // world.size))
        for turn in bar(turns, "block", None if world.is_main else False):
            with world.deferring_errors():
                for block in own[turn : turn + 1]:
                    columns, problems = work(block)
                    table = pa.table(columns, metadata={"problems": json.dumps(problems)})
                    with (
                        new_file(paths[block]) as path,
                        pa.ipc.new_file(path, table.schema) as file,
                    ):
                        file.write_table(table)
            world.sync_errors()
        tables = [*map(_read, paths.values())]
        problems = [one for some in tables for one in json.loads(some.schema.metadata[b"problems"])]
        if problems:
            log.warning("%s: left out %d clips:%s", source.name, len(problems), listed(problems))
        return pa.concat_tables(tables), problems

    def embed(self, source: Source, name: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Use `run` for the usable clips' indices and embeddings, and the others' problems."""

        def describe(_: range, rows: Mapping[int, Tensor]) -> dict[str, Any]:
            return {"clip": pa.array(rows, pa.int64()), "embedding": embedding_column(rows)}

        table, problems = self.run(source, name, describe)
        embeddings = self.as_array(table["embedding"], name).reshape(len(table), -1)
        return table["clip"].to_numpy(), embeddings, problems

    def as_array(self, lists: pa.ChunkedArray, name: str, dtype: Any = np.float32) -> np.ndarray:
        """Join a column of lists of numbers into one flat array, mapped from a file."""
        path = self.folder / f"{name}.numbers"

        def write() -> None:
            with new_file(path) as partial, partial.open("wb") as file:
                file.writelines(chunk.flatten().to_numpy() for chunk in lists.chunks)

        self.world.on_main(write)
        return np.memmap(path, dtype, "c")

    def _embed_block(
        self, source: Source, reader: ClipReader, block: range
    ) -> tuple[dict[int, Tensor], list[str]]:
        """Return a block's embeddings, as from `embed_audio`, and its problems."""
        problems, how = list[str](), (WHOLE, source.has_log_mels)
        rows = self.outputs.embed_recordings(
            self.model,
            {clip: Wanted(source.excerpt(clip), how) for clip in block},
            lambda clip: windows_of(source.item_in_turn(clip), reader),
            lambda _, error: problems.append(str(error)),
            self.settings.evaluation.eval_batch_size,
        )
        return rows, problems


@contextmanager
def open_blocks(settings: BulkSettings, world: World, output: Path) -> Iterator[Blocks]:
    """Load the model, and lock the job's folder. That is deleted when the job ends."""
    folder, hardware = output.with_name(f".{output.name}.blocks"), settings.hardware
    with ExitStack() as stack:
        log.info("Building the model")
        model = world.run_on_all_ranks(lambda: starting_model(settings.start))
        model.truncate(settings.evaluation.truncate_dim)
        precision = resolve_precision(hardware.precision, world.device)
        lock = locked(folder / "lock", f"another job is writing {output}")
        world.on_main(lambda: stack.enter_context(lock))
        if world.is_main:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        model.to(world.device)
        if hardware.kernels:
            use_kernels(model)
        with inferring(model, gradients=False), Precision(precision, world.device).autocast():
            yield Blocks(model, settings, world, folder, stack.enter_context(TowerOutputs()))
        world.sync_errors()


def embedding_column(rows: Mapping[int, Tensor]) -> pa.Array:
    values = [*torch.stack([*rows.values()]).cpu().numpy()] if rows else []
    return pa.array(values, pa.list_(pa.float32()))


def _read(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()
