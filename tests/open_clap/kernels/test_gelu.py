import pytest
import torch
from torch.nn import functional as F

from open_clap import InputError
from open_clap.kernels.layers import biased_gelu
from open_clap.kernels.native import Kernel


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-6), (torch.bfloat16, 2**-8)])
def test_values_and_gradients_are_those_of_the_exact_gelu(dtype, error):
    x = torch.cat([3 * torch.randn(30, 48), 1e3 * torch.randn(3, 48)]).to(dtype)
    bias, incoming = torch.randn(48), torch.randn_like(x)

    def run(function, *inputs):
        inputs = [one.clone().requires_grad_() for one in inputs]
        result = function(*inputs)
        return [one.double() for one in (result, *torch.autograd.grad(result, inputs, incoming))]

    expected = run(lambda x, bias: F.gelu(x + bias), x.double(), bias.double())
    torch.testing.assert_close(run(biased_gelu, x, bias), expected, rtol=error, atol=3e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_stays_nan(dtype):
    assert biased_gelu(torch.full((1, 16), torch.nan, dtype=dtype), torch.zeros(16)).isnan().all()


def test_what_the_cpu_kernels_need_is_named(monkeypatch):
    with pytest.raises(InputError, match="--precision bf16 or fp32"):
        Kernel("gelu.cpp", torch.float16)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"needs a C\+\+ compiler.*no-such-compiler"):
        Kernel("gelu.cpp", torch.float32, UNBUILT=1)
