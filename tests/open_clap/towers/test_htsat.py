import pytest
import torch

from open_clap import FrontEndConfig, InputError, ModelConfig
from open_clap.towers.registry import create_audio_tower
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
