"""The shipped scripts, unedited, on a real SLURM with two nodes."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.conftest import absent
from tests.support import readme
from tests.support.launchers import json_lines, mpirun, record, replay
from tests.support.ranks import free_port, spawn
from tests.support.runs import (
    ROOT,
    assert_identical,
    column,
    flags,
    saved_steps,
    steps_logged,
    weights,
)

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
STEPS = "--max-steps 100 --workers 1 --global-batch-size 4 --save-frequency 0"


class Cluster:
    def __init__(self, folder, holder):
        self._enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        self._env = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "OMP_NUM_THREADS": "1"}
        self._env["OPEN_CLAP_AUDIO_CACHE"] = f"{folder}/audio"
        self._env["PATH"] = f"{Path(sys.executable).parent}:{self._env['PATH']}"

    def run(self, *command, cwd=None):
        command = [*self._enter, *map(str, command)]
        options = {"capture_output": True, "text": True, "timeout": 600}
        result = subprocess.run(command, cwd=cwd, env=self._env, **options)
        assert result.returncode == 0, result.stderr
        return result

    def in_terminal(self, *command, typed="", cwd=None):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, typed.encode())
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        command = [*self._enter, *map(str, command)]
        try:
            subprocess.run(command, cwd=cwd, env=self._env, timeout=600, check=True, **streams)
        finally:
            os.close(keyboard)
            os.close(terminal)

    def until_idle(self):
        deadline = time.monotonic() + 600
        while jobs := self.run("squeue", "--noheader").stdout:
            assert time.monotonic() < deadline, jobs
            time.sleep(0.2)

    def submit(self, resources, script, arguments, folder):
        command = ["--parsable", *resources.split(), ROOT / "slurm" / script, *arguments]
        return SlurmJob(self, self.run("sbatch", *command, cwd=folder).stdout.strip(), folder)


class SlurmJob:
    def __init__(self, cluster, number, folder):
        self.cluster, self.id, self._log = cluster, number, folder / f"slurm-{number}.out"

    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def field(self, name):
        shown = self.cluster.run("scontrol", "show", "job", self.id).stdout
        return re.search(rf"\b{name}=(\S+)", shown)[1]

    def until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline and "Traceback" not in self.output(), self.output()
            time.sleep(0.02)

    def end(self):
        """Its last state. On the way to a requeue it passes through the others."""
        ended = 0
        while ended < 3:
            time.sleep(0.4)
            state = self.field("JobState")
            ended = ended + 1 if state not in ("PENDING", "RUNNING", "COMPLETING") else 0
        return state


@pytest.fixture(scope="module")
def cluster():
    if lacking := [name for name in PROGRAMS if not shutil.which(name)]:
        absent(f"needs SLURM, and {lacking[0]} is not installed")
    if os.geteuid():
        absent("needs root, to start a SLURM of its own")
    namespaces = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Not pytest's folder, whose path is too long for a socket.
    with TemporaryDirectory() as folder:
        command = [*namespaces, "bash", ROOT / "tests/support/cluster.sh", folder]
        with subprocess.Popen(command, **pipes) as holder:
            if holder.stdout.readline() != "ready\n":
                absent("SLURM did not start in a namespace of its own")
            yield Cluster(folder, holder)


@pytest.fixture(scope="module")
def unbroken(table, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    spawn(flags(table, run, STEPS), 2)
    return run


def without_output(arguments):
    at = arguments.index("--output")
    return arguments[:at] + arguments[at + 2 :]


@pytest.mark.parametrize(
    ("script", "to_whom"), [("train.sbatch", ["--batch"]), ("horovod.sbatch", [])]
)
def test_a_signalled_job_requeues_and_ends_with_the_unbroken_runs_weights(
    cluster, table, tmp_path, unbroken, request, script, to_whom
):
    """SLURM's warning of the time limit goes to the script; plain scancel signals every process."""
    if "horovod" in script:
        request.getfixturevalue("horovod")
    job = cluster.submit("--nodes=2", script, without_output(flags(table, "x", STEPS)), tmp_path)
    run = tmp_path / "logs" / f"clap-{job.id}"
    job.until(lambda: steps_logged(run) >= 1)
    cluster.run("scancel", *to_whom, "--signal=USR1", job.id)
    assert (job.end(), job.field("Restarts")) == ("COMPLETED", "1"), job.output()

    stopped, last = saved_steps(run)
    assert 1 <= stopped < last == 100 and f"Resuming from step {stopped}" in job.output()
    assert ("World size 2, horovod" if "horovod" in script else "World size 2, ddp") in job.output()
    assert_identical(weights(run), weights(unbroken))
    assert column(run, "loss") == column(unbroken, "loss")
    assert not list(tmp_path.glob(".open_clap*"))


