"""Read the trainer's checkpoints, and find the frozen weights that one leaves out."""

import hashlib
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from open_clap.errors import InputError
from open_clap.io.formats import parse_json, read_pickle, require_known_format
from open_clap.io.urls import is_url
from open_clap.weights.pretrained import Pretrained
from open_clap.weights.tensor_file import read_tensor_file

# ---- The frozen weights that a LoRA run's checkpoints leave out, and name by their fingerprint.
# The run's folder has them once: in a file of their own, or else in the finished run's model. A
# checkpoint that was moved takes them from the model that the run started from.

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
        tensors[name] = (torch.cat(parts) if parts[1:] else parts[0]).float().reshape(shape)
    return tensors


# ---- Read the trainer's checkpoints, which are `torch.distributed.checkpoint` folders.

FORMAT_VERSION = 2
"""From version 2, a checkpoint may leave out a `base` of frozen weights."""
STATE_FILE = "state.json"
INDEX_FILE = ".metadata"
# All that the index, a pickle, may name. None of them runs anything.
INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype))},
}


class DamagedCheckpointError(InputError):
    """A checkpoint's files are not as they were written."""


def is_checkpoint(folder: Path) -> bool:
    return (folder / STATE_FILE).is_file()


def checkpoints_in(folder: Path) -> list[Path]:
    """List a folder's checkpoints, oldest first."""
    return sorted(folder.glob("step_" + "[0-9]" * 9))


def checksums(folder: Path) -> dict[str, str]:
    """Hash the index and the tensors' files.

    This is only to show damage, so a quick hash will do.
    """
    sums = {}
    for path in [folder / INDEX_FILE, *sorted(folder.glob("*.distcp"))]:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha1(usedforsecurity=False))
        sums[path.name] = digest.hexdigest()
    return sums


def read_state(folder: Path, verify: bool = False) -> dict[str, Any]:
    """The content of `state.json`. To `verify` is to read all of the tensors' files too."""
    try:
        state = parse_json((folder / STATE_FILE).read_bytes())
        require_known_format(state["format_version"], FORMAT_VERSION, folder)
        if lacking := {"step", "scaler", "results"} - state.keys():
            raise KeyError(min(lacking))
        if "base" in state and not {"fingerprint", "sources", "shapes"} <= {*state["base"]}:
            raise ValueError(f"its {STATE_FILE} does not describe its base")
        named = re.fullmatch(r"step_(\d{9})", folder.resolve().name)
        if named and int(named[1]) != state["step"]:
            raise ValueError(f"its {STATE_FILE} says that it is step {state['step']}")
        intact = not verify or state["checksums"] == checksums(folder)
    except InputError:
        raise
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"{folder} cannot be read: {error}") from error
    except OSError as error:
        # The fault may pass, so it is no reason to give the checkpoint up.
        raise InputError(f"cannot read {error.filename or folder}: {error.strerror}") from error
    if not intact:
        raise DamagedCheckpointError(f"{folder} cannot be read: its checksums do not match")
    return state


def stored_tensors(folder: Path) -> dict[str, Tensor]:
    """The names, shapes and types of what a checkpoint holds, as tensors with no data."""
    return {
        name: torch.empty(stored.size, dtype=stored.properties.dtype, device="meta")
        for name, stored in _read_index(folder).state_dict_metadata.items()
    }


def fill_from_checkpoint(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Overwrite each tensor, or this rank's shard of it, with no word to other processes."""
    from torch.distributed import checkpoint as dcp

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
            return _read_index(folder)

    allow_one_process()
    dcp.load(dict(tensors), storage_reader=Reader(folder), no_dist=True)


def read_checkpoint(folder: Path, part: str) -> dict[str, Tensor]:
    """The tensors whose names begin with `<part>.`, without that; and not its `base`."""
    read_state(folder, verify=True)
    stored = stored_tensors(folder).items()
    tensors = {n: torch.empty_like(t, device="cpu") for n, t in stored if n.startswith(f"{part}.")}
    if tensors:
        fill_from_checkpoint(tensors, folder)
    return {name.removeprefix(f"{part}."): tensor for name, tensor in tensors.items()}


def allow_one_process() -> None:
    """Silence torch's warning about `no_dist`, which it gives even when that is asked for."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")


def _read_index(folder: Path) -> Any:
    try:
        return read_pickle(folder / INDEX_FILE, INDEX_CLASSES)
    except pickle.UnpicklingError as error:
        raise InputError(f"cannot read {folder / INDEX_FILE}: {error}") from error
