"""The number format of the forward pass, and the loss scaling that float16 needs."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from training.settings.sections import PrecisionName

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "amp": torch.float16}


def resolve_precision(name: PrecisionName, device: torch.device) -> PrecisionName:
    """Turn any value of `--precision` into `fp32`, `bf16` or `amp`."""
    if name != "auto":
        return "amp" if name == "fp16" else name
    if has_bf16(device):
        return "bf16"
    # The V100 and the T4 have tensor cores for float16 alone.
    has_fp16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return "amp" if has_fp16 else "fp32"


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16"))


class Precision:
    def __init__(self, name: PrecisionName, device: torch.device) -> None:
        self.device = device
        self.dtype = DTYPES[resolve_precision(name, device)]
        self.scaler = torch.GradScaler(device.type, enabled=self.dtype == torch.float16)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def unscale(self, optimizers: Iterable[Optimizer]) -> None:
        """Leave the true gradients on the parameters, and adapt the loss scale."""
        for optimizer in optimizers:
            self.scaler.unscale_(optimizer)
        self.scaler.update()
