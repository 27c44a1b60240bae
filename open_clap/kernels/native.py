"""Build a C++ kernel for this very processor, which takes a second or two once, and call it."""

import ctypes
import os
import shlex
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import torch
from torch import Tensor

from open_clap.errors import InputError
from open_clap.io.cache import Cache, cache_folder

NUMBERS = {torch.float32: "float", torch.bfloat16: "Bf16"}
OPTIONS = "-std=c++17 -O3 -march=native -ffp-contract=fast -fopenmp -shared -fPIC"


class Kernel:
    def __init__(self, source: str, dtype: torch.dtype, **constants: int) -> None:
        if dtype not in NUMBERS:
            raise InputError("on a CPU, --kernels needs --precision bf16 or fp32")
        definitions = {"Number": NUMBERS[dtype], **constants}
        self._library = _build(
            source, *(f"-D{name}={value}" for name, value in definitions.items())
        )

    def run(self, function: str, *arguments: Tensor | int) -> None:
        """Pass contiguous tensors and sizes, and after them the number of threads."""
        self._library[function](
            *(
                ctypes.c_void_p(one.data_ptr()) if isinstance(one, Tensor) else ctypes.c_int64(one)
                for one in (*arguments, torch.get_num_threads())
            )
        )


@cache
def _build(source: str, *definitions: str) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, *OPTIONS.split(), *definitions, str(Path(__file__).with_name(source))]
    try:
        # The macros name the processor's features, so nodes that share a cache do not mix builds.
        key = sha256(_run([*command, "-E", "-dD"]) + OPTIONS.encode()).hexdigest()[:32]
        library = cache_folder("kernels") / f"{key}.so"
        with suppress(OSError):
            return ctypes.CDLL(str(library))
        with TemporaryDirectory() as folder:
            _run([*command, "-o", built := f"{folder}/kernel.so"])
            with suppress(OSError):
                library.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(built, own := library.with_suffix(f".{uuid4().hex}"))
                own.replace(library)
                Cache(library.parent).note_added(library.stat().st_size)
            return ctypes.CDLL(built)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.stderr.decode() if isinstance(error, subprocess.CalledProcessError) else error
        raise InputError(
            "on a CPU, --kernels needs a C++ compiler with OpenMP, such as g++, which CXX can "
            f"name: {cause}"
        ) from error


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, capture_output=True).stdout
