import csv
import json

import pytest
import torch
from transformers import AutoTokenizer, ClapConfig, ClapFeatureExtractor, ClapModel, ClapProcessor

import open_clap
from open_clap import InputError
from tests.support.models import FUSED, unsettle
from tests.support.reference import CAPTIONS, Reference, cosines, some_recordings
from tests.support.runs import assert_identical


def test_published_weights_give_the_embeddings_of_transformers(fused, recordings, monkeypatch):
    reference, paths = Reference(FUSED), some_recordings(recordings)
    assert min(cosines(fused.embed_text(CAPTIONS), reference.text(CAPTIONS))) > 0.99999
    assert min(cosines(fused.embed_audio(paths), reference.audio(paths, monkeypatch))) > 0.99999
    assert fused.logit_scale_a.exp().item() == pytest.approx(27.85, abs=0.01)


def test_zero_shot_on_environmental_sounds(fused, recordings):
    with (recordings / "esc10" / "test.csv").open() as file:
        truth = {recordings / "esc10" / row["audio"]: row["label"] for row in csv.DictReader(file)}
    some = dict(list(truth.items())[::8])
    guesses = [next(iter(scores)) for scores in fused.classify(some, sorted(set(truth.values())))]
    assert len(guesses) == 10 and sum(map(str.__eq__, guesses, some.values())) >= 9


def test_an_embedding_is_the_same_alone_in_any_batch_and_every_time(fused, recordings):
    for embed, items in (
        (fused.embed_audio, some_recordings(recordings)),
        (fused.embed_text, CAPTIONS),
    ):
        together = embed(items)
        assert_identical(embed(items), together)
        for other in (embed(items[::-1], batch_size=3).flip(0), torch.cat([*map(embed, items)])):
            torch.testing.assert_close(other, together, atol=1e-5, rtol=0)


@pytest.fixture
def unfused_base(published, tmp_path):
    """A random model with its own front end, in the older of transformers' two weight files."""
    audio = {"patch_embeds_hidden_size": 128, "hidden_size": 1024, "depths": [2, 2, 12, 2]}
    text = {"hidden_size": 48, "num_hidden_layers": 2, "intermediate_size": 64}
    model = unsettle(ClapModel(ClapConfig(audio_config=audio, text_config=text, projection_dim=24)))
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    extractor = ClapFeatureExtractor(truncation="rand_trunc", padding="repeat", frequency_max=12000)
    tokenizer = AutoTokenizer.from_pretrained(published(FUSED))
    ClapProcessor(feature_extractor=extractor, tokenizer=tokenizer).save_pretrained(tmp_path)
    return tmp_path


def test_size_and_front_end_are_inferred(unfused_base, recordings, monkeypatch):
    model, reference = open_clap.load(unfused_base), Reference(unfused_base)
    paths = some_recordings(recordings)[1:3]
    assert model.config.amodel == "HTSAT-base" and not model.config.enable_fusion
    expected = reference.audio(paths, monkeypatch)
    torch.testing.assert_close(model.embed_audio(paths), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.embed_text(CAPTIONS), reference.text(CAPTIONS))

    config = unfused_base / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"projection_hidden_act": "gelu"})
    )
    with pytest.raises(InputError, match="projection_hidden_act"):
        open_clap.load(unfused_base)


def test_an_encoder_is_not_taken_for_a_clap_model(published):
    with pytest.raises(InputError, match="is a roberta model, not a CLAP model"):
        open_clap.load(published("roberta-base"))


def test_sharded_weights_on_disk_and_on_a_server(unfused_base, server):
    expected = open_clap.load(unfused_base).state_dict()
    ClapModel.from_pretrained(unfused_base).save_pretrained(unfused_base, max_shard_size="40MB")
    (unfused_base / "pytorch_model.bin").unlink()
    parts = sorted(unfused_base.glob("model-*.safetensors"))
    assert len(parts) > 2
    assert_identical(open_clap.load(unfused_base).state_dict(), expected)
    assert_identical(open_clap.load(f"{server.url}/").state_dict(), expected)
    parts[1].unlink()
    with pytest.raises(InputError, match=parts[1].name):
        open_clap.load(unfused_base)
