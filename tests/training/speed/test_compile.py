from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from tests.support.models import tiny_encoder
from tests.support.ranks import spawn
from tests.support.runs import column, flags, prepare
from tests.support.sounds import write_sounds
from training.train import evaluate, train_step


def test_compiled_steps_match_eager_ones_and_never_recompile(table, tmp_path, monkeypatch):
    # Tracing is what this checks. Generating code for seven shapes would take minutes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    losses, few = {}, write_sounds(tmp_path, clips=3)
    for switch in ("--no-compile", "--compile"):
        extra = f"--amodel HTSAT-nano --global-batch-size 4 --val-data {few} {switch}"
        extra += " --enable-fusion --clip-seconds 0.5 --kernels"
        state, batches, data = prepare(flags(table, "unused", extra))
        counters.clear()
        losses[switch] = [train_step(state, next(batches)).loss]
        with torch.compiler.set_stance("fail_on_recompile"):
            evaluate(state, data.validation)
            losses[switch] += [train_step(state, batch).loss for batch in batches]
    assert counters["stats"]["unique_graphs"] > 1 and not counters["graph_break"]
    torch.testing.assert_close(*losses.values(), rtol=1e-3, atol=0)


def test_recomputed_blocks_are_still_compiled_and_replay_their_dropout(
    table, monkeypatch, tmp_path, published
):
    published("roberta-base")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    extra = (
        f"--tmodel {tiny_encoder(tmp_path, 'roberta')} --micro-batch-size 6 --grad-checkpointing"
    )
    norms = []
    for switch in ("--no-compile", "--compile"):
        state, batches, _ = prepare(flags(table, "unused", f"{extra} {switch}"))
        torch.compiler.reset()
        counters.clear()
        norms.append(train_step(state, next(batches)).grad_norm)
    # Each tower's block, with a graph and without.
    assert counters["stats"]["unique_graphs"] >= 4 and not counters["graph_break"]
    torch.testing.assert_close(*norms, rtol=1e-3, atol=0)


def test_compiling_works_under_ddp(table, tmp_path):
    # Code without vector instructions compiles much sooner.
    env = {"ATEN_CPU_CAPABILITY": "default"}
    for switch in ("compile", "no-compile"):
        spawn(flags(table, tmp_path / switch, f"--{switch}"), processes=2, env=env)
    expected = column(tmp_path / "no-compile", "grad_norm")
    assert column(tmp_path / "compile", "grad_norm") == pytest.approx(expected, rel=1e-3)
