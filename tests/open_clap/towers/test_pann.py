import pytest
import torch

from open_clap import InputError, ModelConfig, model_config
from open_clap.towers.registry import create_audio_tower
from tests.support.models import tiny_model


@pytest.mark.parametrize(
    ("amodel", "dim", "millions"),
    [("PANN-6", 512, 4.84), ("PANN-10", 1024, 20.44), ("PANN-14", 2048, 80.75)],
)
def test_sizes_are_the_published_ones_less_the_tagging_head(amodel, dim, millions):
    with torch.device("meta"):
        tower = create_audio_tower(ModelConfig(amodel=amodel))
    assert tower.dim == dim
    parameters = sum(parameter.numel() for parameter in tower.parameters())
    assert round((parameters + (dim + 1) * 527) / 1e6, 2) == millions


def test_a_variant_is_a_tower_and_its_front_end():
    config = model_config(amodel="PANN-14-fmax-8k-20s")
    front_end = config.front_end
    assert config.amodel == "PANN-14"
    assert (front_end.fmax, front_end.hop_samples, front_end.clip_samples) == (8000, 360, 960000)
    with pytest.raises(InputError, match="model_config"):
        create_audio_tower(ModelConfig(amodel="PANN-14-fmax-8k-20s"))


def test_a_spectrogram_that_pooling_would_empty_is_refused():
    with pytest.raises(InputError, match="at least 32 --mels"):
        tiny_model(amodel="PANN-10", mels=16)
