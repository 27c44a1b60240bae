import hashlib

import onnxruntime
import pytest
import torch

import open_clap
from open_clap import InputError, create_model, export_model, model_config
from tests.support.models import TOWERS, tiny_encoder, tiny_model, unsettle
from tests.support.reference import CAPTIONS, Reference, some_recordings
from tests.support.runs import assert_identical


def test_an_unfused_model_from_scratch_goes_to_transformers_and_back(
    published, recordings, tmp_path, monkeypatch
):
    published("roberta-base")
    roberta = tiny_encoder(tmp_path / "roberta", "roberta")
    settings = {"sample_rate": 16000, "fft_samples": 512, "hop_samples": 160, "fmax": 7000}
    config = model_config(tmodel=roberta, text_pooling="pooler", clip_seconds=6, **settings)
    model = unsettle(create_model(config))
    export_model(model, tmp_path / "out", "transformers")

    reference, paths = Reference(tmp_path / "out"), some_recordings(recordings)[:3]
    assert not any(reference.report.values())
    expected = reference.audio(paths, monkeypatch)
    torch.testing.assert_close(model.embed_audio(paths), expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(model.embed_text(CAPTIONS), reference.text(CAPTIONS))
    back = open_clap.load(tmp_path / "out")
    assert back.config.front_end == config.front_end
    assert_identical(back.state_dict(), model.state_dict())


@pytest.mark.parametrize("format", ["transformers", "laion"])
def test_a_frame_head_is_left_out_with_a_warning(published, tmp_path, monkeypatch, caplog, format):
    published("roberta-base")
    # A folder of that name wins over the Hub.
    monkeypatch.chdir(tmp_path)
    tiny_encoder(tmp_path / "roberta-base", "roberta")
    model = create_model(model_config(frame_head=True))
    export_model(model, tmp_path / "out", format)
    assert "no place for the frame head" in caplog.text
    back = open_clap.load(next(tmp_path.glob("out/*.pt"), tmp_path / "out"))
    whole = model.state_dict().items()
    assert_identical(back.state_dict(), {n: one for n, one in whole if "frame_head" not in n})


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"amodel": "PANN-6", "tmodel": "transformer", "tokenizer": "bytes"},
        {"amodel": "openai/whisper-tiny", "fft_samples": 400},
    ],
    ids=["from scratch", "PANN and CLIP", "Whisper"],
)
def test_onnx_agrees_at_other_sizes(published, tmp_path, changes):
    if "/" in changes.get("amodel", ""):
        published(changes["amodel"])
    model = unsettle(tiny_model(**changes))
    export_model(model, tmp_path / "out", "onnx")
    for batch in (1, 5):
        lengths = torch.randint(1000, 16000, (batch,))
        waveform = 0.1 * torch.randn(batch, 16000) * (torch.arange(16000) < lengths[:, None])
        ids, mask = model.tokenizer(["rain" * 9 * count for count in range(batch)])
        inputs = {"waveform": waveform, "lengths": lengths}
        inputs |= {"input_ids": ids, "attention_mask": mask.long()}
        expected = {
            "audio": model.encode_audio(waveform, lengths),
            "text": model.encode_text(ids, mask),
        }
        for tower, rows in expected.items():
            session = onnxruntime.InferenceSession(tmp_path / "out" / f"{tower}.onnx")
            feed = {one.name: inputs[one.name].numpy() for one in session.get_inputs()}
            found = torch.from_numpy(session.run([f"{tower}_embeds"], feed)[0])
            torch.testing.assert_close(found, rows, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("transformers", {}, "HTS-AT audio tower, not spectrogram.*RoBERTa text tower, not text-"),
        (
            "transformers",
            {"amodel": "PANN-6", "enable_fusion": True, "fusion_type": "daf_1d"},
            "daf_1d",
        ),
        ("transformers", {"amodel": "HTSAT-nano", "mel_scale": "htk"}, "slaney without"),
        ("laion", {}, "HTS-AT or PANN audio tower, not spectrogram.*not text-transformer"),
        (
            "laion",
            {"amodel": "PANN-6", "tmodel": "transformer", "tokenizer": "bytes"},
            "--embed-dim 512, not 16",
        ),
        ("gguf", {}, "one of transformers, laion"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_nothing_is_left(
    tmp_path, format, changes, message
):
    model = create_model(model_config(**TOWERS | changes))
    with pytest.raises(InputError, match=message):
        export_model(model, tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


def test_the_card_has_results_and_checksums_but_no_path_or_markup(tmp_path):
    run = tmp_path / "<b>run"
    run.mkdir()
    (run / "results.jsonl").write_text('{"step": 9, "epoch": 1, "a|b/zero_shot_acc": 0.625}\n')
    export_model(tiny_model(), tmp_path / "out", "open_clap", source=str(run))
    card = (tmp_path / "out" / "README.md").read_text()
    checksum = hashlib.sha256((tmp_path / "out" / "model.safetensors").read_bytes()).hexdigest()
    assert checksum in card and r"| a\|b/zero_shot_acc | 0.625 |" in card
    assert "from &lt;b&gt;run." in card and str(tmp_path) not in card
