"""The frozen weights that a LoRA run's checkpoints leave out, and name by their fingerprint.

The run's folder has them once: in a file of their own, or else in the finished run's model. A
checkpoint that was moved takes them from the model that the run started from.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from open_clap.errors import InputError
from open_clap.io.urls import is_url
from open_clap.weights.pretrained import Pretrained
from open_clap.weights.tensor_file import read_tensor_file

OpenSource = Callable[[str], Pretrained]


def fingerprint(tensors: Mapping[str, Any]) -> str:
    """Hash the names and values of the tensors. This is only to notice a change, so it is quick."""
    digest = hashlib.sha1(usedforsecurity=False)
    for name in sorted(tensors):
        if isinstance(tensor := tensors[name], Tensor):
            digest.update(name.encode())
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def file_name(base: Mapping[str, Any]) -> str:
    return f"base-{base['fingerprint'][:12]}.safetensors"


def read_base(
    checkpoint: Path, base: Mapping[str, Any], open_source: OpenSource
) -> dict[str, Tensor]:
    """Find the tensors that `base`, from a checkpoint's state, describes.

    Args:
        base: their `fingerprint`, their `shapes` by name, and each tower's source in `sources`.
        open_source: opens such a source.
    """
    for read in _places(checkpoint, base, open_source):
        with suppress(InputError, KeyError, RuntimeError):
            if fingerprint(tensors := read()) == base["fingerprint"]:
                return tensors
    sources = " and ".join(dict.fromkeys(base["sources"].values()))
    raise InputError(
        f"{checkpoint} holds only what its run changed, and the other weights are not to be found"
        + (f" unchanged in {sources}" if sources else "")
        + f": copy {file_name(base)} from the run's folder into it"
    )


def _places(
    checkpoint: Path, base: Mapping[str, Any], open_source: OpenSource
) -> Iterator[Callable[[], dict[str, Tensor]]]:
    for folder in (checkpoint.resolve().parent.parent, checkpoint):
        if (path := folder / file_name(base)).is_file():
            yield partial(read_tensor_file, path)
    if (model := checkpoint.resolve().parent.parent / "model").is_dir():
        yield partial(in_model, model, base)
    yield partial(in_sources, base, open_source)


def in_model(folder: Path, base: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = read_tensor_file(folder / "model.safetensors")
    return {name: tensors[name.removeprefix("model.")] for name in base["shapes"]}


def in_sources(base: Mapping[str, Any], open_source: OpenSource) -> dict[str, Tensor]:
    # Somebody else's checkpoint must not choose a server to ask.
    opened = {one: open_source(one) for one in base["sources"].values() if not is_url(one)}
    stored, tensors = {name: source.read() for name, source in opened.items()}, {}
    for name, shape in base["shapes"].items():
        own = name.removeprefix("model.").replace(".base_layer.", ".")
        source = base["sources"][own.partition("_")[0]]
        parts = [stored[source][theirs] for theirs in opened[source].layout.names(own)]
        tensors[name] = torch.cat(parts).float().reshape(shape)
    return tensors
