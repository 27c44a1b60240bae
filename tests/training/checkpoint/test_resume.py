import json
import shutil

import pytest

from open_clap import InputError
from tests.support.ranks import spawn
from tests.support.runs import (
    assert_identical,
    column,
    flags,
    pretrain,
    records,
    snapshot,
    train,
    unfinish,
    weights,
)
from tests.support.sounds import write_sounds
from training.checkpoint.folder import RunFolder
from training.data.clip_reader import ClipReader
from training.settings.flags import parse_settings
from training.tasks.contrastive import ContrastiveTask

FAULTY = "tests.support.faulty_main"


def test_a_run_killed_twice_ends_exactly_like_an_unbroken_one(table, tmp_path):
    extra = "--split-opt --workers 1 --global-batch-size 8"
    extra += f" --max-steps 10 --save-every 4 --val-every 3 --val-data {table}"
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    spawn(flags(table, whole, extra), 2, FAULTY)
    spawn(flags(table, broken, extra), 2, FAULTY, status=None, env={"FAULT": "kill-in-save@8"})
    assert column(broken, "step")[-1] >= 8
    assert [path.name for path in broken.glob("checkpoints/step*")] == ["step_000000004"]
    spawn(flags(table, broken, extra), 2, FAULTY, status=-9, env={"FAULT": "kill@7"})
    assert "Resuming from step 4" in spawn(flags(table, broken, extra), 2, FAULTY).stderr

    assert_identical(weights(broken), weights(whole))
    for key in ("step", "epoch", "loss", "grad_norm", "lr/new", "lr/pretrained"):
        assert column(broken, key) == column(whole, key)
    assert records(broken, "results") == records(whole, "results")
    assert len(list((broken / "checkpoints").iterdir())) == 3


def test_a_resume_on_fewer_processes_keeps_the_global_batch(table, tmp_path):
    spawn(flags(table, tmp_path, "--batch-size 6 --save-every 3"), processes=2)
    expected = column(tmp_path, "loss")
    unfinish(tmp_path, keep_step=3)
    train(table, tmp_path, "--batch-size 6 --save-every 2 --workers 1")
    assert column(tmp_path, "loss") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "extra", ["--precision amp", "--optimizer sgd --momentum 0.9", "--optimizer sgd"]
)
def test_the_scaler_and_every_optimizer_resume_exactly(table, tmp_path, extra):
    extra += " --save-every 3 --max-steps 9"
    last = tmp_path / "checkpoints" / "step_000000009" / "state.json"
    train(table, tmp_path, extra)
    expected, scalars = weights(tmp_path), json.loads(last.read_text())["scaler"]
    unfinish(tmp_path, keep_step=6)
    train(table, tmp_path, extra)
    assert_identical(weights(tmp_path), expected)
    assert json.loads(last.read_text())["scaler"] == scalars


def cut(content):
    return content[: len(content) // 2]


def one_bit_flipped(content):
    return content[:9000] + bytes([content[9000] ^ 1]) + content[9001:]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", cut),
        ("__0_0.distcp", one_bit_flipped),
        (".metadata", cut),
        ("state.json", cut),
        ("state.json", lambda content: content.replace(b'"step": 6', b'"step": 5', 1)),
        ("state.json", lambda content: content.replace(b'"scaler"', b'"other"')),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(table, tmp_path, name, damage):
    train(table, tmp_path, "--save-every 2 --keep-checkpoints 2")
    assert [path.name[-1] for path in sorted((tmp_path / "checkpoints").iterdir())] == ["4", "6"]
    expected = weights(tmp_path)
    unfinish(tmp_path, keep_step=6)
    damaged = tmp_path / "checkpoints" / "step_000000006" / name
    damaged.write_bytes(damage(damaged.read_bytes()))
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train(table, tmp_path)
    assert "step_000000006 cannot be read" in (tmp_path / "out.log").read_text()
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 6]
    assert_identical(weights(tmp_path), expected)


