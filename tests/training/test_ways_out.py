"""However a run ends, it has saved what was sound, and it resumes exactly."""

import os
import random
import shutil
import signal

import pytest

from open_clap import InputError
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, column, flags, saved_steps, train, weights
from tests.support.sounds import write_sounds
from training import train as loop
from training.cli.main import call

FAULTY = "tests.support.faulty_main"
# The exit status, and what the run says. One that says nothing was not able to save.
WAYS = {
    "SIGTERM": (0, "Stopped and saved at step"),
    "SIGINT": (0, "Stopped and saved at step"),
    "SIGKILL": (None, ""),
    "full-disk": (2, "File too large"),
    "dead-worker": (2, "error: a loader process was ended by SIGKILL"),
    "bad-data": (2, "Invalid data"),
    "callback": (1, "ZeroDivisionError: in a callback"),
}
UNSAVED = {"SIGKILL", "full-disk"}


@pytest.mark.parametrize(("seed", "processes"), [(0, 1), (1, 2)])
def test_a_run_stopped_at_random_in_every_way_ends_like_an_unbroken_one(
    table, tmp_path, seed, processes
):
    chance, clips = random.Random(seed), shutil.copytree(table.parent, tmp_path / "clips")
    (config := tmp_path / "config.yml").write_text(f"callbacks: [{FAULTY}:Callback]")
    extra = f"--config {config} --max-steps 70 --save-every 5 --max-bad-fraction 0 --workers 1"
    extra += " --global-batch-size 4 --prefetch-factor 2 --ema-decay 0.9"
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    spawn(flags(table, whole, extra), processes)

    arguments = flags(clips / table.name, broken, extra)
    for way in chance.sample(list(WAYS), len(WAYS)):
        status, message = WAYS[way]
        step = max(saved_steps(broken), default=0) + chance.randint(1, 4)
        env = {"FAULT": f"{way}@{step}", "CLIPS": str(clips)}
        result = spawn(arguments, processes, FAULTY, status, env)
        assert message in result.stderr and not (broken / "model").exists(), way
        assert ("Traceback" in result.stderr) == (way == "callback") or way == "SIGKILL"
        if way not in UNSAVED:
            assert step <= saved_steps(broken)[-1] == column(broken, "step")[-1]
        shutil.copytree(table.parent, clips, dirs_exist_ok=True)
    spawn(arguments, processes)
    assert_identical(weights(broken), weights(whole))
    assert column(broken, "loss") == column(whole, "loss")


def test_a_run_that_meets_too_many_bad_clips_saves_its_steps_first(tmp_path):
    table, run = write_sounds(tmp_path / "clips", clips=240), tmp_path / "run"
    for number in range(0, 240, 4):
        (table.parent / f"{number}.wav").write_text("not audio")
    with pytest.raises(InputError, match="--max-bad-fraction"):
        train(table, run, "--max-steps 100 --save-frequency 0")
    assert saved_steps(run) == column(run, "step")[-1:] and saved_steps(run) > [5]


def test_ctrl_c_ends_a_loop_over_runs_once_the_run_is_saved(table, tmp_path, monkeypatch):
    def interrupted(state, batch, step=loop.train_step):
        if state.step == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return step(state, batch)

    monkeypatch.setattr(loop, "train_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        for name in "ab":
            call("train", flags(table, tmp_path / name), "open-clap train")
    assert saved_steps(tmp_path / "a") == [3] and not (tmp_path / "b").exists()


def test_an_error_within_a_step_is_not_saved_over_a_sound_checkpoint(table, tmp_path, monkeypatch):
    def failing(ema, step):
        if step == 3:
            raise MemoryError

    monkeypatch.setattr("training.optim.ema.MovingAverage.update", failing)
    with pytest.raises(MemoryError):
        train(table, tmp_path, "--save-every 2 --ema-decay 0.9")
    assert saved_steps(tmp_path) == [2]
