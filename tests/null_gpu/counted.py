"""Run the module in COMMAND, and write the null GPU's counters to the folder in COUNTS.

They are taken before each training step and at the end. The process ends before the step in
LAST_STEP, which spares a large model its checkpoint. FAULT names something to go wrong, and FAULTS
some functions of `planted.py`.
"""

import json
import os
import runpy
from pathlib import Path

import torch
from torch._dynamo.utils import counters

import tests.support.models  # noqa: F401
from open_clap.towers.htsat import HTSAT
from tests.null_gpu import null_gpu, planted
from training import train

marks, real_step, real_forward = [], train.train_step, HTSAT.forward


def mark():
    marks.append(null_gpu.counters() | {"compiled": counters["stats"]["unique_graphs"]})


def write():
    mark()
    Path(os.environ["COUNTS"], f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(marks))


def train_step(state, batch):
    mark()
    if str(state.step + 1) == os.environ.get("LAST_STEP"):
        write()
        state.world.gather_objects(None)
        os._exit(0)
    if state.step == 2 and os.environ.get("FAULT") == "hook":
        state.task.model.audio_tower.norm.register_forward_hook(lambda *_: print("hook called"))
    return real_step(state, batch)


def forward_that_reads(tower, audio):
    output = real_forward(tower, audio)
    output.pooled.sum().item()
    return output


if __name__ == "__main__":
    train.train_step = train_step
    if os.environ.get("FAULT") == "read-on-host":
        HTSAT.forward = forward_that_reads
    for name in os.environ.get("FAULTS", "").split():
        getattr(planted, name)()
    if precision := os.environ.get("FP32_PRECISION"):
        torch.backends.fp32_precision = precision
    try:
        runpy.run_module(os.environ["COMMAND"], run_name="__main__")
    finally:
        write()
