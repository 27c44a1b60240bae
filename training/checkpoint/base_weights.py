"""Write a run's frozen weights once, so that its checkpoints can leave them out."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from open_clap.atomic import new_file
from open_clap.errors import InputError
from open_clap.huggingface import commit_of, split_revision
from open_clap.remote.urls import is_url
from open_clap.weights.base_weights import file_name, fingerprint, in_model, in_sources
from open_clap.weights.tensor_file import read_tensor_file, write_safetensors
from training.distributed.sharded import unsharded
from training.distributed.world import World
from training.settings.sections import RunConfig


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
    with suppress(InputError, KeyError, RuntimeError):
        copies = (read() for read in (partial(in_model, model, base), partial(in_sources, base)))
        if all(fingerprint(tensors) == base["fingerprint"] for tensors in copies):
            (folder / file_name(base)).unlink(missing_ok=True)


def _pinned(source: str) -> str:
    return f"{split_revision(source)[0]}@{commit}" if (commit := commit_of(source)) else source
