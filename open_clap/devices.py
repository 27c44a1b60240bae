"""Turn `--device` into a device."""

import os
import re

import torch

from open_clap.errors import InputError
from open_clap.messages import first_line

# What SLURM says of a job's GPUs: their indices on this node, and counts such as `8` or `a100:8`.
SLURM_GPU_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
SLURM_GPU_COUNTS = tuple(f"SLURM_GPUS{how}" for how in ("_ON_NODE", "", "_PER_NODE", "_PER_TASK"))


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
    require_jobs_gpus(name, device)
    return device


def require_jobs_gpus(name: str, device: torch.device) -> None:
    """Raise an `InputError` if `--device auto` fell back to the CPU in a SLURM job with GPUs."""
    if name != "auto" or device.type != "cpu":
        return
    for variable in (*SLURM_GPU_COUNTS, *SLURM_GPU_LISTS):
        value = os.environ.get(variable, "")
        if value and (variable in SLURM_GPU_LISTS or value.rpartition(":")[2] != "0"):
            raise InputError(
                f"SLURM gave this job GPUs ({variable}={value}), but PyTorch {torch.__version__} "
                "sees none here: check its build, the driver and CUDA_VISIBLE_DEVICES, or give "
                "--device cpu"
            )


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
