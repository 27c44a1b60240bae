import shutil
import sys

import onnxruntime
import pytest
import torch

import open_clap
from open_clap import InputError, create_model, export_model, model_config
from open_clap.config import History, Stage, TrainingNotes, same_tower
from open_clap.export import formats
from open_clap.weights.history import attach, history_of
from tests.support.models import TOWERS, tiny_encoder, tiny_model, unsettle
from tests.support.reference import CAPTIONS, Reference, some_recordings
from tests.support.runs import ROOT, assert_identical


def holding(text, folder):
    """List the files in a folder that have this text or path in them."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if str(text).encode() in path.read_bytes()]


def run_graph(path, **inputs):
    feed = {name: one.numpy() for name, one in inputs.items()}
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, feed)[0])


def test_an_unfused_model_from_scratch_goes_to_transformers_and_back(
    published, recordings, tmp_path, monkeypatch
):
    published("roberta-base")
    roberta = tiny_encoder(tmp_path / "roberta", "roberta")
    settings = {"sample_rate": 16000, "fft_samples": 512, "hop_samples": 160, "fmax": 7000}
    config = model_config(tmodel=roberta, text_pooling="pooler", clip_seconds=6, **settings)
    model = unsettle(create_model(config))
    export_model(model, tmp_path / "out", "transformers")
    assert not holding(tmp_path, tmp_path / "out")

    reference, paths = Reference(tmp_path / "out"), some_recordings(recordings)[:3]
    assert not any(reference.report.values())
    expected = reference.audio(paths, monkeypatch)
    torch.testing.assert_close(model.embed_audio(paths), expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(model.embed_text(CAPTIONS), reference.text(CAPTIONS))
    back = open_clap.load(tmp_path / "out")
    assert back.config.front_end == config.front_end
    assert_identical(back.state_dict(), model.state_dict())


@pytest.mark.parametrize("format", ["transformers", "laion"])
def test_a_frame_head_is_left_out_only_if_asked_and_all_else_comes_back(
    published, tmp_path, monkeypatch, format
):
    published("roberta-base")
    # A folder of that name wins over the Hub.
    monkeypatch.chdir(tmp_path)
    tiny_encoder(tmp_path / "roberta-base", "roberta")
    length = 50 if format == "transformers" else 77
    model = create_model(model_config(frame_head=True, text_max_length=length))
    model.set_logit_bias(-3)
    model.notes = TrainingNotes(prompts=("a {}",))
    attach(model, History(stages=(Stage("Training", {}, {"a/zero_shot_acc": 1, "a/psds1": 1}),)))
    with pytest.raises(InputError, match="cannot hold the frame head: give --drop-head"):
        export_model(model, tmp_path / "out", format)
    export_model(model, tmp_path / "out", format, drop_head=True)
    assert model.frame_head and model.config.frame_head and not holding(tmp_path, tmp_path / "out")

    back = open_clap.load(next(tmp_path.glob("out/*.pt"), tmp_path / "out"))
    whole = model.state_dict().items()
    assert_identical(back.state_dict(), {n: one for n, one in whole if "frame_head" not in n})
    assert back.notes == model.notes and back.config.text_max_length == length
    assert history_of(back).stages[-1].scores == {"a/zero_shot_acc": 1}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"amodel": "PANN-6", "tmodel": "transformer", "tokenizer": "bytes"},
        {"amodel": "openai/whisper-tiny", "fft_samples": 400, "text_pooling": "pooler"},
    ],
    ids=["from scratch", "PANN and CLIP", "Whisper and RoBERTa"],
)
def test_onnx_agrees_at_other_sizes(published, roberta, tmp_path, changes):
    if "/" in changes.get("amodel", ""):
        published(changes["amodel"])
        changes = changes | {"tmodel": roberta}
    model = unsettle(tiny_model(**changes))
    export_model(model, tmp_path / "out", "onnx")
    for private in (ROOT, sys.prefix, '.py"', "return self."):
        assert not holding(private, tmp_path / "out")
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


def test_onnx_keeps_fusion_and_the_frame_head(tmp_path):
    model = unsettle(tiny_model(amodel="PANN-nano", enable_fusion=True, frame_head=True))
    export_model(model, out := tmp_path / "out", "onnx")
    # One clip; the shortest that is fused; and two whose crops have uneven room.
    for samples in (16000, 16320, 17000, 70001):
        waveform = torch.randn(2, samples) * torch.linspace(0, 0.3, samples)
        expected = model.embed_audio([*waveform], sample_rate=16000)
        found = run_graph(out / "audio.onnx", waveform=waveform)
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    run, mixed = open_clap.load(out), [waveform[0], waveform[1, :5000]]
    found, expected = (one.embed_audio(mixed, sample_rate=16000) for one in (run, model))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(run.embed_text(CAPTIONS), model.embed_text(CAPTIONS))

    waveform, text = 0.1 * torch.randn(1, 16000), model.embed_text("rain")
    frames = run_graph(out / "frames.onnx", waveform=waveform, lengths=torch.tensor([16000]))
    expected = model.encode_frames(waveform, torch.tensor([16000])).logits(text[None])
    found = frames[..., :-1] @ text.T + frames[..., -1:]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("format", ["open_clap", "sentence-transformers"])
def test_towers_from_files_leave_no_path_and_still_load(roberta, tmp_path, format):
    code = shutil.copy(ROOT / "examples" / "gru_tower.py", tmp_path)
    encoder = tiny_encoder(tmp_path / "hubert", "hubert")
    for name, amodel in {"own": f"{code}:GRUTower", "encoder": encoder}.items():
        model = tiny_model(amodel=amodel, tmodel=roberta, fft_samples=400).eval()
        export_model(model, out := tmp_path / name, format)
        assert not holding(tmp_path.parent, out) and not holding("class GRUTower", out)
        shutil.copy(code, out)
        back = open_clap.load(out, trust_code=True)
        assert_identical(back.state_dict(), model.state_dict())
        assert_identical(back.embed_text("rain"), model.embed_text("rain"))
        assert same_tower(back.config.tmodel, roberta)


def test_a_laion_export_takes_a_tokenizer_from_a_folder_along(roberta, tmp_path):
    towers = {"amodel": "PANN-6", "tmodel": "transformer", "tokenizer": roberta}
    model = create_model(model_config(**towers))
    export_model(model, tmp_path / "out", "laion")
    assert not holding(roberta, tmp_path / "out")
    back = open_clap.load(tmp_path / "out" / "model.pt")
    assert_identical(back.embed_text("rain"), model.embed_text("rain"))


def test_an_export_never_touches_files_that_it_did_not_write(tmp_path, monkeypatch):
    out, write = tmp_path / "out", formats.WRITERS["open_clap"]

    def overtaken(model, folder):
        monkeypatch.undo()
        usage = write(model, folder)
        export_model(tiny_model(embed_dim=8), out, "open_clap")
        return usage

    monkeypatch.setitem(formats.WRITERS, "open_clap", overtaken)
    for message in ("Directory not empty", "exists and is not an empty folder"):
        with pytest.raises(InputError, match=message):
            export_model(tiny_model(), out, "open_clap")
        assert [*tmp_path.iterdir()] == [out] and open_clap.load(out).config.embed_dim == 8


def test_a_probes_classifier_is_left_out_only_if_asked(tmp_path):
    model = open_clap.load(probe := ROOT / "tests/formats/version_1/probe")
    with pytest.raises(InputError, match=r"is a probe.*--drop-head"):
        export_model(model, tmp_path / "out", "open_clap", str(probe))
    export_model(model, tmp_path / "out", "open_clap", str(probe), drop_head=True)
    assert_identical(open_clap.load(tmp_path / "out").state_dict(), model.state_dict())
