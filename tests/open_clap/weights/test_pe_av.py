"""PE-AV against transformers, with random weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import open_clap
from tests.support.models import unsettle
from tests.support.runs import column, keywords
from training import Trainer

TEXTS = ["a hum", "a very high whistle"]


@pytest.fixture(scope="module")
def theirs(roberta, tmp_path_factory):
    import transformers

    torch.manual_seed(0)
    size = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    codec = {"encoder_hidden_size": 2, "downsampling_ratios": [8, 10, 4], "codebook_dim": 8}
    tokens = {"vocab_size": 300, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.PeAudioConfig(
        text_config={
            **size,
            **tokens,
            "cls_token_id": 0,
            "sep_token_id": 2,
            "initializer_range": 0.3,
        },
        audio_config={**size, "head_dim": 16, "dac_config": codec, "initializer_range": 0.3},
    )
    parts = (
        unsettle(transformers.PeAudioModel(config)),
        transformers.PeAudioFeatureExtractor(sampling_rate=16000, hop_length=320),
        transformers.AutoTokenizer.from_pretrained(roberta),
    )
    folder = tmp_path_factory.mktemp("pe")
    for part in parts:
        part.save_pretrained(folder)
    return folder, *parts


def test_a_batch_embeds_as_each_clip_does_in_transformers(theirs, tmp_path):
    folder, reference, extractor, tokenizer = theirs
    clips = [torch.randn(length).numpy() / 5 for length in (16000, 5003, 700, 100)]
    tokens = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        given = (extractor(clip, sampling_rate=16000, return_tensors="pt") for clip in clips)
        outputs = [reference(**tokens, **one) for one in given]
    audio = F.normalize(torch.cat([one.audio_embeds for one in outputs]))
    assert (audio @ audio.T).min() < 0.99

    # As the model for video saves them.
    shutil.copytree(folder, video := tmp_path / "video")
    description = json.loads((folder / "config.json").read_text())
    description["audio_video_config"] = {"audio_config": description.pop("audio_config")}
    (video / "config.json").write_text(json.dumps(description | {"model_type": "pe_audio_video"}))
    tensors = {
        f"audio_model.{k}": one for k, one in load_file(folder / "model.safetensors").items()
    }
    save_file(
        {**tensors, "video_model.video_head.proj.weight": torch.ones(2)},
        video / "model.safetensors",
    )

    open_clap.save(open_clap.load(folder), tmp_path / "ours")
    for model in map(open_clap.load, (folder, video, tmp_path / "ours")):
        torch.testing.assert_close(
            model.embed_audio(clips, sample_rate=16000), audio, atol=1e-4, rtol=0
        )
        text = F.normalize(outputs[0].text_audio_embeds)
        torch.testing.assert_close(model.embed_text(TEXTS), text, atol=1e-4, rtol=0)


def test_it_is_fine_tuned_and_teaches(theirs, table, tmp_path):
    """Both steps have the whole set, with nothing random, so the second's loss must be lower."""
    given = keywords(
        table, tmp_path / "tuned", model=None, pretrained=theirs[0], val_data=table, clip_seconds=2
    )
    given |= {"time_masks": 0, "mel_masks": 0}
    trainer = Trainer(**given | {"max_steps": 2, "lr": 1e-5, "warmup": 0, "global_batch_size": 48})
    assert trainer.fit()["sounds/num_samples"] == 48
    first, second = column(tmp_path / "tuned", "loss")
    assert second < first - 1e-4
    before, after = open_clap.load(theirs[0]).state_dict(), trainer.model.state_dict()
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {n for n in before if "dac_encoder" in n or "bottleneck" in n or n[-2:] == "_t"}

    Trainer(**keywords(table, tmp_path / "taught", teacher=theirs[0], max_steps=2)).fit()
    assert min(column(tmp_path / "taught", "term/teacher")) > 0
