"""The CPU's kernel for a whole Swin block, against PyTorch's layers in float64."""

import copy

import pytest
import torch
from torch import nn

from open_clap.kernels import native
from open_clap.towers import swin
from open_clap.towers.swin import SwinBlock, use_kernels
from training.train import using_threads


@pytest.fixture
def calls(monkeypatch):
    """The inputs that the kernel has been given."""
    made, infer = [], swin.infer_block
    monkeypatch.setattr(swin, "infer_block", lambda x, *rest: (made.append(x), infer(x, *rest))[1])
    return made


def case(heads=2, head_dim=4, grid=16, shift=4):
    block = SwinBlock(heads * head_dim, heads, grid, shift).eval().requires_grad_(False)
    for parameter in block.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    block.mlp_norm.eps, block.kernels = 0.1, True
    return block, (torch.randn(3, grid, grid, heads * head_dim) + 5).transpose(1, 2)


def assert_as_in_float64(block, x, scales=None, mask=None):
    scales = torch.ones(2, len(x)) if scales is None else scales
    reference = copy.deepcopy(block).double()
    reference.kernels = False
    found, expected = block(x, scales, mask), reference(x.double(), scales, mask)
    assert (found - expected).abs().max() < 1e-5 * expected.abs().max()


# Heads, head_dim, grid, shift. Products are made six rows at a time, which 32 and 4 do not fill.
@pytest.mark.parametrize("shape", [(2, 24, 16, 4), (1, 32, 8, 0), (5, 4, 24, 4)])
def test_it_gives_what_the_layers_do(shape, calls):
    block, x = case(*shape)
    assert_as_in_float64(block, x)
    assert_as_in_float64(block, x, mask=-100.0 * (torch.rand(64, 64) < 0.5))
    assert len(calls) == 2


def test_it_is_right_without_wide_vectors(monkeypatch, calls):
    monkeypatch.setenv("CXX", "c++ -U__AVX512F__")
    monkeypatch.setattr(native, "_build", native._build.__wrapped__)
    assert_as_in_float64(*case())
    assert calls


def test_a_clips_result_depends_on_no_other_clip_and_no_number_of_threads():
    block, x = case()
    alone = block(x[2:], torch.ones(2, 1))
    x[1, 0, 0, 0] = torch.nan
    with using_threads(3):
        together = block(x, torch.ones(2, 3))
    assert together[2:].equal(alone) and together[1].isnan().any()


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.attention.register_forward_hook(lambda _, __, result: 2 * result),
        lambda block: block.attention_norm.register_forward_hook(lambda _, __, result: -result),
        lambda block: setattr(
            block.attention, "out", nn.Sequential(block.attention.out, nn.Tanh())
        ),
        lambda block: block.mlp[2].requires_grad_(),
    ],
)
def test_it_leaves_hooks_replaced_layers_and_gradients_to_pytorch(change, calls):
    block, x = case()
    change(block)
    assert_as_in_float64(block, x)
    assert not calls


def test_it_leaves_dropped_branches_to_pytorch(calls):
    assert_as_in_float64(*case(), scales=torch.tensor([[0, 1.25, 0], [1.25] * 3]))
    assert not calls


def test_a_kernel_that_is_wrong_on_this_machine_is_not_used(monkeypatch):
    block = SwinBlock(8, 2, 8, 0)
    monkeypatch.setattr(swin, "infer_block", lambda x, *_: x)
    swin._check_block.cache_clear()
    with pytest.raises(RuntimeError, match="differs from its reference"):
        use_kernels(block)
    assert not block.kernels
