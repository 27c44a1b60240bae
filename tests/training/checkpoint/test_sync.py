"""`--remote-sync`: a run that loses its disk goes on from a bucket."""

import shutil
from pathlib import Path
from uuid import uuid4

import fsspec
import pytest

from open_clap import InputError
from open_clap.io.connections import RemoteError
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, column, flags, saved_steps, train, weights
from training.checkpoint.sync import RemoteCopy

EXTRA = "--max-steps 8 --save-every 2"


@pytest.fixture(params=["s3", "file"])
def bucket(request, tmp_path):
    if request.param == "file":
        return f"file://{tmp_path}/bucket"
    (tmp_path / "none").mkdir()
    return request.getfixturevalue("s3")(tmp_path / "none", f"s3://{uuid4().hex}/runs/a")


def listing(url):
    store, root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
    return store, root, {name[len(root) + 1 :] for name in store.find(root)}


def steps_in(url):
    return sorted(int(x.split("/")[1][5:]) for x in listing(url)[2] if x.endswith("/state.json"))


class StopAt:
    def __init__(self, step):
        self.step = step

    def on_step(self, state, result):
        if state.step == self.step:
            state.world.stop.request()


def stopping_at(step, folder):
    (folder / "stop.yaml").write_text(f"callbacks: [{{class: '{__file__}:StopAt', step: {step}}}]")
    return f"--config {folder / 'stop.yaml'}"


@pytest.fixture(scope="module")
def unbroken(table, tmp_path_factory):
    train(table, run := tmp_path_factory.mktemp("unbroken"), EXTRA)
    return run


def test_a_run_whose_disk_is_deleted_resumes_with_the_same_numbers(
    table, tmp_path, bucket, unbroken
):
    run, extra = tmp_path / "run", f"{EXTRA} --remote-sync {bucket} --keep-checkpoints 2"
    for step in (3, 5):
        assert (
            train(table, run, f"{extra} {stopping_at(step, tmp_path)}")["stopped_at_step"] == step
        )
        shutil.rmtree(run)
    train(table, run, extra)
    assert column(run, "loss") == column(unbroken, "loss")
    assert steps_in(bucket) == saved_steps(run) == [6, 8]
    store, root, names = listing(bucket)
    assert store.cat_file(f"{root}/train.jsonl") == (run / "train.jsonl").read_bytes()
    assert {"report.html", "out.log", "model/model.safetensors"} <= names
    # A finished run is fetched, and not trained again.
    shutil.rmtree(run)
    train(table, run, extra)
    assert_identical(weights(run), weights(unbroken))
    assert (run / "out.log").read_text().count("Resuming from step") == 2


@pytest.mark.parametrize("lost", ["state.json", "__0_0.distcp"])
def test_a_checkpoint_counts_only_when_it_is_whole(table, tmp_path, unbroken, lost):
    bucket, run = tmp_path / "bucket", tmp_path / "run"
    extra = f"{EXTRA} --remote-sync file://{bucket}"
    train(table, run, f"{extra} {stopping_at(6, tmp_path)}")
    shutil.rmtree(run)
    (bucket / "checkpoints/step_000000006" / lost).unlink()
    train(table, run, extra)
    assert "Resuming from step 4" in (run / "out.log").read_text()
    assert_identical(weights(run), weights(unbroken))
    assert (bucket / "checkpoints/step_000000006" / lost).exists()


def test_a_killed_job_on_two_ranks_goes_on_from_what_had_arrived(table, tmp_path, unbroken):
    bucket, run = tmp_path / "bucket", tmp_path / "run"
    arguments = flags(table, run, f"{EXTRA} --remote-sync file://{bucket}")
    spawn(arguments, 2, "tests.support.faulty_main", status=None, env={"FAULT": "kill@8"})
    shutil.rmtree(run)
    spawn(arguments, 2)
    assert column(run, "loss") == pytest.approx(column(unbroken, "loss"), abs=1e-4)
    assert (bucket / "model/config.json").exists()


def test_the_best_checkpoint_comes_along(table, tmp_path):
    bucket, run = tmp_path / "bucket", tmp_path / "run"
    extra = f"{EXTRA} --remote-sync file://{bucket} --val-data {table} --val-every 2 --lr 0"
    extra += " --keep-checkpoints 1 --save-top-performance 1"
    train(table, run, f"{extra} {stopping_at(6, tmp_path)}")
    shutil.rmtree(run)
    train(table, run, extra)
    assert saved_steps(run) == steps_in(f"file://{bucket}") == [2, 8]


def test_another_run_or_other_files_are_left_alone(table, tmp_path):
    bucket = tmp_path / "bucket"
    extra = f"--max-steps 2 --remote-sync file://{bucket}"
    train(table, tmp_path / "a", extra)
    train(table, tmp_path / "b", "--max-steps 2")
    before = {path: path.stat().st_mtime_ns for path in bucket.rglob("*")}
    with pytest.raises(InputError, match="holds another run than"):
        train(table, tmp_path / "b", extra)
    with pytest.raises(InputError, match="--lr was"):
        train(table, tmp_path / "c", f"{extra} --lr 0.1")
    assert not (tmp_path / "c").exists()
    assert {path: path.stat().st_mtime_ns for path in bucket.rglob("*")} == before
    (bucket / "run.json").unlink()
    with pytest.raises(InputError, match="holds no run, and has a"):
        train(table, tmp_path / "d", extra)


def test_a_bucket_that_fails_is_an_error_and_the_same_command_mends_it(
    table, tmp_path, monkeypatch
):
    monkeypatch.setattr("open_clap.io.remote.RETRY_AFTER_SECONDS", (0,))
    bucket, real = tmp_path / "bucket", RemoteCopy._put

    def put(self, content, name):
        if name.startswith("model/"):
            raise InputError("cannot write") from RemoteError("HTTP 503")
        real(self, content, name)

    extra = f"--max-steps 2 --remote-sync file://{bucket}"
    with monkeypatch.context() as patch, pytest.raises(InputError, match="same command copies it"):
        patch.setattr(RemoteCopy, "_put", put)
        train(table, tmp_path / "run", extra)
    train(table, tmp_path / "run", extra)
    assert_identical(weights(bucket), weights(tmp_path / "run"))


def test_a_bucket_that_cannot_be_written_is_refused_before_the_first_step(table, tmp_path, s3):
    with pytest.raises(InputError, match=r"cannot (write to|read) s3://no-such-bucket/a"):
        train(table, tmp_path, "--remote-sync s3://no-such-bucket/a")
    assert not Path(tmp_path, "train.jsonl").exists()
