"""Weights at a revision on the Hub, and behind a URL."""

import json
import shutil

import pytest
import torch

import open_clap
from open_clap import InputError
from tests.support.evaluations import run
from tests.support.models import tiny_model
from tests.support.runs import assert_identical, train, weights

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch, roberta):
    """An offline cache with two commits of `example/tiny`, and one tag of `example/text`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    models = {}
    for revision, commit in COMMITS.items():
        models[revision] = tiny_model()
        open_clap.save(models[revision], tmp_path / "models--example--tiny/snapshots" / commit)
    shutil.copytree(roberta, tmp_path / "models--example--text/snapshots" / COMMITS["v1"])
    for name, revision in [("tiny", "main"), ("tiny", "v1"), ("text", "v1")]:
        (refs := tmp_path / f"models--example--{name}/refs").mkdir(exist_ok=True)
        (refs / revision).write_text(COMMITS[revision])
    return models


def test_a_revision_gives_its_own_weights(hub):
    names = {"example/tiny": "main", "example/tiny@v1": "v1", "hf://example/tiny@v1": "v1"}
    for name, revision in (names | {f"example/tiny@{COMMITS['v1']}": "v1"}).items():
        assert_identical(open_clap.load(name).state_dict(), hub[revision].state_dict())
    assert not torch.equal(*(next(model.text_tower.parameters()) for model in hub.values()))
    with pytest.raises(InputError, match="example/tiny@v2"):
        open_clap.load("example/tiny@v2")


@pytest.mark.parametrize("flag", ["--pretrained example/tiny", "--tmodel example/text"])
def test_a_run_records_the_commit(hub, table, tmp_path, flag):
    train(table, tmp_path / "run", f"{flag}@v1 --max-steps 1")
    recorded = json.loads((tmp_path / "run" / "run.json").read_text())["fingerprints"]
    assert recorded["hub_commits"] == [f"{flag.split()[1]}@{COMMITS['v1']}"]
    assert open_clap.load(tmp_path / "run").embed_text("a dog").isfinite().all()


def test_a_score_records_the_commit(hub, table):
    result = run("retrieval", f"--pretrained example/tiny@v1 --val-data {table}")
    assert result["provenance"]["weights"]["commit"] == COMMITS["v1"]


def test_a_model_folder_on_a_server_or_in_a_bucket(server, s3, roberta, table, tmp_path):
    model = tiny_model(tmodel=str(roberta))
    open_clap.save(model, tmp_path / "model")
    server.token = "SECRET"
    url = f"{server.url}/model/?token=SECRET"
    for source in (url, s3(tmp_path / "model", "s3://models/tiny")):
        assert_identical(open_clap.load(source).embed_text("a dog"), model.embed_text("a dog"))
    common = f"--train-data {table} --val-data {table} --max-steps 1 --global-batch-size 12"
    for command, extra in {"main": "", "linear_probe": "--lp-freeze"}.items():
        run(command, f"--pretrained {url} {common} {extra} --output {tmp_path}/runs/{command}")
    files = [path for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert not [path for path in files if b"SECRET" in path.read_bytes()]
    assert weights(tmp_path / "runs" / "main") and open_clap.load_probe(
        tmp_path / "runs/linear_probe"
    )
