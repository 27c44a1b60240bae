import torch

from open_clap.kernels.layers import attend


def test_the_bf16_training_route_agrees_with_sdpa():
    inputs = [*torch.randn(3, 2, 4, 9, 8), torch.randn(1, 4, 9, 9)]
    inputs[3][..., 7:] = -torch.inf
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        output = attend(*leaves)
        gradients = torch.autograd.grad(output.sum(), leaves)
        results.append([tensor.float() for tensor in (output, *gradients)])
    torch.testing.assert_close(*results, atol=0.05, rtol=0.03)
