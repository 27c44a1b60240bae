"""`training.main` with all that surrounds CUDA graphs on a CPU, where values can be checked."""

import math

import torch

from training.cli.main import main_as_module
from training.speed import graphs, parallelize


class Rerunner:
    """Stands in for CUDA's recorder: a replay runs the work again, into the same tensors."""

    def __init__(self, is_urgent):
        pass

    def start_afresh(self):
        pass

    def join(self):
        pass

    def warm_up(self, work):
        return work(), 0

    def record(self, work):
        results = [one.clone() for one in work()]

        def replay():
            with torch.enable_grad():
                for target, one in zip(results, work(), strict=True):
                    target.copy_(one)

        return replay, results

    def free_bytes(self):
        return math.inf


def replay_on_a_cpu(patch):
    patch(graphs, "Recorder", Rerunner)
    patch(parallelize.SpeedUps, "_why_no_graphs", lambda _: None)


if __name__ == "__main__":
    replay_on_a_cpu(setattr)
    main_as_module("train")
