import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from open_clap.kernels.layers import apply_linear, onednn_linears


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nn.Linear(24, 40).eval()


@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize("rows", [0, 1, 7])
@torch.no_grad()
def test_the_product_is_that_in_float64(layer, with_bias, rows):
    x = torch.randn(5, rows, 3, 24).transpose(0, 1)
    expected = x.double() @ layer.weight.double().T + layer.bias * with_bias
    torch.testing.assert_close(apply_linear(layer, x, with_bias), expected.float())


def test_gradients_autocast_and_counting_are_as_without_it(layer):
    x = torch.randn(6, 24)
    apply_linear(layer, x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(40, 24))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert apply_linear(layer, x).dtype == torch.bfloat16
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        apply_linear(layer, x)
    assert counter.get_total_flops() == 2 * 6 * 24 * 40


def test_other_peoples_layers_give_the_same_and_pass_on_a_hooks_gradient(layer):
    x, prompt = torch.randn(2, 6, 24), torch.zeros(24, requires_grad=True)
    expected = layer.requires_grad_(False)(x)
    with torch.no_grad(), onednn_linears(layer):
        torch.testing.assert_close(layer(x), expected)
    layer.register_forward_pre_hook(lambda _, given: given[0] + prompt)
    with onednn_linears(layer):
        layer(x).sum().backward()
    torch.testing.assert_close(prompt.grad, 12 * layer.weight.sum(0))
