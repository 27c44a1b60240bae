import itertools

import pytest
import torch

from open_clap.kernels import windows_cpu
from open_clap.kernels.fused_windows import attend_fused, check_kernels
from open_clap.kernels.windows import attend_in_windows, lay_out_windows
from tests.support.runs import launch

# Grid, shift, batch, heads, head_dim. The 20 windows of the first overrun a Triton program's 16.
SHAPES = [(16, 4, 5, 2, 24), (8, 0, 2, 3, 32), (16, 0, 1, 1, 4)]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def case(shape, dtype=torch.float32, device="cpu"):
    grid, shift, batch, heads, head_dim = shape
    qkv = torch.randn(batch, grid * grid, 3, heads, head_dim).to(device, dtype)
    windows = lay_out_windows(grid, shift)
    windows = windows._make(index.to(device) for index in windows)
    incoming = torch.randn_like(qkv[:, :, 0]).contiguous()
    return qkv, torch.randn(heads, 64, 64, device=device), windows, incoming


def assert_matches_reference(found, qkv, bias, windows, incoming):
    """The result and both gradients, each relative to its largest value."""
    inputs = qkv.detach().double().requires_grad_(), bias.detach().double().requires_grad_()
    result = attend_in_windows(*inputs, windows)
    expected = result, *torch.autograd.grad(result, inputs, incoming.double())
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        assert (one - other).abs().max() < TOLERANCES[qkv.dtype] * other.abs().max()


def test_the_reference_is_attention_among_neighbours_in_shifted_windows():
    qkv, bias, windows, _ = case((16, 4, 1, 2, 8))
    found = attend_in_windows(qkv, bias, windows)[0]
    places = list(itertools.product(range(16), repeat=2))
    window = [((row + 4) // 8, (column + 4) // 8) for row, column in places]
    slot = [(row + 4) % 8 * 8 + (column + 4) % 8 for row, column in places]
    for token, head in itertools.product(range(0, 256, 7), range(2)):
        others = [other for other in range(256) if window[other] == window[token]]
        scores = qkv[0, others, 1, head] @ qkv[0, token, 0, head] / 8**0.5
        scores += bias[head, slot[token], [slot[other] for other in others]]
        torch.testing.assert_close(found[token, head], scores.softmax(0) @ qkv[0, others, 2, head])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_devices_kernel_matches_the_reference(shape, dtype, device):
    qkv, bias, windows, incoming = case(shape, dtype, device)
    inputs = qkv.requires_grad_(), bias.requires_grad_()
    result = attend_fused(*inputs, windows.members, windows.regions)
    found = result, *torch.autograd.grad(result, inputs, incoming)
    assert_matches_reference(found, qkv, bias, windows, incoming)


def test_the_cpu_kernel_is_right_without_wide_vectors_and_passes_on_nan(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -U__AVX512F__")
    qkv, bias, windows, incoming = case((16, 4, 2, 2, 12))
    inputs = qkv, bias, windows.members, windows.regions
    found = windows_cpu.forward(*inputs), *windows_cpu.backward(*inputs, incoming)
    assert_matches_reference(found, qkv, bias, windows, incoming)
    qkv[1, 0, 1] = torch.nan
    assert windows_cpu.forward(*inputs).isnan().flatten(1).any(1).tolist() == [False, True]


def test_the_triton_kernels_match_the_reference_when_interpreted(tmp_path):
    pytest.importorskip("triton")
    # The heads of HTSAT-tiny, -base and -large.
    real = itertools.product([(16, 4, 1, 2, size) for size in (24, 32, 64)], TOLERANCES)
    cases = [*map(case, SHAPES), *itertools.starmap(case, real)]
    inputs = [(qkv, bias, w.members, w.regions, incoming) for qkv, bias, w, incoming in cases]
    torch.save(inputs, path := tmp_path / "cases.pt")
    launch([path], module="tests.support.interpreted", env={"TRITON_INTERPRET": "1"})
    for found, one in zip(torch.load(path), cases, strict=True):
        assert_matches_reference(found, *one)


@pytest.mark.parametrize("name", ["forward_kernel", "backward_kernel"])
def test_the_triton_kernels_compile_for_an_h100(name):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from open_clap.kernels import windows_triton as kernels

    kernel, constants = getattr(kernels, name), kernels.constants(24)
    types = {"members": "*i64", "regions": "*i64", "windows": "i32", "total": "i32"}
    types["heads"] = "i32"
    types |= {"bias": "*fp32", "of_bias": "*fp32", **dict.fromkeys(constants, "constexpr")}
    signature = {argument: types.get(argument, "*bf16") for argument in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"] and "wgmma" in compiled.asm["ptx"]


def test_the_reference_works_under_torch_func_and_tracing():
    qkv, bias, windows, _ = case((16, 4, 1, 2, 8))

    def total(qkv):
        return attend_in_windows(qkv, bias, windows).square().sum()

    traced = torch.jit.trace(total, qkv.requires_grad_())
    traced.save_to_buffer()
    torch.testing.assert_close(torch.func.grad(total)(qkv), *torch.autograd.grad(traced(qkv), qkv))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_self_check_passes_whatever_mode_its_caller_is_in(context):
    check_kernels.cache_clear()
    with context():
        check_kernels(torch.device("cpu"), torch.float32, 4, 4)
    assert check_kernels.cache_info().currsize == 1
