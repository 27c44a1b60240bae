"""Build a C++ kernel for this very processor, which takes a second or two, and call it."""

import ctypes
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from open_clap.errors import InputError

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
    with TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = [*compiler, *OPTIONS.split(), *definitions, str(Path(__file__).with_name(source))]
        try:
            subprocess.run([*command, "-o", library], check=True, capture_output=True, text=True)
            return ctypes.CDLL(str(library))
        except (OSError, subprocess.CalledProcessError) as error:
            raise InputError(
                "on a CPU, --kernels needs a C++ compiler with OpenMP, such as g++, which CXX can "
                f"name: {getattr(error, 'stderr', error)}"
            ) from error
