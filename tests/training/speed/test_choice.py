import logging

import pytest
import torch

from open_clap import InputError
from open_clap.kernels import fused_windows, native, windows_cpu
from open_clap.towers.swin import SwinBlock
from tests.support.runs import flags, prepare, train
from training.settings.flags import parse_settings
from training.train import train_step

SWIN = "--amodel HTSAT-nano --global-batch-size 2"


def uses_kernels(state):
    return {one.kernels for one in state.task.model.modules() if isinstance(one, SwinBlock)}


@pytest.mark.parametrize(
    ("extra", "kernels", "line"),
    [
        (SWIN, {True}, "kernels; no compiling (it does not pay on a CPU); no CUDA graphs (they"),
        (f"{SWIN} --no-kernels --no-compile", {False}, "(turned off); no compiling (turned off)"),
        (f"{SWIN} --precision amp", {False}, "no kernels (on a CPU they need bf16 or fp32)"),
        ("", set(), "no kernels (they are for training HTS-AT)"),
    ],
)
def test_one_line_says_what_was_chosen_and_why_not(table, caplog, extra, kernels, line):
    caplog.set_level(logging.INFO)
    assert uses_kernels(prepare(flags(table, "unused", extra))[0]) == kernels
    (said,) = (text for text in caplog.messages if text.startswith("Speed-ups: "))
    assert line in said


@pytest.mark.parametrize("fault", ["no compiler", "wrong result", "wrong gradient"])
def test_kernels_that_fail_are_dropped_unless_they_were_asked_for(
    table, monkeypatch, caplog, fault
):
    for cached in (native._build, fused_windows.check_kernels):
        cached.cache_clear()
    forward, backward = windows_cpu.forward, windows_cpu.backward
    if fault == "no compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    elif fault == "wrong result":
        monkeypatch.setattr(windows_cpu, "forward", lambda *given: forward(*given) * 1.001)
    else:
        monkeypatch.setattr(
            windows_cpu, "backward", lambda *x: (backward(*x)[0], backward(*x)[1].mT.contiguous())
        )
    reason = "C\\+\\+ compiler" if fault == "no compiler" else "differs from its reference"
    with pytest.raises(InputError, match=f"--kernels .*{reason}"):
        prepare(flags(table, "unused", f"{SWIN} --kernels"))
    state, batches, _ = prepare(flags(table, "unused", SWIN))
    assert "going on without our kernels" in caplog.text and uses_kernels(state) == {False}
    assert torch.isfinite(train_step(state, next(batches)).grad_norm)


def test_a_runs_config_leaves_the_choice_to_the_next_machine(table, tmp_path):
    train(table, tmp_path, "--max-steps 1")
    hardware = parse_settings(["--config", str(tmp_path / "config.yaml")]).hardware
    assert hardware.compile is hardware.kernels is hardware.cuda_graphs is None
