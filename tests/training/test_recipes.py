"""The shipped configs, on real audio."""

import json
import math

import pytest

from tests.support.ranks import spawn
from tests.support.runs import column, launch


def data(folder):
    return ["--train-data", folder / "train.csv", "--val-data", folder / "test.csv"]


def test_small_learns_spoken_digits_on_two_processes(recordings, tmp_path):
    result = launch(["--config=small", *data(recordings / "fsdd"), "--output", tmp_path], 2)
    metrics = json.loads(result.stdout)
    assert metrics["test/num_samples"] == 300 and metrics["test/zero_shot_acc"] >= 0.95


def test_htsat_tiny_roberta_takes_steps(recordings, published, tmp_path):
    published("roberta-base")
    arguments = "--config htsat-tiny-roberta --batch-size 2 --max-steps 2 --log-every 1 --workers 1"
    table = recordings / "esc10" / "train.csv"
    spawn([*arguments.split(), "--train-data", table, "--output", tmp_path], processes=2)
    assert column(tmp_path, "loss") == pytest.approx([math.log(4)] * 2, abs=0.3)
    assert min(column(tmp_path, "grad_norm")) > 0