def test_a_rank_that_dies_on_one_node_is_restarted_with_the_other_nodes(
    cluster, table, tmp_path, unbroken
):
    script, run = tmp_path / "faulty.sbatch", tmp_path / "run"
    shipped = (ROOT / "slurm" / "train.sbatch").read_text()
    script.write_text(shipped.replace("training.main", "tests.support.faulty_main"))
    resources = f"--nodes=2 --export=ALL,PYTHONPATH={ROOT},MAX_RESTARTS=1,FAULT=SIGKILL@70"
    steps = STEPS.replace("--save-frequency 0", "--save-every 25")
    job = cluster.submit(resources, script, flags(table, run, steps), tmp_path)
    assert (job.end(), job.field("Restarts")) == ("COMPLETED", "0"), job.output()
    assert re.search("Resuming from step (25|50)", job.output())
    assert_identical(weights(run), weights(unbroken))
    assert column(run, "loss") == column(unbroken, "loss")


def test_the_readmes_job_saves_when_cancelled_and_is_not_requeued(cluster, tmp_path):
    readme.write_inputs(tmp_path)
    (tmp_path / "slurm").symlink_to(ROOT / "slurm")
    (words,) = (words for words in readme.commands() if words[0] == "sbatch")
    submitted = cluster.run(*words, "--log-every=1", cwd=tmp_path).stdout.split()[-1]
    job, run = SlurmJob(cluster, submitted, tmp_path), tmp_path / "runs" / "cluster"
    job.until(lambda: steps_logged(run) >= 2)
    cluster.run("scancel", job.id)
    assert (job.end(), job.field("Restarts")) == ("CANCELLED", "0"), job.output()
    assert saved_steps(run) == column(run, "step")[-1:]


def test_plain_srun_starts_a_rank_for_each_task(cluster, table, tmp_path, unbroken):
    command = ["python", "-m", "training.main", *flags(table, tmp_path, STEPS)]
    assert "World size 2" in cluster.run("srun", "--nodes=2", *command).stderr
    assert_identical(weights(tmp_path), weights(unbroken))


def test_the_evaluation_scripts_run(cluster, table, model_folder, tmp_path):
    common = ["--pretrained", model_folder, "--val-data", table, "--prompt", "a {} $(x) *"]
    probe = [*common[:4], "--train-data", table, "--lp-freeze", "--max-steps=5"]
    jobs = {
        key: cluster.submit("--ntasks=1", f"{script}.sbatch", arguments, tmp_path)
        for key, script, arguments in [
            ("zero_shot_acc", "zero_shot", common),
            ("text_to_audio_R@1", "retrieval", common),
            ("acc", "linear_probe", probe),
        ]
    }
    for key, job in jobs.items():
        assert job.end() == "COMPLETED", job.output()
        result = json.loads(next(x for x in job.output().splitlines() if x.startswith("{")))
        assert result["sounds/num_samples"] == 48 and f"sounds/{key}" in result
        assert key == "acc" or result["provenance"]["sets"]["sounds"]["prompts"] == common[-1:]


def test_a_scripts_torchrun_gets_all_that_the_job_has_on_its_node(cluster, tmp_path):
    # For each node: its name, its ranks, its GPUs and its CPUs.
    expected = {
        "--nodes=2 --ntasks=3 --gpus-per-task=1": ["n1 2 2 2", "n2 1 1 1"],
        "-N1 -wn2 --ntasks=2 --ntasks-per-gpu=1": ["n2 2 2 2"],
        "-N1 -wn1 --gres=gpu:fake:2 --export=PYTHON,PROCESSES=3": ["n1 3 2 1"],
        "--nodes=2 --exclusive": ["n1 4 4 4", "n2 4 4 4"],
        "-N1 -wn1 --ntasks=2 --cpus-per-task=2": ["n1 2 0 4"],
    }
    python = tmp_path / "python"
    python.write_text(f"""#!/bin/bash
        [[ $2 == torch.distributed.run ]] || exec {sys.executable} "$@"
        gpus=(${{CUDA_VISIBLE_DEVICES//,/ }})
        echo "$SLURMD_NODENAME ${{3#*=}} ${{#gpus[@]}} $SLURM_CPUS_ON_NODE $OPEN_CLAP_RUN_NAME"
    """)
    python.chmod(0o755)
    cluster.until_idle()
    jobs = [
        cluster.submit(
            f"--export=ALL,PYTHON={python} {resources.replace('PYTHON', f'PYTHON={python}')}",
            *("train.sbatch", [], tmp_path),
        )
        for resources in expected
    ]
    cluster.until_idle()
    for job, (resources, nodes) in zip(jobs, expected.items(), strict=True):
        found = sorted(re.findall(rf"^(.*) clap-{job.id}$", job.output(), re.MULTILINE))
        assert found == nodes, f"{resources}: {job.output()}"


