"""Real processes on gloo."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support.runs import column, flags, launch, prepare, records, train, weights
from tests.support.sounds import write_sounds


@pytest.mark.parametrize("processes", [2, 3])
def test_every_rank_has_the_gradient_of_one_big_batch(table, tmp_path, processes):
    arguments = ["--config=small", f"--train-data={table}", f"--output={tmp_path / 'gradient'}"]
    arguments += ["--precision=fp32", "--device=cpu", "--global-batch-size=24", "--workers=0"]
    launch(arguments, processes, module="tests.support.first_gradient")

    state, batches, _ = prepare(arguments)
    model, batch = state.task.model, next(batches)
    audio = model.encode_audio(batch.audio, batch.lengths, stripes=batch.stripes)
    logits = model.logit_scale_a.exp() * audio @ model.encode_text(batch.ids, batch.mask).T
    (-(logits.log_softmax(0) + logits.log_softmax(1)).diag().mean() / 2).backward()
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    for rank in range(processes):
        gradients = torch.load(tmp_path / f"gradient.{rank}")
        torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=0)
        for name, gradient in gradients.items():
            assert (gradient - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


def test_processes_and_workers_do_not_change_the_curve(table, tmp_path):
    common = f"--config small --precision fp32 --global-batch-size 32 --train-data {table}"
    common += " --device cpu --max-steps 20 --warmup 5 --log-every 1"
    runs = {(p, w): tmp_path / f"{p}-{w}" for p in (1, 2) for w in (0, 2)}
    for (processes, workers), run in runs.items():
        launch(f"{common} --workers {workers} --output {run}".split(), processes)
    for run in runs.values():
        assert column(run, "step") == list(range(1, 21))
        for key in ("loss", "grad_norm"):
            assert column(run, key) == pytest.approx(column(runs[1, 0], key), rel=1e-3)


def test_evaluation_is_the_same_on_uneven_shares_and_idle_ranks(table, tmp_path):
    pair = write_sounds(tmp_path, clips=2, name="pair")
    extra = f"--val-data {table} {pair} --eval-batch-size 7 --lr 0 --max-steps 1"
    expected = train(table, tmp_path / "one", extra)
    launch(flags(table, tmp_path / "three", extra), processes=3)
    assert records(tmp_path / "three", "results") == [pytest.approx(expected)]
    assert (expected["sounds/num_samples"], expected["pair/num_samples"]) == (48, 2)


@pytest.mark.parametrize("fault", ["nan-audio", "infinite-loss"])
def test_one_ranks_bad_step_is_skipped_by_all_and_reported(table, tmp_path, fault):
    run = tmp_path / "run"
    extra = "--amodel HTSAT-nano --global-batch-size 4 --max-steps 4 --log-every 2 --save-every 1"
    result = launch(
        flags(table, run, extra), 2, module="tests.support.faulty_main", env={"FAULT": f"{fault}@1"}
    )
    assert "rank 0 untouched: True" in result.stderr and "rank 1 untouched: True" in result.stderr
    assert result.stderr.count("skipped 1 steps") == 1
    assert column(run, "skipped_steps") == [1, 0]
    assert all(weight.isfinite().all() for weight in weights(run).values())

    dcp_to_torch_save(run / "checkpoints" / "step_000000002", tmp_path / "state.pt")
    moments = torch.load(tmp_path / "state.pt")["optimizers"]["all"]["state"].values()
    assert all(one["exp_avg"].isfinite().all() and one["step"] == 1 for one in moments)


def test_a_mistake_is_reported_once(table, tmp_path):
    result = launch(flags(table, tmp_path / "run", "--global-batch-size 7"), 2, status=1)
    assert result.stderr.count("error: a global batch size of 7 cannot be split") == 1
    assert "InputError" not in result.stderr and "exitcode  : 2" in result.stderr
    assert not (tmp_path / "run").exists()
