import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from open_clap import InputError
from open_clap.huggingface import ALIASES
from tests.support.models import FUSED, tiny_encoder, tiny_model

CAPTIONS = ["rain", "A dog barks twice, far away, and then a café door slams"]


@pytest.mark.parametrize(
    ("tmodel", "pooling", "expected"),
    [
        ("bert", "auto", lambda output: output.pooler_output[0]),
        ("roberta", "cls", lambda output: output.last_hidden_state[0, 0]),
        ("bart", "auto", lambda output: output.last_hidden_state[0].mean(0)),
        ("distilbert/distilbert-base-uncased", "auto", lambda o: o.last_hidden_state[0].mean(0)),
        ("distilbert/distilgpt2", "auto", lambda output: output.last_hidden_state[0, -1]),
        ("google-t5/t5-small", "mean", lambda output: output.last_hidden_state[0].mean(0)),
    ],
)
def test_a_padded_batch_matches_each_caption_alone(published, tmodel, pooling, expected):
    folder = published(ALIASES.get(tmodel, tmodel))
    model = tiny_model(tmodel=tmodel, text_pooling=pooling)
    assert all(module.training for module in model.modules())
    pooled = model.eval().text_tower(*model.tokenizer(CAPTIONS)).pooled

    reference, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    reference = reference.encoder if reference.config.is_encoder_decoder else reference
    for caption, row in zip(CAPTIONS, pooled, strict=True):
        alone = reference(tokenizer(caption, return_tensors="pt").input_ids)
        torch.testing.assert_close(row, expected(alone), atol=1e-4, rtol=1e-4)

    pooled.sum().backward()
    assert [name for name, p in model.text_tower.named_parameters() if p.grad is None] == []
    assert len(model.text_tower.blocks()) == reference.config.num_hidden_layers


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"text_pooling": "pooler"}, "has no pooler"), ({"text_max_length": 600}, "512 tokens")],
)
def test_settings_that_the_encoder_cannot_follow_are_refused(published, changes, message):
    with pytest.raises(InputError, match=message):
        tiny_model(tmodel=published("distilbert/distilbert-base-uncased"), **changes)


def test_padded_mean_counts_the_padding(published):
    folder = published(ALIASES["bart"])
    model = tiny_model(tmodel="bart", text_pooling="padded_mean").eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    padded = tokenizer(CAPTIONS, padding="max_length", max_length=77, return_tensors="pt")
    expected = AutoModel.from_pretrained(folder).encoder(**padded).last_hidden_state.mean(1)
    pooled = model.text_tower(*model.tokenizer(CAPTIONS)).pooled
    torch.testing.assert_close(pooled, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("tmodel", "message"),
    [("distilbert/distilgpt2", "left to right"), (FUSED, "not a text model; --pretrained-text")],
)
def test_a_model_of_the_wrong_kind_is_refused(published, tmodel, message):
    with pytest.raises(InputError, match=message):
        tiny_model(tmodel=published(tmodel), text_pooling="cls")


def test_a_folder_without_an_encoder_is_named(tmp_path):
    with pytest.raises(InputError, match=f"cannot load .*{tmp_path}"):
        tiny_model(tmodel=str(tmp_path))


def test_an_encoder_loads_in_silence(published, tmp_path, capfd):
    published("roberta-base")
    folder = tiny_encoder(tmp_path, "roberta")
    capfd.readouterr()
    tiny_model(tmodel=folder)
    assert capfd.readouterr().err == ""


def test_an_encoder_takes_no_kernels_from_the_hub(published, tmp_path):
    published("roberta-base")
    model = tiny_model(tmodel=tiny_encoder(tmp_path, "roberta"))
    assert not model.eval().train().text_tower.encoder.use_kernels