def test_each_task_of_an_array_has_its_own_gpus_and_requeues_itself_alone(cluster, tmp_path):
    """The last task has the array's own id. It saves and stops while the others run."""
    python = tmp_path / "python"
    python.write_text(f"""#!/bin/bash
        [[ $2 == torch.distributed.run ]] || exec {sys.executable} "$@"
        echo "$SLURM_GPUS_ON_NODE $OPEN_CLAP_RUN_NAME" >>"task-$SLURM_ARRAY_TASK_ID"
        [[ $SLURM_JOB_ID == "$SLURM_ARRAY_JOB_ID" ]] || exec sleep 600
        until [[ -s task-0 && -s task-1 ]]; do sleep 0.1; done
        echo stopped >"$OPEN_CLAP_STOP_FILE"
    """)
    python.chmod(0o755)
    cluster.until_idle()
    resources = f"--export=ALL,PYTHON={python} --array=0-2 --nodes=1 --gpus=2"
    array = cluster.submit(resources, "train.sbatch", [], tmp_path).id
    tasks = [SlurmJob(cluster, f"{array}_{task}", tmp_path) for task in range(3)]
    try:
        last = tasks[2]
        last.until(lambda: re.search("Requeuing|error", last.output()))
        # SLURM itself logs a requeue as an error, so from there on the job's state must tell.
        assert "error" not in last.output().partition("Requeuing")[0], last.output()
        last.until(lambda: last.field("Restarts") != "0" or "ends before" in last.output())
        assert last.field("Restarts") != "0", last.output()
        for task in tasks[:2]:
            assert (task.field("JobState"), task.field("Restarts")) == ("RUNNING", "0")
        gpus, runs = zip(
            *(path.read_text().split()[:2] for path in tmp_path.glob("task-*")), strict=True
        )
        assert gpus == ("2", "2", "2") and len({*runs}) == 3
    finally:
        cluster.run("scancel", array)


def test_a_command_that_is_typed_into_sruns_shell_runs_alone(cluster, tmp_path):
    (tmp_path / "size.py").write_text(
        "import sys; from training.distributed.launcher import find_placement\n"
        "with open(sys.argv[1], 'a') as file: file.write(str(find_placement().size))"
    )
    typed = (
        "python size.py typed; srun --overlap python size.py started </dev/null; "
        "sbatch --ntasks=2 --wrap 'python size.py submitted'; exit\n"
    )
    srun = ["srun", "--nodes=1", "--ntasks=2", "--pty"]
    cluster.until_idle()
    cluster.in_terminal(*srun, "bash", "--norc", "+o", "history", typed=typed, cwd=tmp_path)
    cluster.in_terminal(*srun, "python", "size.py", "direct", cwd=tmp_path)
    cluster.until_idle()
    expected = {"typed": "1", "started": "22", "submitted": "1", "direct": "22"}
    assert {name: (tmp_path / name).read_text() for name in expected} == expected


@pytest.mark.parametrize(
    ("resources", "taken", "warning"),
    [
        ("--nodes=2 --ntasks=3 --gpus-per-task=1", "n1:0 n1:1 n2:0", None),
        ("-N1 -wn1 --gpus=2 --ntasks-per-gpu=1", "n1:0 n1:1", None),
        ("-N1 -wn1 --ntasks=2 --gpus=2 --gpu-bind=closest", "n1:0 n1:1", None),
        (
            "-N1 -wn1 --ntasks=2 --gpus=2 --gpu-bind=map_gpu:1",
            "n1:1 n1:1",
            "2 ranks on n1 share 1 GPU of the job's 2 there",
        ),
    ],
)
def test_sruns_ranks_know_whether_they_share_a_gpu(cluster, resources, taken, warning):
    cluster.until_idle()
    envs = record(cluster.run, "srun", *resources.split())
    endpoint = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    (reports,), messages = replay([env | endpoint for env in envs])
    assert [one["gpu"] for one in reports] == taken.split()
    assert {one["backend"] for one in reports} == {"gloo" if warning else "nccl"}
    assert messages.count(f"warning: {warning or ''}") == bool(warning)


def test_mpirun_wins_over_the_step_that_runs_its_daemons(cluster):
    code = (
        "import json; from training.distributed.launcher import *; place = find_placement(); "
        "print(json.dumps([place.rank, place.size, place.local_rank, *mpirun_endpoint(place)]))"
    )
    launch = [*mpirun("--bind-to", "none"), sys.executable, "-c", code]
    cluster.until_idle()
    ranks = json_lines(cluster.run("salloc", "--nodes=2", "--ntasks=3", *launch).stdout)
    assert sorted(rank[:3] for rank in ranks) == [[0, 3, 0], [1, 3, 1], [2, 3, 0]]
    ((address, _),) = {tuple(rank[3:]) for rank in ranks}
    assert address == "127.0.0.1"
