"""Prepare this process to compute on its GPU."""

import torch

from open_clap.devices import require_code_for


def set_up_cuda(device: torch.device) -> None:
    """Make `device` the current GPU, and check that this build of torch can run on it."""
    torch.cuda.set_device(device)
    require_code_for(device)
    # cuDNN's attention makes a new plan for each shape, and captions come in many.
    torch.backends.cuda.enable_cudnn_sdp(False)
