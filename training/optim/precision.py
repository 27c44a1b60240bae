"""Mixed precision: autocast, the loss scale, and a CPU's products and layer norms."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from training.settings.sections import PrecisionName

# ---- The number format of the forward pass, and the loss scaling that float16 needs.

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

    def quick_products(self) -> AbstractContextManager[None]:
        """Give a CPU's float32 products to oneDNN within a block, if it leaves them in float32.

        PyTorch gives them to MKL, which takes twice as long on AMD's cores with AVX-512.
        """
        applies = self.device.type == "cpu" and self.dtype == torch.float32
        return _through_onednn() if applies and _onednn_keeps_float32() else nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def unscale(self, optimizers: Iterable[Optimizer]) -> None:
        """Leave the true gradients on the parameters, and adapt the loss scale."""
        for optimizer in optimizers:
            self.scaler.unscale_(optimizer)
        self.scaler.update()


@contextmanager
def _through_onednn() -> Iterator[None]:
    """Allow bf16 in float32 products. That hands them to oneDNN, which rounds only with AMX."""
    backends: Any = torch.backends
    products, overall = (backends.mkldnn.matmul, backends.cuda.matmul), "highest"
    before = [one.fp32_precision for one in products]
    # This raises once a backend has been set by itself, so the block sets them all together.
    with suppress(RuntimeError):
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for one, precision in zip(products, before, strict=True):
            one.fp32_precision = precision


@cache
def _onednn_keeps_float32() -> bool:
    capabilities = torch.cpu.get_capabilities()
    if not capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"):
        return False
    # bf16 cannot hold these numbers, and float32 holds their sums exactly.
    matrix = torch.full((256, 256), 1 + 2**-12)
    with _through_onednn():
        return (matrix @ torch.ones_like(matrix)).equal(256 * matrix)


# ---- Layer norm whose parameters get the right gradients from bf16 input on a CPU.
# PyTorch's CPU kernel adds them up over the rows in bf16, where a sum stops growing after a few
# hundred terms. Over the 65,536 tokens of HTS-AT's first stage, that is wrong by more than half.


def mend_layer_norms(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.LayerNorm and module.bias is not None and module.weight.ndim == 1:
            module.__class__ = LayerNorm


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        affected = x.is_cpu and x.dtype == torch.bfloat16 and self.weight.requires_grad
        if not affected or torch.compiler.is_compiling():
            return super().forward(x)
        return _SummedInFloat.apply(x, self.weight, self.bias, self.eps)


class _SummedInFloat(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        result, *statistics = torch.native_layer_norm(x, weight.shape, weight, bias, eps)
        context.save_for_backward(x, weight, bias, *statistics)
        context.eps = eps
        return result

    @staticmethod
    def backward(context: Any, of_result: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, bias, *statistics = context.saved_tensors
        of_x, _, _ = torch.ops.aten.native_layer_norm_backward(
            of_result, x, weight.shape, *statistics, weight, bias, [True, False, False]
        )
        products = F.layer_norm(x, weight.shape, eps=context.eps).mul_(of_result)
        # `sum` keeps its running total in float32.
        of_weight, of_bias = (one.reshape(-1, len(weight)).sum(0) for one in (products, of_result))
        return of_x, of_weight.float(), of_bias.float(), None
