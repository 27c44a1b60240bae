import pytest
import torch

from tests.support.runs import flags, prepare, train
from training.optim import precision

PRODUCTS = torch.backends.mkldnn.matmul


def test_bf16_on_a_cpu_gives_a_norms_parameters_their_gradients(table):
    state, _, _ = prepare(flags(table, "unused", "--amodel HTSAT-nano --precision bf16"))
    norm = state.task.model.audio_tower.layers[0].blocks[0].mlp_norm
    x = (torch.randn(2, 16384, 16) + torch.arange(16)).bfloat16().requires_grad_()
    incoming = (torch.randn(x.shape) + 0.3).bfloat16()
    found = torch.autograd.grad(norm(x), [x, *norm.parameters()], incoming)

    exact = [one.detach().double().requires_grad_() for one in (x, *norm.parameters())]
    result = torch.nn.functional.layer_norm(exact[0], (16,), *exact[1:])
    for one, other in zip(
        found, torch.autograd.grad(result, exact, incoming.double()), strict=True
    ):
        assert (one - other).norm() < 0.01 * other.norm()


@pytest.mark.parametrize("rows", [7, 64, 1000])
def test_quick_products_stay_in_float32(rows):
    x, weight, incoming = torch.randn(rows, 768), torch.randn(512, 768), torch.randn(rows, 512)

    def results(dtype):
        inputs = [one.to(dtype, copy=True).requires_grad_() for one in (x, weight)]
        result = torch.nn.functional.linear(*inputs)
        return result, *torch.autograd.grad(result, inputs, incoming.to(dtype))

    with precision.Precision("fp32", torch.device("cpu")).quick_products():
        found = results(torch.float32)
    for one, exact in zip(found, results(torch.float64), strict=True):
        assert (one - exact).norm() < 1e-5 * exact.norm()


def test_quick_products_are_not_used_where_they_round(monkeypatch):
    real = torch.Tensor.__matmul__
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda x, y: real(x.bfloat16().float(), y))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert not precision._onednn_keeps_float32.__wrapped__()


@pytest.mark.parametrize("users", ["none", "tf32"])
def test_quick_products_leave_pytorchs_settings_readable_and_put_them_back(users):
    on_gpu = torch.backends.cuda.matmul
    usual, on_gpu.fp32_precision = (PRODUCTS.fp32_precision, on_gpu.fp32_precision), users
    try:
        with precision._through_onednn():
            assert torch.get_float32_matmul_precision() == "medium"
        assert (PRODUCTS.fp32_precision, on_gpu.fp32_precision) == (usual[0], users)
    finally:
        on_gpu.fp32_precision = usual[1]
    assert torch.get_float32_matmul_precision() == "highest"


def test_only_steps_that_run_no_tower_take_quick_products(table, tmp_path, monkeypatch):
    """Stored outputs must be what the other commands would compute."""
    seen, real, usual = set(), torch.nn.Linear.forward, PRODUCTS.fp32_precision

    def forward(layer, x):
        seen.add((torch.is_grad_enabled(), PRODUCTS.fp32_precision))
        return real(layer, x)

    monkeypatch.setattr(precision, "_onednn_keeps_float32", lambda: True)
    monkeypatch.setattr(torch.nn.Linear, "forward", forward)
    extra = f"--max-steps 2 --val-data {table} --time-masks 0 --mel-masks 0 --cache-views 1"
    train(table, tmp_path / "live", f"{extra} --cache-frozen --freeze-audio")
    assert seen == {(True, usual), (False, usual)}
    seen.clear()
    train(table, tmp_path / "stored", f"{extra} --cache-frozen --freeze-audio --freeze-text")
    assert seen == {(True, "bf16"), (False, usual)} and PRODUCTS.fp32_precision == usual
