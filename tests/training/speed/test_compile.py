import pytest
import torch
from torch._dynamo.utils import counters

from open_clap.towers.spectrogram_transformer import SpectrogramTransformer
from tests.support.ranks import spawn
from tests.support.runs import column, flags, prepare
from tests.support.sounds import write_sounds
from training import train
from training.distributed.world import World
from training.speed.parallelize import SpeedUps
from training.train import evaluate, train_step


def only_traced(graph, inputs, _):
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def test_compiled_steps_match_eager_ones_and_never_recompile(table, tmp_path, monkeypatch):
    # Tracing is what this checks. Generating code for seven shapes would take minutes.
    monkeypatch.setattr("torch._inductor.compile", only_traced)
    losses, few = {}, write_sounds(tmp_path, clips=3)
    for switch in ("--no-compile", "--compile"):
        extra = f"--amodel HTSAT-nano --global-batch-size 4 --val-data {few} {switch}"
        extra += " --enable-fusion --clip-seconds 0.5 --kernels"
        state, batches, _ = prepare(flags(table, "unused", extra))
        counters.clear()
        losses[switch] = [train_step(state, next(batches)).loss]
        with torch.compiler.set_stance("fail_on_recompile"):
            evaluate(state, state.task.validation)
            losses[switch] += [train_step(state, batch).loss for batch in batches]
    assert counters["stats"]["unique_graphs"] > 1 and not counters["graph_break"]
    torch.testing.assert_close(*losses.values(), rtol=1e-3, atol=0)


def test_a_replayed_micro_batch_drops_the_units_that_its_first_pass_did(
    table, monkeypatch, roberta, device, compiler
):
    """With Inductor itself, whose own random numbers are what could differ."""
    extra = f"--tmodel {roberta} --micro-batch-size 6 --grad-checkpointing --freeze-audio"
    passes, real_forward = [], train._forward

    def forward(*given, **options):
        passes.append(outputs := real_forward(*given, **options))
        return outputs

    monkeypatch.setattr(train, "_forward", forward)
    # Code without vector instructions compiles much sooner.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr(SpectrogramTransformer, "methods_to_compile", lambda _: [])
    gradients = []
    for switch in ("--no-compile", "--compile"):
        state, batches, _ = prepare(
            flags(table, "unused", f"{extra} {switch}"), World(device=device)
        )
        counters.clear()
        batch = next(batches)
        # The second time, any random state that the compiled code keeps would have moved on.
        for _ in range(2):
            state.task.model.zero_grad()
            train.compute_gradient(state, batch)
            torch.testing.assert_close(passes[-4:-2], passes[-2:], rtol=0, atol=1e-4)
            weights = state.task.model.text_tower.parameters()
            gradients.append(torch.cat([weight.grad.flatten() for weight in weights]).cpu())
    assert counters["stats"]["unique_graphs"] >= 2 and not counters["graph_break"]
    # On a GPU, compiling pads the captions, and so draws other masks than eager mode.
    for other in gradients[:-1] if device.type == "cpu" else gradients[2:-1]:
        assert (other - gradients[-1]).norm() < 1e-3 * other.norm()


def test_a_failure_after_some_blocks_are_compiled_leaves_the_gradient_right(
    table, monkeypatch, caplog
):
    """Checkpointing recomputes each block, which must then run as it first did."""
    graphs = []

    def fails_second(graph, inputs, options):
        if graphs:
            raise OSError("no space left")
        graphs.append(graph)
        return only_traced(graph, inputs, options)

    monkeypatch.setattr("torch._inductor.compile", fails_second)
    monkeypatch.setattr(SpeedUps, "_why_no_compiling", lambda *_: None)
    torch.compiler.reset()
    norms = []
    for switch in ("--no-compile", ""):
        extra = f"--grad-checkpointing --max-steps 2 --text-width 48 {switch}"
        state, batches, _ = prepare(flags(table, "unused", extra))
        norms.append([train_step(state, batch).grad_norm for batch in batches])
    assert graphs and caplog.text.count("going on without compiling (no space left)") == 1
    torch.testing.assert_close(*norms, rtol=1e-3, atol=0)


@pytest.mark.parametrize("wrong", ["outputs", "gradients"])
def test_wrong_compiled_code_is_found_before_it_trains(table, monkeypatch, caplog, roberta, wrong):
    def spoil(result):
        return 2 * result if wrong == "outputs" else 2 * result - result.detach()

    def miscompiled(graph, *_):
        return lambda *inputs: [*map(spoil, graph(*inputs))]

    monkeypatch.setattr("torch._inductor.compile", miscompiled)
    monkeypatch.setattr(SpeedUps, "_why_no_compiling", lambda *_: None)
    # Its dropout must not hide the fault.
    monkeypatch.setattr(SpectrogramTransformer, "methods_to_compile", lambda _: [])
    torch.compiler.reset()
    norms = []
    for switch in ("--no-compile", ""):
        state, batches, _ = prepare(
            flags(table, "unused", f"--tmodel {roberta} --max-steps 2 {switch}")
        )
        norms.append([train_step(state, batch).grad_norm for batch in batches])
    torch.compiler.reset()
    assert caplog.text.count("compiled code differs from plain PyTorch") == 1
    torch.testing.assert_close(*norms, rtol=1e-5, atol=0)


def test_compiling_works_under_ddp(table, tmp_path):
    # Code without vector instructions compiles much sooner.
    env = {"ATEN_CPU_CAPABILITY": "default"}
    for switch in ("compile", "no-compile"):
        spawn(flags(table, tmp_path / switch, f"--{switch}"), processes=2, env=env)
    expected = column(tmp_path / "no-compile", "grad_norm")
    assert column(tmp_path / "compile", "grad_norm") == pytest.approx(expected, rel=1e-3)
