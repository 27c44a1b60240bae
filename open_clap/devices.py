"""Turn `--device` into a device."""

import re

import torch

from open_clap.errors import InputError
from open_clap.messages import first_line


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """Turn a value of `--device` into this rank's device.

    `auto` is `cuda` where there is a GPU, and `cuda` gives each rank of a node its own.
    """
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if int(match[1] or 0) >= gpus:
        raise InputError(f"--device {name} is not available: PyTorch sees {gpus} GPUs")
    return torch.device("cuda", int(match[1] or local_rank % gpus))


def working_device(name: str) -> torch.device:
    """Choose the device of a process that is on its own, and check that torch can run on it."""
    if (device := choose_device(name)).type == "cuda":
        require_code_for(device)
    return device


def require_code_for(device: torch.device) -> None:
    """Raise an `InputError` if this build of torch has no code for a GPU, as for a V100."""
    try:
        with torch.cuda.device(device):
            torch.ones(1, device=device)
    except RuntimeError as error:
        if "no kernel image" not in first_line(error):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        raise InputError(
            f"this build of PyTorch has no code for the {torch.cuda.get_device_name(device)} "
            f"(sm_{major}{minor}), only for {', '.join(torch.cuda.get_arch_list())}: install one "
            "that has, which for a V100 is a build for CUDA 12.6, or give --device cpu"
        ) from error
