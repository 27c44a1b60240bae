"""Train a model for each list of flags in a JSON file; `<file>.<rank>` gets what a rank saw."""

import json
import sys
from pathlib import Path

import torch

from tests.support.runs import prepare
from training.distributed.join import join_world
from training.settings.sections import HardwareConfig
from training.train import train_step


def observe(arguments, world):
    state, batches, _ = prepare(arguments, world)
    trainable = {n: p for n, p in state.task.model.named_parameters() if p.requires_grad}
    seen, losses, long_clips = [], [], []
    for name, parameter in trainable.items():
        parameter.register_hook(lambda _, name=name: seen[-1].add(name))
    before = {name: parameter.detach().clone() for name, parameter in trainable.items()}
    for batch in batches:
        seen.append(set())
        losses.append(train_step(state, batch).loss.item())
        long_clips.append(0 if batch.views is None else len(batch.views))
    moved = {name for name in trainable if not torch.equal(before[name], trainable[name])}
    return {
        "without_gradient": sorted(trainable.keys() - set.intersection(*seen)),
        "unmoved": sorted(trainable.keys() - moved),
        "checksum": sum(parameter.double().sum().item() for parameter in trainable.values()),
        "losses": losses,
        "long_clips": long_clips,
    }


if __name__ == "__main__":
    with join_world(HardwareConfig(device="cpu")) as world:
        cases = json.loads(Path(sys.argv[1]).read_text())
        seen = [observe(arguments, world) for arguments in cases]
        Path(f"{sys.argv[1]}.{world.rank}").write_text(json.dumps(seen))
