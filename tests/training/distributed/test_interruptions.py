"""Kills, signals and hangs, on real processes."""

import json
import random
import re
import signal
import subprocess
import sys
import time
from glob import glob

import pytest

from open_clap import InputError, load
from tests.support.ranks import Job, spawn
from tests.support.runs import (
    ROOT,
    assert_identical,
    column,
    flags,
    launch,
    records,
    saved_steps,
    steps_logged,
    train,
    weights,
)

FAULTY = "tests.support.faulty_main"
CURVE = "--max-steps 12 --lr 3e-3 --split-opt --grad-clip-norm 1 --save-every 100"


def starts(run):
    log = run / "out.log"
    return log.read_text().count("World size") if log.exists() else 0


def test_a_run_killed_at_random_moments_ends_exactly_like_an_unbroken_one(
    table, tmp_path, parallel
):
    extra = "--amodel PANN-nano --clip-seconds 0.5 --global-batch-size 6 --workers 1 --max-steps 24"
    extra += f" --save-every 3 --keep-checkpoints 1 --parallel {parallel}"
    whole, broken, chance = tmp_path / "whole", tmp_path / "broken", random.Random(0)
    # With three, the order of a sum matters.
    ranks = 3 if parallel == "ddp" else 2
    spawn(flags(table, whole, extra), ranks)

    def is_saving():
        # `Path.glob` raises if a folder is renamed while it looks.
        return saved_steps(broken) and glob(f"{broken}/checkpoints/.*.partial/*.distcp")  # noqa: PTH207

    moments = [lambda: steps_logged(broken) >= 2, is_saving, lambda: steps_logged(broken) >= 13]
    for attempt, moment in enumerate(moments):
        # However late the kill comes, the run has not ended.
        with Job(flags(table, broken, extra), ranks, FAULTY, {"FAULT": "hang@24"}) as job:
            job.until(lambda attempt=attempt: starts(broken) > attempt)
            job.until(moment)
            time.sleep(0 if moment is is_saving else chance.uniform(0, 0.05))
        assert not (broken / "model").exists()
    assert "Resuming from step" in spawn(flags(table, broken, extra), ranks).stderr
    assert_identical(weights(broken), weights(whole))
    for key in ("step", "loss", "grad_norm"):
        assert column(broken, key) == column(whole, key)
    assert [path.name for path in (broken / "checkpoints").iterdir()] == ["step_000000024"]


@pytest.fixture(scope="module")
def curve(table, tmp_path_factory):
    """Of one unbroken process. Each step's loss depends on which samples it had."""
    run = tmp_path_factory.mktemp("curve")
    train(table, run, CURVE)
    return column(run, "loss")


@pytest.mark.parametrize(
    ("before", "processes", "after"),
    [
        ("ddp", 3, "fsdp"),
        ("fsdp", 1, "ddp --micro-batch-size 5"),
        ("fsdp", 3, "fsdp"),
        ("fsdp", 2, "horovod"),
        ("horovod", 3, "ddp"),
    ],
)
def test_a_stopped_run_goes_on_elsewhere(table, tmp_path, request, curve, before, processes, after):
    if "horovod" in (before, after):
        request.getfixturevalue("horovod")
    first = flags(table, tmp_path, f"{CURVE} --batch-size 6 --parallel {before}")
    stopped = spawn(first, 2, FAULTY, env={"FAULT": "SIGTERM@6"})
    assert json.loads(stopped.stdout) == {"stopped_at_step": 6} and saved_steps(tmp_path) == [6]
    spawn(flags(table, tmp_path, f"{CURVE} --batch-size 6 --parallel {after}"), processes)
    assert column(tmp_path, "loss") == pytest.approx(curve, rel=1e-3)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_and_its_workers_saves_all(table, tmp_path, number):
    arguments = flags(table, tmp_path, "--max-steps 100000 --save-frequency 0 --workers 2")
    with Job(arguments, 2) as job:
        job.until(lambda: steps_logged(tmp_path) >= 2)
        for _ in range(2):
            job.signal(number, ranks=[0 if number == signal.SIGINT else 1])
        result = job.wait()
    step = json.loads(result.stdout)["stopped_at_step"]
    assert saved_steps(tmp_path) == [step] == column(tmp_path, "step")[-1:]
    assert "Traceback" not in result.stderr and not (tmp_path / "model").exists()
    assert result.stderr.count("Stopping once this step") == (number == signal.SIGINT)
    with pytest.raises(InputError, match=f"is not finished: .* such as .*step_0*{step}$"):
        load(tmp_path)


def test_a_stop_cuts_an_evaluation_short_and_the_resume_makes_up_for_it(table, tmp_path):
    extra = f"--val-data {table} --val-every 2 --save-top-performance 1 --keep-checkpoints 1"
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    spawn(flags(table, whole, extra), 2)
    spawn(flags(table, broken, extra), 2, FAULTY, env={"FAULT": "stop-in-evaluation@4"})
    assert saved_steps(broken)[-1] == 4 and len(records(broken, "results")) == 1
    spawn(flags(table, broken, extra), 2)
    assert records(broken, "results") == records(whole, "results")
    assert saved_steps(broken) == saved_steps(whole)


def test_a_rank_that_hangs_ends_the_job_and_is_named(table, tmp_path, parallel):
    stuck, frozen = ("hang", "is stuck at .*faulty_main.py"), ("SIGSTOP", "does not answer")
    fault, verdict = frozen if parallel == "ddp" else stuck
    arguments = flags(table, tmp_path, f"--hang-timeout 6 --parallel {parallel}")
    result = spawn(arguments, 2, FAULTY, status=1, env={"FAULT": f"{fault}@3"})
    assert re.search(f"no rank has moved .* 6 s: rank 1 [^;]*{verdict}[^;]*\n", result.stderr)


def test_ranks_wait_for_one_that_is_busy_for_longer_than_the_timeout(table, tmp_path):
    arguments = flags(table, tmp_path, f"--hang-timeout 6 --val-data {table}")
    result = spawn(arguments, 2, FAULTY, env={"FAULT": "slow-evaluation@4", "SECONDS": "12"})
    assert json.loads(result.stdout)["step"] == 6


def test_ranks_whose_launcher_dies_save_and_exit(table, tmp_path):
    arguments = flags(table, tmp_path, "--max-steps 100000 --save-frequency 0")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "-m", "training.main", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as launcher:
        while steps_logged(tmp_path) < 2 and launcher.poll() is None:
            time.sleep(0.05)
        # Unless torchrun is told to handle this, it dies of it and leaves the ranks behind.
        launcher.send_signal(signal.SIGUSR1)
        assert [json.loads(launcher.stdout.read())["stopped_at_step"]] == saved_steps(tmp_path)


def test_torchrun_names_a_rank_that_crashed_and_resumes(table, tmp_path, curve):
    env = {"FAULT": "SIGKILL@9", "PET_MAX_RESTARTS": "1"}
    result = launch(flags(table, tmp_path, f"{CURVE} --save-every 2"), 2, FAULTY, env=env)
    assert "failed (exitcode: -9) local_rank: 1" in result.stderr
    assert "Resuming from step" in result.stderr
    assert column(tmp_path, "loss") == pytest.approx(curve, rel=1e-3)
