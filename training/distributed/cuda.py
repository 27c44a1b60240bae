"""Prepare this process to compute on its GPU."""

import torch


def set_up_cuda(device: torch.device) -> None:
    """Make `device` the current GPU."""
    torch.cuda.set_device(device)
