"""Turn `--device` into a device."""

import re

import torch

from open_clap.errors import InputError


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """`auto` is `cuda` where there is a GPU, and `cuda` gives each rank of a node its own."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if int(match[1] or 0) >= gpus:
        raise InputError(f"--device {name} is not available: PyTorch sees {gpus} GPUs")
    return torch.device("cuda", int(match[1] or local_rank % gpus))
