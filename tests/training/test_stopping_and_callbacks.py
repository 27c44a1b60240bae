import shutil

import pytest

from open_clap import InputError
from tests.support.ranks import spawn
from tests.support.runs import column, flags, records, saved_steps, train
from training.checkpoint.retention import EarlyStopping, Score
from training.settings.sections import KeepingConfig

CALLBACK = """
class Diary:
    def __init__(self, path):
        self.file = open(path, "a", buffering=1)

    def on_step(self, state, result):
        print("step", state.step, result.loss.item(), file=self.file)

    def on_evaluation(self, state, metrics):
        print("evaluation", state.step, metrics["sounds/loss"], file=self.file)

    def on_save(self, step, path):
        print("save", step, (path / "state.json").exists(), file=self.file)


class Idle:
    pass
"""


def test_patience_counts_evaluations_since_a_large_enough_gain():
    config = KeepingConfig(
        early_stop_patience=2, early_stop_min_delta=0.1, top_k_checkpoint_select_metric="loss"
    )
    stopping, due = EarlyStopping(config, Score(config, ["a/loss"])), []
    for loss in (3, 3.5, 2, None, 1.95, 1.91):
        stopping.see({"b/loss": 0} if loss is None else {"a/loss": loss})
        due.append(stopping.is_due)
    assert due == [False] * 5 + [True]


def test_a_run_that_stops_early_is_finished_and_remembers_across_a_resume(table, tmp_path):
    extra = f"--lr 0 --val-data {table} --val-every 2 --save-every 4 --max-steps 40"
    extra += " --early-stop-patience 2"
    for lost in ([], ["model"], ["model", "checkpoints/step_000000006"]):
        for name in lost:
            shutil.rmtree(tmp_path / name)
        assert train(table, tmp_path, extra)["step"] == 6
        assert saved_steps(tmp_path) == [2, 4, 6] and (tmp_path / "model").is_dir()


def test_a_non_finite_step_can_stop_all_ranks_at_once(table, tmp_path):
    arguments, fault = flags(table, tmp_path, "--on-non-finite stop"), {"FAULT": "nan-audio@3"}
    result = spawn(arguments, 2, "tests.support.faulty_main", status=1, env=fault)
    assert "error: step 3 had a loss of nan" in result.stderr
    assert column(tmp_path, "step") == [1, 2]


def test_callbacks_hear_of_steps_evaluations_and_saves(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CALLBACK)
    (tmp_path / "config.yml").write_text("callbacks:\n  - {class: mine.py:Diary, path: diary}")
    train(table, run := tmp_path / "run", f"--config config.yml --val-data {table}")
    expected = [f"step {record['step']} {record['loss']}" for record in records(run)]
    expected += [
        f"evaluation {one['step']} {one['sounds/loss']}" for one in records(run, "results")
    ]
    lines = (tmp_path / "diary").read_text().splitlines()
    assert sorted(lines) == sorted([*expected, "save 4 True", "save 6 True"])

    mistakes = {"[mine.py:Idle]": "none of the methods", "[mine.py:Diary]": "missing.*path"}
    for text, message in (
        mistakes | {"mine.py:Diary": "is a list", "[{a: 1}]": "is a list"}
    ).items():
        (tmp_path / "config.yml").write_text(f"callbacks: {text}")
        with pytest.raises(InputError, match=message):
            train(table, tmp_path / "bad", "--config config.yml")
