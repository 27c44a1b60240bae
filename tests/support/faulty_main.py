"""`training.main` with the fault that the environment variable FAULT names, and HTSAT-nano."""

import os
import signal
from dataclasses import replace

import torch

import tests.support.models  # noqa: F401
from training import main, train
from training.run import checkpoints
from training.task import ContrastiveTask

FAULT, _, AT = os.environ.get("FAULT", "").partition("@")
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
real_step, real_loss, real_publish = train.train_step, ContrastiveTask.losses, checkpoints.publish


def train_step(state, batch):
    now = str(state.step + 1) == AT
    here = now and RANK == RANKS - 1
    if now and FAULT == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if here and FAULT == "nan-audio":
        batch = replace(batch, audio=batch.audio * torch.nan)
    if here and FAULT == "infinite-loss":
        state.task.losses = lambda batch: real_loss(state.task, batch) + torch.inf
    before = {name: value.clone() for name, value in state.task.model.state_dict().items()}
    result = real_step(state, batch)
    vars(state.task).pop("losses", None)
    if now:
        after = state.task.model.state_dict()
        untouched = all(torch.equal(before[name], after[name]) for name in before)
        os.write(2, f"rank {RANK} untouched: {untouched}\n".encode())
    return result


def publish(path):
    if FAULT == "kill-in-save" and int(path.name.removeprefix("step_")) == int(AT):
        os.kill(os.getpid(), signal.SIGKILL)
    real_publish(path)


if __name__ == "__main__":
    train.train_step, checkpoints.publish = train_step, publish
    main.run_command(main.main)
