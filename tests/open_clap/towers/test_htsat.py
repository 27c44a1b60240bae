import re

import pytest
import torch
from transformers import ClapAudioConfig, ClapAudioModel

from open_clap import FrontEndConfig, InputError, ModelConfig
from open_clap.audio.decode import read_audio
from open_clap.audio.fit import fit_clip
from open_clap.audio.logmel import LogMel
from open_clap.towers.registry import create_audio_tower
from tests.support.models import tiny_model

RENAMED = {
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
    "attention.out": "attention.output.dense",
    "attention.position_bias": "attention.self.relative_position_bias_table",
    "mlp.0": "intermediate.dense",
    "mlp.2": "output.dense",
    "input_norm": "batch_norm",
    "patch_embedding": "patch_embed.proj",
    "patch_norm": "patch_embed.norm",
}


def tower_like(reference, amodel):
    """Our tower with the weights of transformers' independent implementation."""
    theirs, layers = reference.audio_encoder.state_dict(), []
    for stage, depth in enumerate(reference.config.depths):
        layers += [f"{stage}.blocks.{block}" for block in range(depth)] + [f"{stage}.downsample"]
    tower, ours = create_audio_tower(ModelConfig(amodel=amodel)), {}
    for name in tower.state_dict():
        key = re.sub(r"(?<=^layers\.)\d+", lambda match: layers[int(match[0])], name)
        for old, new in RENAMED.items():
            key = key.replace(old, new)
        parts = [key.replace("qkv", f"self.{part}") for part in ("query", "key", "value")]
        ours[name] = torch.cat([theirs[part] for part in parts]) if "qkv" in key else theirs[key]
    tower.load_state_dict(ours)
    return tower.eval()


@torch.no_grad()
def assert_same_output(tower, reference, features):
    stacked = features[:, None].repeat(1, 4 if reference.config.enable_fusion else 1, 1, 1)
    expected = reference.eval()(stacked, is_longer=torch.zeros(len(features), 1, dtype=torch.bool))
    output = tower(features, torch.ones(features.shape[:2], dtype=torch.bool), None)
    torch.testing.assert_close(output.pooled, expected.pooler_output, atol=1e-4, rtol=1e-4)


def test_base_matches_transformers_with_random_weights():
    config = ClapAudioConfig(patch_embeds_hidden_size=128, hidden_size=1024, depths=[2, 2, 12, 2])
    reference = ClapAudioModel(config)
    for name, parameter in reference.named_parameters():
        if parameter.ndim == 1 or "bias" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    assert_same_output(tower_like(reference, "HTSAT-base"), reference, torch.randn(2, 1001, 64))


def test_tiny_matches_published_weights_on_real_audio(published, recordings):
    reference = ClapAudioModel.from_pretrained(published("laion/clap-htsat-fused"))
    paths = sorted((recordings / "esc10" / "audio").iterdir())[:2]
    clips = [torch.from_numpy(fit_clip(read_audio(p, 48000), 480000, "repeat")) for p in paths]
    features = LogMel(FrontEndConfig(mel_scale="htk"))(torch.stack(clips))
    assert_same_output(tower_like(reference, "HTSAT-tiny"), reference, features)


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
