import json

import pytest
import torch

import open_clap
import open_clap.huggingface
from open_clap import InputError
from tests.support.models import tiny_model
from tests.support.runs import assert_identical, launch


@pytest.fixture
def saved(tmp_path):
    open_clap.save(tiny_model(), tmp_path / "model")
    return tmp_path / "model"


def test_a_round_trip_keeps_settings_weights_and_statistics(tmp_path):
    model = tiny_model(amodel="HTSAT-nano")
    model.encode_audio(torch.randn(2, 16000))
    open_clap.save(model, tmp_path / "model")
    for path in (tmp_path, tmp_path / "model"):
        loaded = open_clap.load(path)
        assert loaded.config == model.config and not loaded.training
        assert_identical(loaded.state_dict(), model.state_dict())


def test_a_model_loads_with_no_network_and_no_cache(published, tmp_path):
    expected = []
    for number, (setting, name) in enumerate(
        [("tmodel", "roberta"), ("tmodel", "bart"), ("tokenizer", "bert")]
    ):
        published(open_clap.huggingface.ALIASES[name])
        open_clap.save(model := tiny_model(**{setting: name}), tmp_path / str(number))
        expected.append(model.embed_text("A dog barks"))
    (tmp_path / "embed.py").write_text(
        "import open_clap\n"
        "print([open_clap.load(name).embed_text('A dog barks').tolist() for name in '012'])\n"
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    result = launch([], module="embed", env=offline, cwd=tmp_path)
    torch.testing.assert_close(torch.tensor(json.loads(result.stdout)), torch.stack(expected))


def test_layers_that_the_source_lacks_start_random(saved):
    assert open_clap.load(saved, clap_mlploss=True).audio_transform[0].weight.all()
    assert open_clap.load(saved, embed_dim=7, skip_mismatch=True).text_projection[0].weight.all()


def test_saving_never_overwrites(saved):
    before = (saved / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="exists"):
        open_clap.save(tiny_model(), saved)
    assert (saved / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "cannot read the weights"),
        ("model.safetensors", "cut", "cannot read the weights"),
        ("config.json", None, "neither a model folder"),
        ("config.json", "{", "does not describe"),
        ("config.json", '{"format_version": 99}', "format version 99.*upgrade"),
    ],
)
def test_a_damaged_or_newer_folder_is_explained(saved, name, content, message):
    (saved / name).unlink() if content is None else (saved / name).write_text(content)
    with pytest.raises(InputError, match=message):
        open_clap.load(saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"audio_heads": 2}, "--audio-heads 4, not 2"),
        ({"text_depth": 2}, "blocks.1.* is missing"),
        ({"embed_dim": 8}, r"audio_projection.* is \(16"),
    ],
)
def test_settings_that_the_weights_cannot_follow_are_refused(saved, changes, message):
    with pytest.raises(InputError, match=message):
        open_clap.load(saved, **changes)
