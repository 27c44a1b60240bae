"""`--pretrained`, `--pretrained-audio`, `--pretrained-text` and `--skip-mismatch`."""

import json
import logging

import numpy as np
import pytest
import torch

import open_clap
from open_clap import InputError, ModelConfig
from open_clap.towers.registry import create_audio_tower
from open_clap.weights.laion_import import laion_name
from tests.support.models import FUSED, tiny_model, unsettle
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, launch, weights
from training.checkpoint.restore import starting_model
from training.settings.flags import parse_settings

SMALL_TEXT = "--tmodel text-transformer --text-width 32 --text-depth 1"


def start(arguments):
    return starting_model(parse_settings(arguments.split()).start)


def audio_checkpoint(path, amodel, layout):
    """Save a random tower as one of the published trainers would; return its weights."""
    state = unsettle(create_audio_tower(ModelConfig(amodel=amodel))).state_dict()
    bare = {
        laion_name(f"audio_tower.{n}", amodel, None).partition(".")[2]: v for n, v in state.items()
    }
    bare["fc_audioset.weight" if "PANN" in amodel else "tscam_conv.weight"] = torch.zeros(527, 8)
    # These were trained at 32 kHz, with filters that a CLAP model has no use for.
    bare["logmel_extractor.melW"] = torch.rand(513, 64)

    def prefixed(prefix):
        return {prefix + name: value for name, value in bare.items()}

    content = {
        "lightning": {"state_dict": prefixed("sed_model."), "best_model_score": np.float64(0.4)},
        "panns": {"model": bare, "iteration": 9, "sampler": {"pointers": np.arange(3)}},
        "finetuned": prefixed("audio_branch."),
        "probe": {
            "state_dict": prefixed("module.clap_model.audio_branch.")
            | {"module.lp_layer.bias": torch.ones(3)}
        },
    }[layout]
    torch.save(content, path, _use_new_zipfile_serialization=layout != "panns")
    return state


@pytest.mark.parametrize(
    ("amodel", "layout"),
    [
        *[("HTSAT-tiny", layout) for layout in ("lightning", "finetuned")],
        *[("PANN-6", layout) for layout in ("lightning", "panns", "probe")],
    ],
)
def test_an_audio_checkpoint_in_each_layout_starts_its_tower(tmp_path, amodel, layout):
    expected = audio_checkpoint(tmp_path / "any-name", amodel, layout)
    model = start(f"--pretrained-audio {tmp_path / 'any-name'} {SMALL_TEXT}")
    assert model.config.amodel == amodel
    assert_identical(model.audio_tower.state_dict(), expected)
    with pytest.raises(InputError, match=r"no text tower; .* --pretrained-audio"):
        open_clap.load(tmp_path / "any-name")


def test_a_fused_run_starts_from_a_tower_without_fusion(table, tmp_path):
    expected = audio_checkpoint(tmp_path / "a.ckpt", "HTSAT-tiny", "lightning")
    arguments = f"--pretrained-audio {tmp_path / 'a.ckpt'} --enable-fusion {SMALL_TEXT} --lr 0"
    arguments += f" --train-data {table} --batch-size 2 --max-steps 1 --output {tmp_path / 'run'}"
    spawn(arguments.split())
    found = weights(tmp_path / "run")
    assert "audio_tower.fusion.gate.here.0.weight" in found
    assert_identical(found["audio_tower.norm.bias"], expected["norm.bias"])
    front_end = json.loads((tmp_path / "run/model/config.json").read_text())["front_end"]
    assert (front_end["data_truncating"], front_end["mel_scale"]) == ("fusion", "htk")


def test_each_tower_comes_from_its_own_source_with_its_settings(fused, tmp_path):
    open_clap.save(own := tiny_model(), tmp_path / "own")
    model = start(f"--pretrained-audio {FUSED} --pretrained-text {tmp_path / 'own'}")
    assert model.config.front_end == fused.config.front_end
    assert_identical(model.audio_tower.state_dict(), fused.audio_tower.state_dict())
    assert_identical(model.text_tower.state_dict(), own.text_tower.state_dict())
    assert not torch.equal(model.audio_projection[0].weight, fused.audio_projection[0].weight)

    model = start(f"--pretrained-audio {tmp_path / 'own'} --pretrained-text {FUSED}")
    assert_identical(model.text_tower.state_dict(), fused.text_tower.state_dict())
    assert model.config.front_end == own.config.front_end


def test_a_mismatch_is_an_error_unless_skipped_and_listed(tmp_path, caplog):
    open_clap.save(saved := tiny_model(text_depth=2), tmp_path / "own")
    arguments = f"--pretrained {tmp_path / 'own'} --embed-dim 8 --text-depth 1 --audio-heads 2"
    with pytest.raises(InputError, match="--audio-heads 4, not 2"):
        start(arguments)
    with caplog.at_level(logging.WARNING):
        model = start(f"{arguments} --skip-mismatch")
    assert "the whole audio tower" in caplog.text
    assert "text_projection.0.weight is (16, 32), not (8, 32)" in caplog.text
    assert "text_tower.transformer.blocks.1.qkv.weight has no place" in caplog.text
    assert_identical(model.text_tower.embedding.weight, saved.text_tower.embedding.weight)


def test_after_a_download_training_needs_no_network(published, table, tmp_path):
    published("openai/whisper-tiny"), published("distilbert/distilgpt2")
    env = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    arguments = "--config small --amodel openai/whisper-tiny --tokenizer distilbert/distilgpt2"
    arguments += f" --train-data {table} --batch-size 2 --max-steps 1 --output {tmp_path / 'run'}"
    arguments += " --clip-seconds 1"
    offline = env | {"HF_HUB_OFFLINE": "1"}
    assert "cannot load" in launch(arguments.split(), env=offline, status=2).stderr
    launch(["download", *arguments.split()], module="open_clap", env=env)
    assert not (tmp_path / "run").exists()
    launch(arguments.split(), env=offline)
