import copy
import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.runs import assert_identical, flags, prepare
from training.reporting.meters import HealthMeter
from training.settings.data import DataConfig
from training.train import compute_gradient, train_step


def everything(state):
    optimizers = {name: o.state_dict()["state"] for name, o in state.optimizers.items()}
    return copy.deepcopy([state.task.model.state_dict(), optimizers])


@pytest.mark.parametrize("precision", ["bf16", "amp"])
def test_half_precision_gives_the_true_loss_and_gradient_norm(table, precision):
    results = []
    for name in ("fp32", precision):
        state, batches, _ = prepare(flags(table, "unused", f"--precision {name}"))
        state.precision.scaler._init_scale = 256.0
        results.append(train_step(state, next(batches))[:2])
    assert results[0] != results[1]
    torch.testing.assert_close(*results, rtol=0.03, atol=0)


def test_float16_backs_off_until_the_gradient_fits(table):
    state, batches, _ = prepare(flags(table, "unused", "--precision amp --split-opt"))
    state.precision.scaler._init_scale = 2.0**24
    batch, start, skipped = next(batches), everything(state)[0], 0
    while train_step(state, batch).skipped:
        skipped += 1
        assert state.precision.scaler.get_scale() == 2.0 ** (24 - skipped) > 1
        assert_identical(everything(state)[0], start)
    assert skipped > 0
    assert not torch.equal(state.task.model.logit_scale_a, start["logit_scale_a"])


@pytest.mark.parametrize("fault", ["audio", "gradient"])
def test_a_non_finite_step_changes_no_weight_statistic_or_moment(table, fault):
    extra = "--amodel HTSAT-nano --split-opt --grad-clip-norm 1 --global-batch-size 4"
    state, batches, _ = prepare(flags(table, "unused", extra))
    batch = next(batches)
    assert not train_step(state, batch).skipped
    before = everything(state)
    if fault == "audio":
        batch = replace(batch, audio=batch.audio * torch.nan)
    else:
        state.task.model.text_tower.embedding.weight.register_hook(lambda grad: grad + torch.inf)
    assert train_step(state, batch).skipped
    assert_identical(everything(state), before)


@pytest.mark.parametrize("amodel", ["spectrogram-transformer", "HTSAT-nano"])
def test_every_trainable_parameter_gets_a_gradient(table, amodel):
    state, batches, _ = prepare(flags(table, "unused", f"--amodel {amodel}"))
    compute_gradient(state, next(batches))
    idle = [n for n, p in state.task.model.named_parameters() if p.grad is None or not p.grad.any()]
    assert idle == ["logit_scale_t"] and not state.task.model.logit_scale_t.requires_grad


def test_the_step_clamps_the_logit_scale(table):
    state, batches, _ = prepare(flags(table, "unused"))
    state.task.model.logit_scale_a.data.fill_(6)
    train_step(state, next(batches))
    assert state.task.model.logit_scale_a.item() == pytest.approx(math.log(100))


def test_32_pairs_are_learnt_by_heart(table):
    extra = "--global-batch-size 32 --max-steps 150 --lr 3e-3 --warmup 10"
    state, batches, _ = prepare(flags(table, "unused", extra))
    batch = next(batches)
    losses = [train_step(state, batch).loss for _ in range(150)]
    assert losses[0] > 3 and losses[-1] < 0.3


class HostReads(TorchDispatchMode):
    """Collects the operations whose result the host would have to wait for on a GPU."""

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        by_mask = operation is torch.ops.aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        name = operation.overloadpacket.__name__
        if by_mask or name in {"_local_scalar_dense", "nonzero", "equal", "masked_select"}:
            self.reads.append(name)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("extra", ["--precision amp", "--amodel HTSAT-nano --tmodel roberta"])
def test_a_step_never_reads_a_value_on_the_host(table, published, monkeypatch, extra):
    if "roberta" in extra:
        published("roberta-base")
    extra += " --split-opt --grad-clip-norm 1 --global-batch-size 2 --no-kernels"
    state, batches, _ = prepare(flags(table, "unused", extra))
    batch, health = next(batches), HealthMeter(state.world, DataConfig())
    # Take a GPU's path: on a CPU, HTS-AT looks at which clips drop a branch.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with HostReads() as mode:
        health.record_batch(batch)
        health.record_step(train_step(state, batch).skipped)
        assert mode.reads == []
        health.report(1)
        assert mode.reads, "the check must be able to see a read"
