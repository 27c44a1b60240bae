"""`training.main`, or the module in COMMAND, with the tests' towers and a fault.

FAULT names it as `<kind>@<step>`. Most strike the last rank alone.
"""

import multiprocessing
import os
import resource
import runpy
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import torch

import tests.support.models  # noqa: F401
from training import train
from training.checkpoint import manager as checkpoints
from training.distributed.launcher import find_placement
from training.tasks.contrastive import ContrastiveTask

FAULT, _, AT = os.environ.get("FAULT", "").partition("@")
if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
    FAULT = ""
PLACE = find_placement()
real_step, real_evaluate, real_publish = train.train_step, train.evaluate, checkpoints.publish
real_losses, stepped_on = ContrastiveTask.weighted_sum, threading.Event()


def train_step(state, batch):
    now = str(state.step + 1) == AT
    here = now and PLACE.rank == PLACE.size - 1
    if now and FAULT == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if now and FAULT == "full-disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    if here and FAULT.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[FAULT])
    if here and FAULT == "dead-worker":
        multiprocessing.active_children()[0].kill()
    if here and FAULT == "bad-data":
        # In one go, or a clip that is just being read would be trained on as one that is cut off.
        for clip in Path(os.environ["CLIPS"]).glob("*.wav"):
            (zeros := clip.with_suffix(".zeros")).write_bytes(bytes(clip.stat().st_size))
            zeros.replace(clip)
    if here and FAULT == "hang":
        time.sleep(3600)
    if here and FAULT == "nan-audio":
        batch = replace(batch, audio=batch.audio * torch.nan)
    if here and FAULT == "infinite-loss":
        state.task.weighted_sum = lambda *given: real_losses(state.task, *given) + torch.inf
    if FAULT == "slow-disk" and state.step > int(AT):
        stepped_on.set()
    if not (now and FAULT in ("nan-audio", "infinite-loss")):
        return real_step(state, batch)
    before = {name: value.clone() for name, value in state.task.model.state_dict().items()}
    result = real_step(state, batch)
    vars(state.task).pop("weighted_sum", None)
    after = state.task.model.state_dict()
    untouched = all((before[name] == after[name]).all() for name in before)
    os.write(2, f"rank {PLACE.rank} untouched: {untouched}\n".encode())
    return result


def evaluate(state, validation):
    here = str(state.step) == AT and PLACE.rank == PLACE.size - 1
    if here and FAULT == "stop-in-evaluation":
        os.kill(os.getpid(), signal.SIGTERM)
    if here and FAULT == "slow-evaluation":
        busy_for(float(os.environ["SECONDS"]))
    return real_evaluate(state, validation)


class Callback:
    def on_step(self, state, result):
        if FAULT == "callback" and str(state.step) == AT and PLACE.rank == PLACE.size - 1:
            raise ZeroDivisionError("in a callback")


def busy_for(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.3)
        time.sleep(0.3)


def publish(path):
    now = path.name.removeprefix("step_").lstrip("0") == AT
    if now and FAULT == "kill-in-save":
        os.kill(os.getpid(), signal.SIGKILL)
    if now and FAULT == "slow-disk":
        Path(path.parent.parent, "went_on").write_text(str(stepped_on.wait(300)))
    real_publish(path)


if __name__ == "__main__":
    train.train_step, train.evaluate, checkpoints.publish = train_step, evaluate, publish
    runpy.run_module(os.environ.get("COMMAND", "training.main"), run_name="__main__")
