"""Layer norm whose parameters get the right gradients from bf16 input on a CPU.

PyTorch's CPU kernel adds them up over the rows in bf16, where a sum stops growing after a few
hundred terms. Over the 65,536 tokens of HTS-AT's first stage, that is wrong by more than half.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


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
