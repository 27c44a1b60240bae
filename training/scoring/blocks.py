"""Embed a source in blocks of clips. Each block's result is a file, so a stopped job resumes."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from open_clap.atomic import new_file, writing_to
from open_clap.audio.ahead import read_ahead
from open_clap.audio.arrays import open_audio
from open_clap.audio.recording import Recording
from open_clap.errors import AudioError, InputError
from open_clap.inference import embed_recordings, inferring
from open_clap.model import CLAP
from open_clap.progress import bar
from open_clap.towers.swin import use_kernels
from open_clap.weights.base_weights import fingerprint
from training.data.clip_reader import ClipReader
from training.data.source import Samples, Source, listed
from training.distributed.world import World
from training.optim.precision import Precision, resolve_precision
from training.settings.sections import BulkSettings
from training.tuning.starting_model import starting_model

log = logging.getLogger(__name__)

LEAST_CLIPS, MOST_BLOCKS = 64, 4096

Describe = Callable[[range, Mapping[int, Tensor]], dict[str, Any]]
"""From a block, and its usable clips' embeddings (dim,), to Arrow columns with a row for each."""


@dataclass(frozen=True)
class Blocks:
    """A job's model, and the folder beside its output in which the finished blocks wait."""

    model: CLAP
    settings: BulkSettings
    world: World
    folder: Path
    key: str
    """Stands for the weights, and the settings that change what they give."""

    def name_for(self, source: Source, *more: object) -> str:
        """Name the work on a source, so that other work never takes up its blocks."""
        text = ascii([self.key, source.fingerprint, *more])
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def run(self, source: Source, name: str, describe: Describe) -> tuple[pa.Table, list[str]]:
        """Embed the blocks that are not done. Called on every rank.

        The blocks and their batches do not depend on the number of ranks.

        Returns:
            The columns for all usable clips, mapped from disk; and why the others are not usable.
        """
        world, count = self.world, len(source)
        size = LEAST_CLIPS * -(-count // (LEAST_CLIPS * MOST_BLOCKS))
        starts = range(0, count, size)
        paths = {range(at, min(at + size, count)): self.folder / f"{name}-{at}" for at in starts}
        pending = world.on_main(lambda: [one for one, path in paths.items() if not _whole(path)])
        if done := count - sum(map(len, pending)):
            log.info("Resuming: %d of the %d clips of %s are done", done, count, source.name)
        own = pending[world.rank :: world.size]
        embedded = self._in_turn(source, own)
        for turn in bar(
            range(-(-len(pending) // world.size)), "block", None if world.is_main else False
        ):
            with world.deferring_errors():
                for block in own[turn : turn + 1]:
                    rows, problems = next(embedded)
                    about = {"problems": json.dumps(problems)}
                    table = pa.table(describe(block, rows), metadata=about)
                    with (
                        new_file(paths[block]) as path,
                        pa.ipc.new_file(path, table.schema) as file,
                    ):
                        file.write_table(table)
            world.agree()
        tables = [*map(_read, paths.values())]
        problems = [one for some in tables for one in json.loads(some.schema.metadata[b"problems"])]
        if len(problems) == count:
            raise InputError(f"no clip of {source.name} is usable; {problems[0]}")
        if problems:
            log.warning("%s: left out %d clips:%s", source.name, len(problems), listed(problems))
        return pa.concat_tables(tables), problems

    def embed(self, source: Source, name: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Use `run` for the usable clips' indices and embeddings, and the others' problems."""

        def describe(_: range, rows: Mapping[int, Tensor]) -> dict[str, Any]:
            return {"clip": pa.array(rows, pa.int64()), "embedding": embedding_column(rows)}

        table, problems = self.run(source, name, describe)
        return table["clip"].to_numpy(), self.as_array(table["embedding"], name), problems

    def as_array(self, embeddings: pa.ChunkedArray, name: str) -> np.ndarray:
        """Join a column from `embedding_column` into (clips, dim), mapped from one file."""
        path, shape = self.folder / f"{name}.f32", (len(embeddings), self.model.config.embed_dim)

        def write() -> None:
            with new_file(path) as partial, partial.open("wb") as file:
                file.writelines(chunk.flatten().to_numpy() for chunk in embeddings.chunks)

        self.world.on_main(write)
        return np.memmap(path, np.float32, "c", shape=shape)

    def _in_turn(
        self, source: Source, blocks: list[range]
    ) -> Iterator[tuple[dict[int, Tensor], list[str]]]:
        """Yield each block's embeddings and problems. Audio is embedded as by `embed_audio`."""
        model, rate = self.model, self.model.config.front_end.sample_rate
        reader = ClipReader.create(model, [source], self.settings.data.read_timeout)

        def read(clip: int) -> Any:
            item = source.item(clip)
            if source.has_log_mels:
                return reader.read(item)
            if isinstance(item.audio, Samples):
                return open_audio(*item.audio, rate)
            return Recording.open(item.audio, rate)

        def usable(block: range, problems: list[str]) -> Iterator[tuple[int, Any]]:
            for clip, get in zip(block, islice(reads, len(block)), strict=True):
                try:
                    yield clip, get()
                except AudioError as error:
                    problems.append(str(error))

        reads = iter(read_ahead(read, chain.from_iterable(blocks), model.device))
        at_once = self.settings.evaluation.eval_batch_size
        for block in blocks:
            found = usable(block, problems := list[str]())
            if source.has_log_mels:
                yield dict(_from_log_mels(model, reader, found, at_once or 8)), problems
            else:
                yield dict(embed_recordings(model, found, at_once)), problems


@contextmanager
def open_blocks(settings: BulkSettings, world: World, output: Path) -> Iterator[Blocks]:
    """Load the model, and lock the job's folder. That is deleted once the job has succeeded."""
    folder, hardware = output.with_name(f".{output.name}.blocks"), settings.hardware
    with ExitStack() as stack:
        log.info("Building the model")
        model = world.together(lambda: starting_model(settings.start))
        model.truncate(settings.evaluation.truncate_dim)
        precision = resolve_precision(hardware.precision, world.device)
        key = world.on_main(lambda: f"{fingerprint(model.state_dict())} {model.config} {precision}")
        world.on_main(lambda: _lock(folder, output, stack))
        model.to(world.device)
        if hardware.kernels:
            use_kernels(model)
        with inferring(model, gradients=False), Precision(precision, world.device).autocast():
            yield Blocks(model, settings, world, folder, key)
        world.agree()
    world.on_main(lambda: shutil.rmtree(folder, ignore_errors=True))


def embedding_column(rows: Mapping[int, Tensor]) -> pa.Array:
    values = [*torch.stack([*rows.values()]).cpu().numpy()] if rows else []
    return pa.array(values, pa.list_(pa.float32()))


def _from_log_mels(
    model: CLAP, reader: ClipReader, clips: Iterator[tuple[int, Any]], at_once: int
) -> Iterator[tuple[int, Tensor]]:
    while some := dict(islice(clips, at_once)):
        batch = reader.stack([*some.values()])
        audio, lengths = (batch[name].to(model.device) for name in ("audio", "lengths"))
        yield from zip(some, model.encode_clips(audio, lengths, None), strict=True)


def _lock(folder: Path, output: Path, stack: ExitStack) -> None:
    with writing_to(folder):
        try:
            stack.enter_context(FileLock(folder / "lock", timeout=0))
        except Timeout:
            raise InputError(f"another job is writing {output}") from None


def _read(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def _whole(path: Path) -> bool:
    try:
        return _read(path) is not None
    except (OSError, pa.ArrowException):
        return False
