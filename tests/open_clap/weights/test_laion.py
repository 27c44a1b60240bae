"""LAION-CLAP's format, against outputs and layouts recorded from its package (`laion_peer`)."""

import json
from pathlib import Path

import pytest
import torch

import open_clap
from open_clap import InputError, create_model, export_model, model_config
from open_clap.huggingface import ALIASES
from open_clap.towers.base import AudioInput
from open_clap.towers.registry import create_audio_tower
from open_clap.towers.transformer import ClipText
from open_clap.weights.laion_import import laion_name
from open_clap.weights.loading import SkipRandomInit
from open_clap.weights.locate import open_pretrained
from tests.support import laion_peer
from tests.support.models import unsettle
from tests.support.runs import assert_identical

RECORDED = json.loads(Path(laion_peer.__file__).with_name("laion_outputs.json").read_text())


def config_of(case, **more):
    amodel, fusion, tmodel = laion_peer.parse(case)
    fusing = {"enable_fusion": bool(fusion), "fusion_type": fusion}
    return model_config(amodel=amodel, tmodel=tmodel, **fusing, **more)


@pytest.mark.big
@pytest.mark.parametrize("case", laion_peer.AUDIO_CASES)
@torch.no_grad()
def test_audio_towers_compute_what_its_towers_do(case, tmp_path):
    config = config_of(case)
    with SkipRandomInit():
        tower = create_audio_tower(config).eval()
    theirs = {
        laion_name(f"audio_tower.{n}", config.amodel, None): v
        for n, v in tower.state_dict().items()
    }
    for name, value in theirs.items():
        laion_peer.fill(name, value)
    features, longer = (
        laion_peer.views() if config.fusion else (tower.front_end(laion_peer.waveforms()), None)
    )
    pooled = tower(AudioInput(features, None, None, longer)).pooled
    sums = pooled.unflatten(1, (4, -1)).sum(2).flatten().tolist()
    assert sums == pytest.approx(RECORDED["audio"][case], abs=2e-3)

    # Shapes alone tell the architecture.
    torch.save({n: torch.zeros(()).expand(v.shape) for n, v in theirs.items()}, tmp_path / "a.pt")
    settings = open_pretrained(tmp_path / "a.pt").settings
    assert (settings["amodel"], settings.get("fusion_type", "")) == (config.amodel, config.fusion)


@pytest.mark.parametrize("case", laion_peer.WHOLE_CASES)
def test_an_export_has_its_layout_and_comes_back_whole(published, case, tmp_path):
    tmodel = laion_peer.parse(case)[2]
    if tmodel == "transformer":
        model = create_model(
            config_of(case, tokenizer="bytes", text_max_length=77, force_quick_gelu=True)
        )
    else:
        published(ALIASES[tmodel])
        pooling = "padded_mean" if tmodel == "bart" else "auto"
        model = create_model(config_of(case, text_pooling=pooling))
    export_model(unsettle(model), tmp_path / "out", "laion")

    state = torch.load(tmp_path / "out" / "model.pt", mmap=True)["state_dict"]
    del state["text_branch.embeddings.position_ids"]  # As its loader does.
    if tmodel == "transformer":
        state["token_embedding.weight"] = ClipText(model.config, 49408).embedding.weight
    assert laion_peer.digest(state) == RECORDED["layouts"][case]
    back = open_clap.load(tmp_path / "out" / "model.pt")
    assert back.config == model.config
    assert_identical(back.state_dict(), model.state_dict())


@pytest.fixture
def checkpoint(tmp_path):
    """Write, as LAION-CLAP's trainer would, just the tensors that tell a model's kind."""
    from transformers.audio_utils import mel_filter_bank

    def write(fft=1024, fmax=14000):
        filters = mel_filter_bank(fft // 2 + 1, 64, 50, fmax, 48000, "slaney", "slaney")
        state = {f"audio_branch.conv_block{n}.conv1.weight": torch.zeros(1, 1) for n in range(1, 7)}
        state["audio_branch.logmel_extractor.melW"] = torch.tensor(filters, dtype=torch.float32)
        state["audio_projection.0.weight"] = torch.zeros(512, 1)
        state["text_branch.embeddings.word_embeddings.weight"] = torch.zeros(30522, 1)
        path = tmp_path / "checkpoints" / "epoch_3.pt"
        path.parent.mkdir(exist_ok=True)
        torch.save({"state_dict": {f"module.{n}": value for n, value in state.items()}}, path)
        return path

    return write


@pytest.mark.parametrize(
    ("stored", "amodel"),
    [
        ({}, "PANN-14"),
        ({"fft": 1536}, "PANN-14-win-1536"),
        ({"fmax": 18000}, "PANN-14-fmax-18k"),
        ({"fmax": 8000}, "PANN-14-fmax-8k-20s"),
    ],
)
def test_the_front_end_is_told_by_the_stored_filters(checkpoint, stored, amodel):
    expected = model_config(amodel=amodel, tmodel="bert", data_filling="repeatpad")
    assert model_config(**open_pretrained(checkpoint(**stored)).settings) == expected


def test_unknown_filters_are_refused(checkpoint):
    with pytest.raises(InputError, match="mel filters"):
        open_pretrained(checkpoint(fmax=13000))


def test_a_runs_parameters_give_its_filling(checkpoint, tmp_path):
    (tmp_path / "params.txt").write_text("amodel: PANN-14\ndata_filling: pad\nlogs: C:/logs\n")
    assert open_pretrained(checkpoint()).settings["data_filling"] == "pad"
