import shutil

import pytest
import torch
from torch import distributed as dist

from tests.support.runs import assert_identical, column, flags, launch, prepare, train, weights
from training.distributed.launcher import Placement
from training.distributed.torch_collectives import TorchCollectives
from training.distributed.world import World
from training.train import train_step

pytestmark = pytest.mark.gpu
FASTEST = "--compile --kernels --cuda-graphs --int16-audio"


@pytest.mark.parametrize("extra", ["", "--precision amp --kernels", f"--precision bf16 {FASTEST}"])
def test_the_first_step_matches_the_cpu_and_the_run_resumes(table, tmp_path, extra):
    common = f"--amodel HTSAT-nano --drop-path 0 --val-data {table} --save-every 3 --max-steps 12"
    train(table, tmp_path / "cpu", common)
    run, on_gpu = tmp_path / "gpu", f"{common} --device cuda --workers 2 {extra}"
    train(table, run, on_gpu)
    losses = column(run, "loss")
    assert losses[0] == pytest.approx(column(tmp_path / "cpu", "loss")[0], rel=0.02)
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints" / "step_000000012")
    train(table, run, on_gpu)
    assert column(run, "loss") == pytest.approx(losses, rel=0.01)


@pytest.mark.parametrize("precision", ["bf16", "amp", "bf16 --kernels"])
def test_steps_never_wait_for_the_device(table, precision):
    extra = f"--amodel HTSAT-nano --precision {precision} --grad-clip-norm 1"
    state, batches, _ = prepare(
        flags(table, "unused", extra), World(device=torch.device("cuda", 0))
    )
    train_step(state, next(batches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [train_step(state, batch).loss for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


def test_nccl_carries_each_collective():
    """With one rank, which is all that NCCL allows on one GPU."""
    device, value = torch.device("cuda", 0), torch.arange(3.0).cuda()
    collectives = TorchCollectives(dist.HashStore(), Placement(), device, "nccl")
    world = World(device=device, collectives=collectives)
    try:
        assert world.sum(value).tolist() == world.gather(value)[0].tolist() == [0, 1, 2]
        assert world.gather_objects("one") == ["one"] and world.agree(True, False) == [True, False]
    finally:
        collectives.close()


def test_deterministic_kernels_make_a_resume_exact(table, tmp_path):
    extra = "--amodel HTSAT-nano --device cuda --deterministic --micro-batch-size 4"
    faulty = {"module": "tests.support.faulty_main"}
    launch(flags(table, tmp_path / "whole", extra), **faulty)
    launch(flags(table, tmp_path / "broken", extra), **faulty, env={"FAULT": "SIGTERM@3"})
    launch(flags(table, tmp_path / "broken", extra), **faulty)
    assert_identical(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


@pytest.mark.parametrize("extra", ["", "--cuda-graphs", "--parallel fsdp --micro-batch-size 2"])
def test_two_processes_match_one(table, tmp_path, extra):
    """On NCCL where there are two GPUs, else on gloo."""
    train(table, tmp_path / "one", "--device cuda")
    launch(flags(table, tmp_path / "two", f"--device cuda --val-data {table} {extra}"), processes=2)
    expected = column(tmp_path / "one", "grad_norm")
    assert column(tmp_path / "two", "grad_norm") == pytest.approx(expected, rel=5e-3)
