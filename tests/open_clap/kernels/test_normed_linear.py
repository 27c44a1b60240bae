import pytest
import torch
from torch import nn

from open_clap.kernels.layers import is_plain, normed_linear
from tests.support.models import unsettle


def with_gradients(function, layers, x, incoming):
    result = function(x, *layers)
    return [result, *torch.autograd.grad(result, [x, *layers.parameters()], incoming.to(result))]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_it_gives_the_two_layers_results_and_gradients(device, dtype, tolerance, bias):
    layers = unsettle(nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 288, bias))).to(device)
    x = (3 + 2 * torch.randn(4, 500, 96)).to(device, dtype).requires_grad_()
    incoming = torch.randn(4, 500, 288)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        found = with_gradients(normed_linear, layers, x, incoming)
    plain = x.detach().double().requires_grad_()
    expected = with_gradients(lambda x, *_: layers(x), layers.double(), plain, incoming)
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < tolerance * other.norm()


def test_a_layer_with_a_hook_or_of_another_kind_is_not_bypassed():
    hooked = nn.Linear(2, 2)
    assert is_plain(hooked, nn.Linear) and not is_plain(nn.LazyLinear(2), nn.Linear)
    hooked.register_forward_hook(print)
    assert not is_plain(hooked, nn.Linear)
