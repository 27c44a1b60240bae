import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from open_clap import InputError
from open_clap.devices import working_device
from tests.support.launchers import mpirun, record, replay
from tests.support.ranks import free_port, spawn
from tests.support.runs import ROOT, column, flags, records, train
from training.distributed import join, launcher
from training.distributed.horovod import import_horovod, require_horovod
from training.distributed.launcher import (
    Placement,
    find_placement,
    mpirun_endpoint,
    rank_cores,
    slurm_endpoint,
)
from training.settings.sections import HardwareConfig

SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "7", "SLURM_LOCALID": "1"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "8", "OMPI_COMM_WORLD_SIZE": "9"}


def output(*command, env=()):
    options = {"capture_output": True, "text": True, "timeout": 600}
    result = subprocess.run(command, cwd=ROOT, env=os.environ | dict(env), **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def seeing(*gpus, **shared):
    """The environments of one node's ranks, each of which sees these GPUs."""
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared["WORLD_SIZE"] = str(len(gpus))
    return [
        shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "CUDA_VISIBLE_DEVICES": own}
        for rank, own in enumerate(gpus)
    ]


def test_the_launcher_that_made_the_process_wins():
    place = find_placement(SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4,3"})
    assert (place.rank, place.size, place.local_rank, place.local_size) == (5, 7, 1, 4)
    assert find_placement(SRUN | {"RANK": "2", "WORLD_SIZE": "3"}).rank == 2
    assert find_placement(SRUN | {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}).size == 2
    assert find_placement(SRUN | MPIRUN).rank == 8
    assert find_placement(SRUN | MPIRUN | {"RANK": "2", "WORLD_SIZE": "3"}).rank == 2


def test_srun_counts_the_tasks_of_this_node():
    env = SRUN | {"SLURM_STEP_TASKS_PER_NODE": "1(x2),12,3"}
    sizes = [find_placement(env | {"SLURM_NODEID": node}).local_size for node in "0123"]
    assert sizes == [1, 1, 12, 3]


@pytest.mark.parametrize(
    ("started_by", "affinity", "allocated", "quota", "expected"),
    [
        ("torchrun", 64, None, None, 16),
        ("torchrun", 2, None, None, 1),
        ("torchrun", 64, 8, None, 2),
        ("torchrun", 64, None, 13.5, 3),
        # Bound to cores of its own, to a socket, to one core, and not at all.
        ("srun", 8, 32, None, 8),
        ("srun", 16, 32, None, 8),
        ("srun", 1, 32, None, 1),
        ("srun", 64, 32, None, 8),
    ],
)
def test_four_ranks_divide_the_cores(monkeypatch, started_by, affinity, allocated, quota, expected):
    monkeypatch.setattr(launcher, "usable_cores", lambda: affinity)
    monkeypatch.setattr(launcher, "cgroup_cores", lambda: quota)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(allocated or 0))
    assert rank_cores(Placement(launcher=started_by, size=4, local_size=4)) == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/a", {"a/cpu.max": "400 100", "cpu.max": "300 100"}, 3),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_cgroup_quota_counts(monkeypatch, tmp_path, groups, files, expected):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(launcher, "CGROUPS", tmp_path)
    monkeypatch.setattr(launcher, "OWN_CGROUPS", tmp_path / "own")
    assert launcher.cgroup_cores() == expected


