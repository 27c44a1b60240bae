"""Write checkpoints in the background. Each is a folder that appears whole or not at all."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp

from open_clap.errors import InputError
from open_clap.huggingface import commit_of, split_revision
from open_clap.io.atomic import (
    new_file,
    partial_path,
    publish,
    system_error,
    write_text,
    writing_to,
)
from open_clap.io.urls import is_url
from open_clap.messages import first_line
from open_clap.weights.checkpoint import (
    FORMAT_VERSION,
    STATE_FILE,
    allow_one_process,
    checksums,
    file_name,
    fingerprint,
    in_model,
    in_sources,
    read_state,
)
from open_clap.weights.locate import open_pretrained
from open_clap.weights.tensor_file import read_tensor_file, write_safetensors
from training.checkpoint.retention import Results, Retention
from training.distributed.parallel import own_shard, unsharded
from training.distributed.world import World, new_host_group
from training.settings.sections import RunConfig

# ---- Copy a run's state to host memory, for a checkpoint to be written from.

STAGING_BYTES = 128 << 20


@torch.no_grad()
def copy_to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors to the host's memory.

    From a GPU they go together through one pinned buffer, so the host waits just a few times.
    """
    options = {"device": "cpu", "memory_format": torch.contiguous_format}
    copies = {name: torch.empty_like(one, **options) for name, one in tensors.items()}  # type: ignore[arg-type]
    by_type: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for name, tensor in tensors.items():
        source, target = own_shard(tensor), own_shard(copies[name])
        if source.is_cpu:
            target.copy_(source)
        else:
            by_type.setdefault(source.dtype, []).append((source.flatten(), target.view(-1)))
    for dtype, pairs in by_type.items():
        size = min(STAGING_BYTES // dtype.itemsize, sum(len(source) for source, _ in pairs))
        staging = torch.empty(size, dtype=dtype, pin_memory=True)
        for sources, targets in in_loads(pairs, size):
            sizes = [*map(len, sources)]
            staged = staging[: sum(sizes)].copy_(torch.cat(sources))
            torch._foreach_copy_(targets, staged.split(sizes))
    return copies


def in_loads(
    pairs: list[tuple[Tensor, Tensor]], size: int
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Cut pairs of flat tensors into lists of at most `size` elements in all, each but one full."""
    sources, targets, room = [], [], size
    for source, target in pairs:
        while len(source):
            sources.append(source[:room])
            targets.append(target[:room])
            source, target, room = source[room:], target[room:], room - len(sources[-1])
            if not room:
                yield sources, targets
                sources, targets, room = [], [], size
    if sources:
        yield sources, targets


# ---- Write a run's frozen weights once, so that its checkpoints can leave them out.


def store_base(
    frozen: Mapping[str, Tensor], folder: Path, run: RunConfig, world: World
) -> dict[str, Any]:
    """Write the tensors to the run's folder, unless they are there. Called on every rank.

    Returns:
        What a checkpoint says of them, for `read_base`.
    """
    whole = ((name, unsharded(tensor)) for name, tensor in frozen.items())
    tensors = {name: tensor.cpu() for name, tensor in whole if world.is_main}

    def store() -> dict[str, Any]:
        given = {"audio": run.pretrained_audio, "text": run.pretrained_text}
        names = {side: own or run.pretrained for side, own in given.items()}
        base = {
            "fingerprint": fingerprint(tensors),
            "sources": {
                side: _pinned(one) for side, one in names.items() if one and not is_url(one)
            },
            "shapes": {name: [*tensor.shape] for name, tensor in tensors.items()},
        }
        path = folder / file_name(base)
        with suppress(InputError):
            if path.exists() and fingerprint(read_tensor_file(path)) == base["fingerprint"]:
                return base
        with new_file(path) as unfinished:
            write_safetensors(tensors, unfinished)
        return base

    return world.on_main(store)


def drop_base(base: Mapping[str, Any], folder: Path, model: Path) -> None:
    """Delete a finished run's file of frozen weights, if its model and its source have them too."""
    copies = partial(in_model, model, base), partial(in_sources, base, open_pretrained)
    with suppress(InputError, KeyError, RuntimeError), ThreadPoolExecutor() as pool:
        if {*pool.map(lambda read: fingerprint(read()), copies)} == {base["fingerprint"]}:
            (folder / file_name(base)).unlink(missing_ok=True)


def _pinned(source: str) -> str:
    return f"{split_revision(source)[0]}@{commit}" if (commit := commit_of(source)) else source


# ---- Write checkpoints in the background. Each is a folder that appears whole or not at all.


class CheckpointManager:
    """Saves a run's state. Every rank makes the same calls, and waits only while it is copied."""

    def __init__(
        self,
        folder: Path,
        retention: Retention,
        files: Mapping[Path, bytes],
        run_id: str,
        world: World,
        sharded: bool,
        on_save: Callable[[int, Path], None] = lambda *_: None,
        base: Mapping[str, Any] | None = None,
    ) -> None:
        """Nothing is written yet.

        Args:
            files: go into every checkpoint, and make it a model that can be loaded or forked.
            base: from `store_base`, for the tensors that checkpoints leave out.
        """
        self._base = base
        self._folder, self._retention, self._files = folder, retention, files
        self._run_id, self._world = run_id, world
        self._on_save = on_save
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        # Unless the state is sharded, rank 0 has all of it, and writes with no word to the others.
        self._group = new_host_group() if sharded else None

    def wants(self, results: Results) -> bool:
        """Whether an evaluation calls for a save that is not due."""
        if not self._retention.keeps_best:
            return False
        self.wait()
        return self._world.on_main(lambda: self._retention.is_among_best(results))

    def path_of(self, step: int) -> Path:
        return self._folder / f"step_{step:09d}"

    def save(
        self,
        step: int,
        tensors: Mapping[str, Tensor],
        scaler: Mapping[str, Any],
        results: Results,
        lasting: bool = True,
        start_results: Results = None,
    ) -> None:
        """Start a checkpoint. Unless it is `lasting`, it stays only while new or among the best.

        Args:
            start_results: the scores of the weights that the run started from, for a model card.
        """
        self.wait()
        world, path = self._world, self.path_of(step)
        if world.on_main(path.exists):
            world.on_main(lambda: self._add_results(path, results))
            return
        if base := self._base:
            tensors = {name: one for name, one in tensors.items() if name not in base["shapes"]}
        notes = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "scaler": scaler,
            "run_id": self._run_id,
            "results": results,
            "start_results": start_results,
            "lasting": lasting,
            **({"base": base} if base else {}),
        }
        if world.is_main or self._group:
            self._writing = self._writer.submit(self._write, path, copy_to_host(tensors), notes)

    def has_failed(self) -> bool:
        """Whether a write has failed on this rank. `wait` raises its error on all."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        self._world.run_on_all_ranks(lambda: writing and writing.result())

    def close(self) -> None:
        """Let a write that is under way finish, also after an error."""
        self._writer.shutdown()

    def _write(self, path: Path, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        partial = partial_path(path)
        allow_one_process()
        try:
            # Copying ahead is for tensors on a GPU, and would have this thread wait for GPU 0.
            writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
            dcp.save(
                tensors, storage_writer=writer, process_group=self._group, no_dist=not self._group
            )
            tensors.clear()
            if self._world.is_main:
                self._publish(path, notes)
        except (dcp.CheckpointException, OSError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise InputError(
                f"cannot write {path}: {_cause(error)}. The earlier checkpoints are whole: mend "
                "that, and run the same command again"
            ) from None
        if self._world.is_main:
            self._on_save(notes["step"], path)

    def _publish(self, path: Path, notes: dict[str, Any]) -> None:
        partial = partial_path(path)
        for name, content in self._files.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_bytes(content)
        (partial / STATE_FILE).write_text(json.dumps({**notes, "checksums": checksums(partial)}))
        publish(path)
        self._retention.prune()

    def _add_results(self, path: Path, results: Results) -> None:
        """Add results to the checkpoint of a run that stopped before it evaluated that step."""
        if results and not (notes := read_state(path))["results"]:
            with writing_to(path):
                write_text(path / STATE_FILE, json.dumps({**notes, "results": results}))
                self._retention.prune()


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return system_error(error) or first_line(error)
