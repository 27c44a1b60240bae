"""Real processes on gloo."""

import json

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support.ranks import spawn
from tests.support.runs import column, flags, launch, records, train, weights
from tests.support.sounds import write_sounds


def test_processes_and_workers_do_not_change_the_curve(table, tmp_path):
    common = f"--config small --precision fp32 --global-batch-size 32 --train-data {table}"
    common += " --device cpu --max-steps 10 --clip-seconds 0.5 --warmup 5 --log-every 1"
    runs = {(p, w): tmp_path / f"{p}-{w}" for p, w in ((1, 0), (1, 2), (2, 2))}
    for (processes, workers), run in runs.items():
        spawn(f"{common} --workers {workers} --output {run}".split(), processes)
    for run in runs.values():
        assert column(run, "step") == list(range(1, 11))
        for key in ("loss", "grad_norm"):
            assert column(run, key) == pytest.approx(column(runs[1, 0], key), rel=1e-3)


def test_evaluation_is_the_same_on_uneven_shares_and_idle_ranks(table, tmp_path, parallel):
    pair = write_sounds(tmp_path, clips=2, name="pair")
    extra = f"--examples --val-data {table} {pair} --eval-batch-size 7 --lr 0 --max-steps 1"
    expected = train(table, tmp_path / "one", extra)
    spawn(flags(table, tmp_path / "three", f"{extra} --parallel {parallel}"), processes=3)
    assert records(tmp_path / "three", "results") == [pytest.approx(expected)]
    assert (expected["sounds/num_samples"], expected["pair/num_samples"]) == (48, 2)


@pytest.mark.parametrize("fault", ["nan-audio", "infinite-loss"])
def test_one_ranks_bad_step_is_skipped_by_all_and_reported(table, tmp_path, fault, parallel):
    run = tmp_path / "run"
    extra = "--amodel PANN-nano --global-batch-size 4 --max-steps 4 --log-every 2 --save-every 1"
    extra += f" --parallel {parallel}"
    result = spawn(
        flags(table, run, extra), 2, module="tests.support.faulty_main", env={"FAULT": f"{fault}@1"}
    )
    assert "rank 0 untouched: True" in result.stderr and "rank 1 untouched: True" in result.stderr
    assert result.stderr.count("skipped 1 steps") == 1
    assert column(run, "skipped_steps") == [1, 0]
    assert all(weight.isfinite().all() for weight in weights(run).values())

    dcp_to_torch_save(run / "checkpoints" / "step_000000002", tmp_path / "state.pt")
    stored = torch.load(tmp_path / "state.pt")
    assert all(tensor.isfinite().all() for tensor in stored.values())
    assert {tensor.item() for name, tensor in stored.items() if name.endswith(".step")} == {1}


def test_ranks_back_off_together_from_a_loss_scale_that_overflows(table, tmp_path, parallel):
    extra = (
        "--precision amp --split-opt --grad-clip-norm 0.1 --optimizer sgd --lr 0.1 --max-steps 9"
    )
    spawn(flags(table, tmp_path, f"{extra} --parallel {parallel} --micro-batch-size 3"), 2)
    skipped = column(tmp_path, "skipped_steps")
    state = json.loads((tmp_path / "checkpoints" / "step_000000009" / "state.json").read_text())
    assert 0 < sum(skipped) < 8 and state["scaler"]["scale"] == 2 ** (16 - sum(skipped))
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())


def test_clipped_sgd_takes_the_steps_of_one_process(table, tmp_path, parallel):
    extra = "--optimizer sgd --momentum 0.9 --lr 0.3 --grad-clip-norm 0.5"
    train(table, tmp_path / "one", extra)
    spawn(flags(table, tmp_path / "three", f"{extra} --parallel {parallel}"), 3)
    assert min(column(tmp_path / "one", "grad_norm")) > 0.5
    torch.testing.assert_close(
        weights(tmp_path / "three"), weights(tmp_path / "one"), atol=1e-4, rtol=0
    )


def test_a_mistake_is_reported_once(table, tmp_path):
    result = launch(flags(table, tmp_path / "run", "--global-batch-size 7"), 2, status=1)
    assert result.stderr.count("error: a global batch size of 7 cannot be split") == 1
    assert "InputError" not in result.stderr and "exitcode  : 2" in result.stderr
    assert not (tmp_path / "run").exists()