@pytest.mark.parametrize(
    ("started_by", "variable", "threads", "expected"),
    [
        ("srun", None, 64, 8),
        ("srun", "64", 64, 64),
        ("mpirun", None, 4, 4),
        ("torchrun", "1", 1, 8),
    ],
)
def test_a_ranks_threads_follow_its_cores(monkeypatch, started_by, variable, threads, expected):
    counts = [threads]
    monkeypatch.setattr(join, "rank_cores", lambda place: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    join._set_up(
        torch.device("cpu"), HardwareConfig(), Placement(launcher=started_by, local_size=2)
    )
    assert counts[-1] == expected


def test_a_bound_rank_finds_mpiruns_cores_through_a_wrapper():
    code = (
        "from training.distributed.launcher import *; print(launcher_cores('OMPI_COMM_WORLD_RANK'))"
    )
    wrapped = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code]
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    found = output(*mpirun("-np", "1", "--bind-to", "none"), *one_core, *wrapped)
    assert int(found) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("visible", "asked_for", "taken", "warning"),
    [
        # As --gpu-bind=closest has it when tasks alternate between two sockets.
        (["0,1", "2,3", "0,1", "2,3"], "auto", "0312", None),
        (["0,1", "0"], "cuda", "10", None),
        (["0,1"] * 3, "auto", "010", "3 ranks on host share 2 GPUs, which is slow"),
        (["0,1"] * 2, "cuda:1", "11", "2 ranks on host share 1 GPU of the job's 2 there"),
    ],
)
def test_ranks_spread_over_the_gpus_that_they_see(visible, asked_for, taken, warning):
    (reports,), messages = replay(seeing(*visible), asked_for)
    assert [one["gpu"] for one in reports] == [f"host:{gpu}" for gpu in taken]
    assert {one["backend"] for one in reports} == {"gloo" if warning else "nccl"}
    assert messages.count(f"warning: {warning or ''}") == bool(warning)


@pytest.mark.parametrize(
    ("visible", "backend", "env", "message"),
    [
        (["0", "0"], "nccl", {}, "nccl needs a GPU for each process"),
        (["0", ""], "auto", {}, "rank 1 on host has no GPU, though other ranks do"),
        (["", ""], "auto", {"GLOO_SOCKET_IFNAME": "none0"}, "GLOO_SOCKET_IFNAME (none0) names"),
    ],
)
def test_ranks_that_cannot_work_together_all_say_why(visible, backend, env, message):
    _, messages = replay(seeing(*visible, **env), "auto", backend, status=1)
    errors = [line for line in messages.splitlines() if "errors.InputError: " in line]
    assert [message in line for line in errors] == [True, True]


def test_all_ranks_of_a_job_whose_gpus_torch_does_not_see_refuse():
    _, messages = replay(seeing("", "", SLURM_GPUS_ON_NODE="2"), "auto", status=1)
    assert messages.count("InputError: SLURM gave this job GPUs") == 2


@pytest.mark.parametrize(
    "given", ["SLURM_GPUS_ON_NODE=8", "SLURM_JOB_GPUS=0", "SLURM_GPUS_PER_NODE=a100:8"]
)
def test_a_job_with_unseen_gpus_uses_the_cpu_only_if_told_to(table, tmp_path, monkeypatch, given):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("SLURM_GPUS", "0")
    assert working_device("auto").type == "cpu"
    monkeypatch.setenv(*given.split("="))
    with pytest.raises(InputError, match=f"{given}.*--device cpu"):
        train(table, tmp_path / "run", "--device auto")
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match=given):
        working_device("auto")
    with join.join_world(HardwareConfig(device="cpu")) as world:
        assert world.device == working_device("cpu") == torch.device("cpu")


def test_the_ranks_of_two_mpiruns_on_one_machine_meet_only_their_own():
    envs = [
        env | {"JOB": job, "CUDA_VISIBLE_DEVICES": "4,5"}
        for job in "ab"
        for env in record(output, *mpirun("-np", "2"))
    ]
    jobs, _ = replay(envs)
    found = [[f"{one['job']} {one['gpu']}" for one in reports] for reports in jobs]
    assert found == [["a host:4", "a host:5"], ["b host:4", "b host:5"]]

    # Rank 0 of one and rank 1 of the other, at the same port.
    envs.sort(key=lambda env: (env["JOB"], env["OMPI_COMM_WORLD_RANK"]))
    port = {"MASTER_PORT": str(free_port())}
    _, messages = replay([envs[0] | port, envs[3] | port], "cpu", "auto", 1, status=1)
    assert "rank 0 of 2 did not meet the others" in messages


def test_mpirun_on_several_nodes_needs_an_address():
    place = find_placement(MPIRUN)
    with pytest.raises(InputError, match="-x MASTER_ADDR="):
        mpirun_endpoint(place, MPIRUN)
    assert mpirun_endpoint(place, {"MASTER_ADDR": "a", "MASTER_PORT": "7"}) == ("a", 7)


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
