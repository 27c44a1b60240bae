"""The values of a real GPU's own kernels. None of it needs a download or the recordings."""

import shutil
from functools import cache

import pytest
import torch
from torch import distributed as dist

from tests.support.runs import assert_identical, column, flags, launch, prepare, train, weights
from training.distributed.launcher import Placement
from training.distributed.world import TorchCollectives, World
from training.train import compute_gradient

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def closeness(pairs, config):
    """Under InfoNCE, an untrained model's clips would nearly cancel each other's gradients."""
    return 1 - (pairs.embeddings.audio * pairs.embeddings.text).sum(1)


@cache
def third_gradient(table, roberta, device, extra=""):
    """HTSAT-tiny's, by name. By the third batch, graphs are replayed and buffers used again."""
    common = f"--amodel HTSAT-tiny --drop-path 0 --tmodel {roberta} --global-batch-size 4"
    # In 16 bits, one of a ReLU's few units may fall on its other side.
    common += f" --loss {__name__}:closeness --projection linear"
    arguments = flags(table, "unused", f"{common} --workers 1 --prefetch-factor 1 {extra}")
    state, batches, _ = prepare(arguments, World(device=device))
    # Low enough that float16 does not overflow.
    state.precision.scaler = torch.GradScaler(device.type, 256, enabled="amp" in extra)
    for _ in range(3):
        state.task.model.zero_grad()
        batch = next(batches)
        compute_gradient(state, batch)
    named = state.task.model.named_parameters()
    return {name: one.grad.cpu() for name, one in named if one.requires_grad}


@pytest.mark.parametrize(
    ("extra", "tolerance"),
    [
        ("--precision bf16 --compile --cuda-graphs", 0.05),
        ("--precision bf16 --kernels --cuda-graphs", 0.05),
        ("--precision amp --kernels --cuda-graphs", 0.01),
        ("--precision amp --no-kernels --no-cuda-graphs", 0.01),
        # cuDNN rounds the first convolution to TF32.
        ("--precision fp32 --kernels --cuda-graphs", 0.01),
        ("--precision fp32 --no-cuda-graphs", 0.01),
    ],
)
def test_the_gradient_is_the_cpus(table, steady_roberta, extra, tolerance):
    """On a CPU, the worst tensor is off by 0.011 in bf16, and by 0.0013 in float16."""
    if torch.cuda.get_device_capability() < (8, 0) and ("--kernels" in extra or "bf16" in extra):
        pytest.skip("needs an A100 or later")
    found = third_gradient(table, steady_roberta, GPU, extra)
    expected = third_gradient(table, steady_roberta, torch.device("cpu"), "--no-kernels")
    # Some gradients are nothing but rounding, such as that of the keys' bias.
    floor = 1e-3 * max(one.norm() for one in expected.values())
    errors = {
        n: float((found[n] - one).norm() / (one.norm() + floor)) for n, one in expected.items()
    }
    assert max(errors.values()) < tolerance, sorted(errors.items(), key=lambda pair: -pair[1])[:5]


@pytest.mark.parametrize("precision", ["auto", "amp"])
def test_a_run_with_no_speed_flags_keeps_them_all_and_resumes(table, tmp_path, roberta, precision):
    extra = f"--amodel HTSAT-tiny --tmodel {roberta} --device cuda --precision {precision}"
    extra += f" --val-data {table} --val-frequency 0 --save-every 6 --max-steps 9 --workers 2"
    train(table, tmp_path, extra)
    losses, log = column(tmp_path, "loss"), (tmp_path / "out.log").read_text()
    assert "CUDA graphs;" in log and "going on without" not in log
    shutil.rmtree(tmp_path / "model")
    shutil.rmtree(tmp_path / "checkpoints" / "step_000000009")
    train(table, tmp_path, extra)
    assert column(tmp_path, "loss") == pytest.approx(losses, rel=0.01) and min(losses) > 0


def test_graphs_draw_new_dropout_at_each_step_and_the_same_in_a_replay(table, roberta):
    extra = f"--tmodel {roberta} --device cuda --cuda-graphs"
    state, batches, _ = prepare(flags(table, "unused", extra), World(device=GPU))
    batch, losses = next(batches), []
    for step in (0, 1, 0):
        state.step = step
        losses.append(compute_gradient(state, batch).tolist())
    assert losses[0] == pytest.approx(losses[2], abs=1e-5)
    assert losses[0] != pytest.approx(losses[1], abs=1e-5)


def test_nccl_carries_each_collective():
    """With one rank, which is all that NCCL allows on one GPU."""
    device, value = torch.device("cuda", 0), torch.arange(3.0).cuda()
    collectives = TorchCollectives(dist.HashStore(), Placement(), device, "nccl")
    world = World(device=device, collectives=collectives)
    try:
        assert world.sum(value).tolist() == world.gather(value)[0].tolist() == [0, 1, 2]
        assert world.gather_objects("one") == ["one"] and world.sync_errors(True, False) == [
            True,
            False,
        ]
    finally:
        collectives.close()


def test_deterministic_kernels_make_a_resume_exact(table, tmp_path):
    extra = "--amodel HTSAT-nano --device cuda --deterministic --micro-batch-size 4"
    faulty = {"module": "tests.support.faulty_main"}
    launch(flags(table, tmp_path / "whole", extra), **faulty)
    launch(flags(table, tmp_path / "broken", extra), **faulty, env={"FAULT": "SIGTERM@3"})
    launch(flags(table, tmp_path / "broken", extra), **faulty)
    assert_identical(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


@pytest.mark.parametrize("extra", ["--micro-batch-size 4", "--parallel fsdp --micro-batch-size 2"])
def test_two_processes_match_one(table, tmp_path, extra):
    """On NCCL where there are two GPUs, else on gloo."""
    if "fsdp" in extra and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    train(table, tmp_path / "one", "--device cuda")
    launch(flags(table, tmp_path / "two", f"--device cuda --val-data {table} {extra}"), processes=2)
    expected = column(tmp_path / "one", "grad_norm")
    assert column(tmp_path / "two", "grad_norm") == pytest.approx(expected, rel=5e-3)
