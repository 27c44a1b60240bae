"""Run the module in COMMAND, and write each step's results to the file in RESULTS.

They stay on the device until the end, since reading one would make the host wait, and hide a race.
FAULTS names functions of `planted.py` to call first, and EVENTS those to call before each step.
"""

import json
import os
import runpy
from pathlib import Path

import tests.support.models  # noqa: F401
from tests.null_gpu import planted
from training import train

results, real_step = {}, train.train_step


def named(variable):
    return [getattr(planted, name) for name in os.environ.get(variable, "").split()]


def train_step(state, batch):
    for event in named("EVENTS"):
        batch = event(state, batch) or batch
    result = real_step(state, batch)
    scale = state.precision.scaler.scale(result.loss.new_ones(()))
    results[state.step] = result.loss, result.grad_norm, result.skipped, scale
    return result


if __name__ == "__main__":
    train.train_step = train_step
    for plant in named("FAULTS"):
        plant()
    runpy.run_module(os.environ["COMMAND"], run_name="__main__")
    if os.environ.get("RANK", "0") == "0":
        steps = {step: [float(one) for one in values] for step, values in results.items()}
        Path(os.environ["RESULTS"]).write_text(json.dumps(steps))
