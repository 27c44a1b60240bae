import copy

import pytest
import torch

from open_clap import FrontEndConfig, InputError, ModelConfig
from open_clap.towers.registry import create_audio_tower
from open_clap.towers.swin import SwinBlock, use_kernels
from tests.support.models import tiny_model


@pytest.mark.parametrize(
    ("amodel", "dim", "millions"),
    [("HTSAT-tiny", 768, 30.24), ("HTSAT-base", 1024, 71.34), ("HTSAT-large", 2048, 277.61)],
)
def test_sizes_are_the_published_ones_less_the_tagging_head(amodel, dim, millions):
    with torch.device("meta"):
        tower = create_audio_tower(ModelConfig(amodel=amodel))
    head = (dim * 2 * 3 + 1) * 527 + (527 + 1) * 527
    assert tower.dim == dim
    assert round((sum(p.numel() for p in tower.parameters()) + head) / 1e6, 2) == millions


def test_drop_path_rises_with_depth_and_is_unbiased():
    scales = tiny_model(amodel="HTSAT-nano", drop_path=0.4).audio_tower._drop_path(20000)
    dropped = (scales == 0).float().mean((1, 2))
    assert dropped.tolist() == pytest.approx([0, 0.1, 0.2, 0.3, 0.4], abs=0.01)
    assert scales.mean((1, 2)).tolist() == pytest.approx([1] * 5, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "message"), [({"mels": 80}, "--mels"), ({"clip_seconds": 11}, "--clip-seconds")]
)
def test_a_spectrogram_that_cannot_be_folded_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        create_audio_tower(ModelConfig(front_end=FrontEndConfig(**changes)))


def test_a_spectrogram_is_folded_alike_with_and_without_a_gradient():
    tower = tiny_model(amodel="HTSAT-nano").audio_tower.eval()
    views = torch.randn(2, 4, len(tower.stretch), 256 * 256 // tower.stretch.shape[1])
    with torch.no_grad():
        inferred = tower._fold(views)
    torch.testing.assert_close(inferred, tower._fold(views.requires_grad_()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("scales", [[0, 1.25, 0], [1.25] * 3, [0] * 3])
def test_leaving_out_dropped_clips_is_the_same_as_scaling_by_zero(scales):
    block, x = SwinBlock(16, 2, 16, 4), torch.randn(3, 16, 16, 16, requires_grad=True)
    scales = torch.tensor([scales, [1.25, 0, 1.25]])
    first, second = scales[..., None, None, None]
    middle = x + first * block.attention(block.attention.qkv(block.attention_norm(x)))
    results = block(x, scales), middle + second * block.mlp(block.mlp_norm(middle))
    inputs, incoming = [x, *block.parameters()], torch.randn_like(x)
    found, expected = ([one, *torch.autograd.grad(one, inputs, incoming)] for one in results)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_published_model_hears_the_same_on_our_kernels_and_in_bf16(fused, recordings):
    files = sorted((recordings / "esc10").rglob("*.ogg"))[::80]
    expected, faster = fused.embed_audio(files), copy.deepcopy(fused)
    use_kernels(faster)
    assert len(files) == 3
    torch.testing.assert_close(faster.embed_audio(files), expected, rtol=0, atol=1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        assert (faster.embed_audio(files) * expected).sum(1).min() > 0.999


def test_kernels_are_refused_for_a_tower_that_has_none():
    with pytest.raises(InputError, match="--kernels has no effect"):
        use_kernels(tiny_model())
