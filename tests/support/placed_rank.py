"""Join the other ranks with make-believe GPUs, and print which one this rank took.

The GPUs are those in CUDA_VISIBLE_DEVICES, and each of SLURM's nodes counts as a host. The
arguments are --device, --dist-backend and --join-timeout.
"""

import json
import os
import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch

from training.distributed import join
from training.distributed.world import TorchCollectives
from training.settings.sections import HardwareConfig


def main(device="auto", backend="auto", timeout=120):
    host = os.environ.get("SLURMD_NODENAME", "host")
    gpus = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    report = {"job": os.environ.get("JOB")}

    def connect(store, place, device, backend):
        report["backend"] = backend
        cuda.close()
        return TorchCollectives(store, place, torch.device("cpu"), "gloo")

    def set_up_cuda(device):
        report["gpu"] = f"{host}:{gpus[device.index]}"

    join.TorchCollectives, join.set_up_cuda = connect, set_up_cuda
    with ExitStack() as cuda:
        cuda.enter_context(patch.object(socket, "gethostname", lambda: host))
        pretence = patch.multiple(
            torch.cuda,
            is_available=lambda: bool(gpus),
            device_count=lambda: len(gpus),
            get_device_properties=lambda index: SimpleNamespace(uuid=gpus[index]),
        )
        cuda.enter_context(pretence)
        config = HardwareConfig(device=device, dist_backend=backend, join_timeout=float(timeout))
        with join.join_world(config) as world:
            assert world.device.type == "cpu" or report["gpu"].endswith(gpus[world.device.index])
            reports = world.gather_objects(report)
    if world.is_main:
        print(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
