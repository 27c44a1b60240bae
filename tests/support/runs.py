"""Run the trainer, in this process or in real ones, and read what it wrote."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.models import FRONT_END, TINY_FLAGS, TOWERS
from training.checkpoint.resolve import resolve
from training.distributed.join import set_up_cuda
from training.distributed.world import World
from training.run import fit
from training.settings.flags import parse_settings
from training.state import create_state
from training.tasks.contrastive import ContrastiveTask

ROOT = Path(__file__).parents[2]
# Choosing and encoding the examples for the report would take a third of a run.
QUICK = "--global-batch-size 12 --max-steps 6 --warmup 2 --log-every 1 --workers 0 --no-examples"


def flags(table, output, extra=""):
    """A quick run of a tiny model on the CPU. Flags in `extra` win over those before them."""
    quick = QUICK.split()
    if "--batch-size" in extra:
        del quick[:2]
    fixed = f"--train-data {table} --output {output} --device cpu --precision fp32"
    return [*TINY_FLAGS, *quick, *fixed.split(), *extra.split()]


def keywords(data, output, **extra):
    """The run of `flags`, as the keywords of a `Trainer`."""
    quick = {"global_batch_size": 12, "max_steps": 6, "warmup": 2, "log_every": 1, "workers": 0}
    quick["examples"] = False
    fixed = {"train_data": data, "output": output, "device": "cpu", "precision": "fp32"}
    return ({} if "model" in extra else FRONT_END | TOWERS) | quick | fixed | extra


def pretrain(settings):
    return fit(settings)


def train(table, output, extra=""):
    return pretrain(parse_settings(flags(table, output, extra)))


def launch(arguments, processes=1, module="training.main", status=0, env=(), cwd=ROOT):
    """Run a module as a user would, and check its exit status unless that is None."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(torchrun if processes > 1 else []), "-m", module]
    result = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | dict(env),
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert status is None or result.returncode == status, result.stderr
    return result


def prepare(arguments, world=None):
    """Return the state, batches and data that the trainer would start with."""
    world = world or World(device=torch.device("cpu"))
    if world.device.type == "cuda":
        set_up_cuda(world.device)
    settings = resolve(parse_settings(arguments), Path("unused"), world, None)
    task, steps = ContrastiveTask(settings, world), settings.loop.max_steps
    task.build_model()
    return create_state(task, steps), task.batches(range(steps)), task.data


def records(run, name="train"):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = (run / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def column(run, key):
    return [record[key] for record in records(run)]


def weights(run):
    return load_file(run / "model" / "model.safetensors")


def saved_steps(run):
    return [int(path.name[5:]) for path in sorted(run.glob("checkpoints/step_" + "?" * 9))]


def unfinish(run, keep_step):
    """Leave the folder as a kill would have, some time after the checkpoint of `keep_step`."""
    shutil.rmtree(run / "model")
    for path in (run / "checkpoints").iterdir():
        if int(path.name.removeprefix("step_")) > keep_step:
            shutil.rmtree(path)


def steps_logged(run):
    """Safe to call while the run is writing."""
    path = run / "train.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def assert_identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
