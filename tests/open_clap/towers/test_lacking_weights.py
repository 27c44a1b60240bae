"""transformers draws at random what an encoder's files lack. A tower must not start from that."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from open_clap import InputError, create_model, model_config
from open_clap.huggingface import allowing_lacking_weights, load_encoder
from tests.support.models import tiny_encoder, tiny_model
from tests.support.runs import assert_identical, train, unfinish, weights
from training.checkpoint import restore

QUERY = "encoder.layer.1.attention.self.query.weight"


def rewrite(folder, change):
    path = f"{folder}/model.safetensors"
    save_file(tensors := change(load_file(path)), path, {"format": "pt"})
    return tensors


def without(part):
    return lambda tensors: {name: one for name, one in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {f"a.b.{n}": one for n, one in tensors.items()}, r"missing; and \d+ more"),
        (without(QUERY), f"{QUERY} is missing"),
        (lambda tensors: tensors | {QUERY: torch.ones(3, 4)}, r"is \(3, 4\), not \(128, 128\)"),
    ],
)
def test_a_text_encoder_whose_weights_do_not_all_load_is_refused(
    roberta, tmp_path, change, message
):
    rewrite(folder := shutil.copytree(roberta, tmp_path / "text"), change)
    with pytest.raises(InputError, match=message):
        tiny_model(tmodel=str(folder))


def test_a_file_that_is_cut_off_is_refused(roberta, tmp_path):
    path = shutil.copytree(roberta, tmp_path / "text") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot load the text encoder"):
        tiny_model(tmodel=str(path.parent))


def test_an_audio_encoder_that_lacks_a_layer_is_refused(tmp_path):
    rewrite(tiny_encoder(tmp_path, "wav2vec2"), without("encoder.layers.1."))
    front_end = {"sample_rate": 16000, "fft_samples": 400, "hop_samples": 160, "fmax": 8000}
    with pytest.raises(InputError, match=r"audio encoder .*encoder.layers.1.* is missing"):
        create_model(model_config(amodel=str(tmp_path), tmodel="text-transformer", **front_end))


def test_a_pooler_may_be_absent(roberta, tmp_path):
    stored = rewrite(folder := shutil.copytree(roberta, tmp_path / "text"), without("pooler"))
    loaded = tiny_model(tmodel=str(folder)).text_tower.encoder.state_dict()
    assert torch.equal(loaded[QUERY], stored[QUERY])


def test_a_decoder_may_be_absent_unless_it_is_the_whole_model(tmp_path):
    size = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    for family in ("t5", "opt"):
        config = transformers.AutoConfig.for_model(family, **size)
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path / family)
    stored = rewrite(tmp_path / "t5", without("decoder."))
    loaded = load_encoder("text encoder", tmp_path / "t5", weights=True).state_dict()
    assert all(torch.equal(loaded[name], one) for name, one in stored.items())
    rewrite(tmp_path / "opt", without("decoder.layers."))
    with pytest.raises(InputError, match=r"decoder\.layers\.0"):
        load_encoder("text encoder", tmp_path / "opt", weights=True)


def test_a_run_that_began_with_such_an_encoder_still_resumes(roberta, table, tmp_path, monkeypatch):
    rewrite(folder := shutil.copytree(roberta, tmp_path / "text"), without(QUERY))
    run, extra = tmp_path / "run", f"--tmodel {folder} --freeze-text --max-steps 2 --save-every 1"
    with pytest.raises(InputError, match="is missing"):
        train(table, tmp_path / "refused", extra)
    with monkeypatch.context() as patch:
        lenient = allowing_lacking_weights(True)
        patch.setattr(restore, "allowing_lacking_weights", lambda _: lenient)
        train(table, run, extra)
    expected = {name: one.clone() for name, one in weights(run).items()}
    unfinish(run, keep_step=1)
    train(table, run, extra)
    assert_identical(weights(run), expected)
