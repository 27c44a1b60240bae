"""Read files of tensors without running any code that they name."""

import pickle
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from open_clap.errors import InputError
from open_clap.messages import first_line

# Files from before torch 1.6 cannot be scanned, and these are what published ones hold.
NUMPY_NAMES = [
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("_reconstruct", "scalar")),
]


class _NumpyStandIn:
    def __init__(self, *arguments: object) -> None:
        """Nothing is kept."""

    def __setstate__(self, state: object) -> None:
        """Nothing is kept."""


class _ObjectStandIn:
    def __new__(cls, *arguments: object) -> Any:
        # The one type to which torch's safe reader gives both items and attributes.
        return OrderedDict()


def read_tensor_file(path: Path) -> Any:
    """Return what a safetensors file or a file of `torch.save` holds.

    Training checkpoints also hold samplers, callbacks and NumPy scores. Whatever class or function
    they name is never imported: an empty stand-in takes its place.
    """
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        zipped = zipfile.is_zipfile(path)
        names = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else NUMPY_NAMES
        )
        stand_ins: list[Any] = [
            (_NumpyStandIn if name.startswith("numpy.") else _ObjectStandIn, name) for name in names
        ]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"cannot read the weights {path}: {first_line(error)}") from error
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot read the weights {path}: it is not a file of tensors, or it could be read "
            "only by running code that it names"
        ) from error


def write_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    # safetensors refuses tensors that share memory. Copying all would double a model's.
    users = Counter(value.untyped_storage().data_ptr() for value in tensors.values())
    apart = {
        name: value.to("cpu", copy=users[value.untyped_storage().data_ptr()] > 1).contiguous()
        for name, value in tensors.items()
    }
    save_file(apart, path, metadata={"format": "pt"})
    # safetensors leaves its file readable by the owner alone.
    path.chmod(mode)