@pytest.mark.parametrize("start", ["--pretrained start", "--pretrained-audio start --lora-rank 2"])
def test_a_resume_and_a_fork_outlive_the_starting_weights(
    table, tmp_path, model_folder, monkeypatch, start
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "start")
    train(table, run := tmp_path / "run", f"{start} --save-every 3")
    expected = weights(run)
    unfinish(run, keep_step=3)
    shutil.rmtree("start")
    with pytest.raises(InputError, match="no such file or folder"):
        train(table, "new", start)
    with pytest.raises(InputError, match=r"start and is now typo"):
        train(table, run, start.replace("start", "typo"))
    pretrain(parse_settings(["--fork-from", "run", "--output", "fork"]))
    train(table, run, start)
    assert_identical([weights(run), weights(tmp_path / "fork")], [expected] * 2)


def test_a_resume_decodes_no_clip_of_the_steps_before_it(table, tmp_path, monkeypatch):
    train(table, tmp_path, "--save-every 3 --max-steps 4")
    unfinish(tmp_path, keep_step=3)
    reads, read = [], ClipReader.read
    monkeypatch.setattr(ClipReader, "read", lambda *given: reads.append(0) or read(*given))
    train(table, tmp_path, "--max-steps 4")
    assert len(reads) == 12


def test_a_kill_just_before_the_model_is_written_loses_nothing(table, tmp_path):
    results, expected = train(table, tmp_path, f"--val-data {table}"), weights(tmp_path)
    unfinish(tmp_path, keep_step=6)
    assert train(table, tmp_path, f"--val-data {table}") == results
    assert_identical(weights(tmp_path), expected)


def test_a_finished_run_is_left_untouched(table, tmp_path):
    results, before = train(table, tmp_path, f"--val-data {table}"), snapshot(tmp_path)
    assert train(table, tmp_path, f"--val-data {table}") == results
    assert pretrain(parse_settings(["--config", str(tmp_path / "config.yaml")])) == results
    assert snapshot(tmp_path) == before


def test_other_settings_or_data_are_refused_by_name_but_moved_data_is_not(tmp_path):
    table, run = write_sounds(tmp_path / "data", clips=12), tmp_path / "run"
    train(table, run, "--save-every 3")
    unfinish(run, keep_step=3)
    before = snapshot(run)
    with pytest.raises(InputError, match=r"--seed was 4242 and is now 1; --lr was 0.0005"):
        train(table, run, "--lr 0.1 --seed 1")
    with pytest.raises(InputError, match="--global-batch-size was 12 and is now 4"):
        train(table, run, "--batch-size 4")
    moved = shutil.copytree(table.parent, tmp_path / "moved") / table.name
    table.write_text(table.read_text().replace("take 3", "take three"))
    with pytest.raises(InputError, match="data in --train-data has changed"):
        train(table, run)
    assert snapshot(run) == before
    train(moved, run)
    assert (run / "model").is_dir()


def test_a_folder_with_other_peoples_files_is_refused(table, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite its config.yaml"):
        train(table, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_two_jobs_cannot_share_a_folder(table, tmp_path):
    with RunFolder(tmp_path).locked():
        assert "another job" in spawn(flags(table, tmp_path), status=2).stderr


def test_a_job_that_is_slow_to_start_does_not_take_over_a_quicker_ones_run(
    table, tmp_path, monkeypatch
):
    def overtaken(task):
        monkeypatch.undo()
        train(table, tmp_path, "--lr 1e-4 --save-every 2")
        unfinish(tmp_path, keep_step=2)
        theirs.update(snapshot(tmp_path))
        task.build_model()

    theirs = {}
    monkeypatch.setattr(ContrastiveTask, "build_model", overtaken)
    with pytest.raises(InputError, match="another job trained in"):
        train(table, tmp_path, "--lr 1e-2")
    assert snapshot(tmp_path) == theirs


def test_a_resume_that_is_refused_for_damage_changes_no_file(table, tmp_path):
    train(table, tmp_path, "--save-every 2")
    unfinish(tmp_path, keep_step=2)
    (tmp_path / "checkpoints" / "step_000000002" / ".metadata").write_bytes(b"")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"no checkpoint in .* can be read"):
        train(table, tmp_path, "--log-every 3")
    assert snapshot(tmp_path) == before


def test_a_finished_run_without_its_weights_says_how_to_get_them_back(table, tmp_path):
    train(table, tmp_path)
    expected = weights(tmp_path)
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"model.safetensors.*Move .*model away"):
        train(table, tmp_path)
    shutil.rmtree(tmp_path / "model")
    train(table, tmp_path)
    assert_identical(weights(tmp_path), expected)
