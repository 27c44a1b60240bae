"""Fine-tune the published model, and take the result elsewhere."""

import json
from dataclasses import replace

import onnxruntime
import pytest

import open_clap
from open_clap.audio.decode import read_audio
from tests.support.models import FUSED
from tests.support.ranks import spawn
from tests.support.reference import CAPTIONS, Reference, cosines, some_recordings
from tests.support.runs import assert_identical, records
from training.checkpoint.restore import starting_model
from training.settings.flags import parse_settings

pytestmark = pytest.mark.big


@pytest.fixture(scope="module")
def run(published, recordings, tmp_path_factory):
    published(FUSED)
    folder, paths = tmp_path_factory.mktemp("finetune"), some_recordings(recordings)
    rows = [f"{path},{label}" for path, label in zip(paths, ("a", "b", "c", "d"), strict=True)]
    (folder / "train.csv").write_text("\n".join(["audio,label", *rows]))
    arguments = "--config finetune --global-batch-size 4 --max-steps 2 --warmup 1 --precision fp32"
    data = ["--train-data", folder / "train.csv", "--val-data", folder / "train.csv"]
    spawn([*arguments.split(), *data, "--output", folder / "run"], processes=2)
    return folder / "run"


def export(run, format, *more):
    arguments = ["export", "--pretrained", run, "--format", format, "--output", run.parent / format]
    assert "README.md" in json.loads(spawn([*arguments, *more], module="open_clap").stdout)["files"]
    return run.parent / format


def test_step_0_is_the_published_model_and_training_moves_it(run, fused, recordings):
    start = starting_model(parse_settings(["--config", str(run / "config.yaml")]).start)
    assert start.config == replace(fused.config, drop_path=0)
    assert_identical(start.state_dict(), fused.state_dict())

    paths, (first, *_, last) = some_recordings(recordings), records(run, "results")
    scores = (
        fused.embed_text([f"This is a sound of {x}." for x in "abcd"]) @ fused.embed_audio(paths).T
    )
    ranks = (scores >= scores.diag()[:, None]).sum(1).float()
    assert (first["step"], last["step"]) == (0, 2)
    assert first["train/text_to_audio_mean_rank"] == ranks.mean()
    assert max(cosines(open_clap.load(run).embed_audio(paths), fused.embed_audio(paths))) < 0.9999


def test_the_export_loads_whole_in_transformers_and_agrees(run, recordings, monkeypatch):
    model, paths = open_clap.load(run), some_recordings(recordings)
    reference = Reference(export(run, "transformers"))
    assert not any(reference.report.values())
    assert min(cosines(model.embed_audio(paths), reference.audio(paths, monkeypatch))) > 0.99999
    assert min(cosines(model.embed_text(CAPTIONS), reference.text(CAPTIONS))) > 0.99999
    assert reference.model.logit_scale_a == model.logit_scale_a


def test_the_onnx_audio_tower_agrees_in_8_bits(run, recordings):
    model, folder = open_clap.load(run), export(run, "onnx", "--int8", "--labels", "music")
    assert (folder / "audio.onnx").stat().st_size < 45e6
    clip = read_audio(recordings / "formats" / "music.flac", 48000)[None, :480000]
    (audio,) = onnxruntime.InferenceSession(folder / "audio.onnx").run(None, {"waveform": clip})
    assert cosines(audio, model.embed_audio(clip, sample_rate=48000))[0] > 0.995
