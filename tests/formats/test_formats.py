"""What a release wrote opens in every later one. Change the code to pass these, not the samples."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest

import open_clap
from open_clap import InputError
from tests.formats import samples, stopped_runs
from tests.support.runs import column, snapshot
from tests.support.sources import write_tar

VERSIONS = sorted(Path(__file__).parent.glob("version_*"))
# Version 2 is only of some models and checkpoints.
RELEASED = [folder for folder in VERSIONS if (folder / "run").is_dir()]
NEWER = "format version 99, and this open_clap reads up to [12]: upgrade open_clap"


@pytest.fixture(params=RELEASED, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """What the release computed. The working folder is a copy of what it wrote."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    return json.loads(Path("expected.json").read_text())


def test_there_are_samples_of_the_present_format():
    assert VERSIONS[-1].name == f"version_{open_clap.weights.folder.FORMAT_VERSION}"


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_lora_run_loads_and_resumes(expected, version):
    shutil.rmtree("lora-run")
    shutil.copytree(version / "lora-run", "lora-run")
    then = json.loads((version / "lora-run" / "expected.json").read_text())
    assert samples.embeddings("lora-run/checkpoints/step_000000003") == pytest.approx(
        then["at_3"], abs=1e-5
    )
    assert samples.train_lora() == pytest.approx(then["losses"], rel=1e-4)
    assert "Resuming from step 3" in Path("lora-run/out.log").read_text()


@pytest.mark.parametrize("name", stopped_runs.RUNS)
def test_a_stopped_run_resumes_with_the_same_numbers(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stopped"), tmp_path / "release"))
    expected = json.loads(Path("expected.json").read_text())[name]
    assert stopped_runs.train(name) == pytest.approx(expected, rel=1e-4)
    assert "Resuming from step 3" in Path(name, "out.log").read_text()


def test_a_streamed_run_resumes_at_its_step(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stopped"), tmp_path / "release"))
    before = column(Path("streamed"), "loss")
    assert (found := stopped_runs.train("streamed"))[:3] == before[:3] and len(found) == 6
    assert "Resuming from step 3" in Path("streamed/out.log").read_text()


def test_a_frame_head_gives_what_it_did():
    expected = json.loads((VERSIONS[1] / "expected.json").read_text())
    assert samples.frame_logits(VERSIONS[1] / "model") == pytest.approx(expected, abs=1e-4)


def test_a_patch_transformer_with_linear_projections_gives_what_it_did():
    expected = json.loads((VERSIONS[1] / "patches.json").read_text())
    assert samples.embeddings(VERSIONS[1] / "patches") == pytest.approx(expected, abs=1e-5)


def test_models_checkpoints_and_probes_give_what_they_did(expected):
    for name in samples.MODELS:
        assert samples.embeddings(name) == pytest.approx(expected[name], abs=1e-5), name
    assert samples.probabilities("probe") == pytest.approx(expected["probe"], abs=1e-4)


def test_a_run_on_packed_data_resumes_and_ends_as_it_would_have(expected):
    assert samples.train() == pytest.approx(expected["losses"], rel=1e-4)
    assert "Resuming from step 3" in Path("run/out.log").read_text()
    assert samples.embeddings("run") == pytest.approx(expected["model"], abs=1e-3)
    assert samples.embeddings("run", ema=True) == pytest.approx(expected["average"], abs=1e-3)


def test_full_size_towers_keep_their_tensors_names_and_shapes(expected):
    for name in samples.FULL_SIZE:
        assert samples.layout(name) == expected[name], name


def test_transformers_keeps_its_encoders_names_and_shapes(expected):
    assert {name: samples.encoder_layout(name) for name in expected["encoders"]} == (
        expected["encoders"]
    )


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("model/config.json", lambda: open_clap.load("model")),
        ("probe/probe.json", lambda: open_clap.load_probe("probe")),
        ("run/run.json", samples.train),
        ("run/checkpoints/step_000000003/state.json", samples.train),
        ("shards/pack.json", samples.train),
    ],
)
def test_a_newer_version_is_refused_and_left_alone(expected, file, use):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99}))
    before = snapshot(Path("run/checkpoints"))
    with pytest.raises(InputError, match=NEWER):
        use()
    assert snapshot(Path("run/checkpoints")) == before


def test_newer_features_are_refused_without_their_folders_other_files(expected):
    with tarfile.open(fileobj=io.BytesIO(Path("features/000000.tar").read_bytes())) as archive:
        members = [(one.name, archive.extractfile(one).read()) for one in archive]
    shutil.rmtree("features")
    newer = [(n, c.replace(b'"format_version": 1', b'"format_version": 99')) for n, c in members]
    write_tar(Path("features/000000.tar"), newer)
    shutil.rmtree("run")
    with pytest.raises(InputError, match=f"a log-mel in features has {NEWER}"):
        samples.train()
