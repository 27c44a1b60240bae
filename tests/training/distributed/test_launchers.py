import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from open_clap import InputError
from tests.support.ranks import free_port, spawn
from tests.support.runs import ROOT, column, flags, records, train
from training.distributed.horovod_collectives import import_horovod, require_horovod
from training.distributed.launcher import find_placement, slurm_endpoint

SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "7", "SLURM_LOCALID": "1"}


def test_the_launcher_that_made_the_process_wins():
    place = find_placement(SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4,3"})
    assert (place.rank, place.size, place.local_rank, place.local_size) == (5, 7, 1, 4)
    assert find_placement(SRUN | {"RANK": "2", "WORLD_SIZE": "3"}).rank == 2
    assert find_placement(SRUN | {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}).size == 2


def test_a_batch_script_is_one_process_however_many_tasks_it_asked_for():
    assert find_placement({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}).size == 1


def test_neighbouring_jobs_and_steps_meet_at_different_ports():
    envs = (
        {"MASTER_ADDR": "a", "SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)}
        for job in range(99_990, 100_010)
        for step in range(3)
    )
    assert len({slurm_endpoint(env) for env in envs}) == 60
    assert slurm_endpoint({"MASTER_ADDR": "a", "MASTER_PORT": "7"}) == ("a", 7)


def test_a_rank_that_waits_in_vain_names_the_endpoint(table, tmp_path):
    port = str(free_port())
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    result = spawn(flags(table, tmp_path, "--join-timeout 1"), status=2, env=env)
    assert f"did not meet the others at 127.0.0.1:{port}" in result.stderr


def test_without_horovod_the_message_says_how_to_get_it(table, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod", None)
    monkeypatch.setitem(sys.modules, "horovod.torch", None)
    with pytest.raises(InputError, match="Horovod is not installed") as error:
        train(table, tmp_path, "--horovod")
    assert Path(str(error.value).split(": ")[-1].split(" builds")[0]).is_file()


def test_a_horovod_for_the_cpu_refuses_a_gpu(horovod):
    if import_horovod().cuda_built():
        pytest.skip("Horovod was built for a GPU")
    with pytest.raises(InputError, match="built for the CPU"):
        require_horovod(torch.device("cuda"))


def test_horovodrun_matches_one_process_in_training_and_evaluation(horovod, table, tmp_path):
    extra = (
        "--precision amp --split-opt --grad-clip-norm 0.1 --optimizer sgd --lr 0.1 --max-steps 9"
    )
    extra += f" --val-data {table} --eval-batch-size 7"
    one, two = tmp_path / "one", tmp_path / "two"
    expected = train(table, one, extra)
    command = [Path(sys.executable).parent / "horovodrun", "-np", "2", sys.executable, "-m"]
    command += ["training.main", *flags(table, two, f"{extra} --horovod")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "World size 2, horovod" in result.stderr, result.stderr
    assert json.loads(result.stdout.partition(":")[2]) == records(two, "results")[-1]
    assert records(two, "results")[-1]["sounds/loss"] == pytest.approx(
        expected["sounds/loss"], 1e-2
    )
    assert column(two, "loss") == pytest.approx(column(one, "loss"), rel=1e-2)
    assert sum(column(two, "skipped_steps")) < 5
