"""On a CPU, these check what lies around the graphs: a stand-in just runs the work again."""

import pickle
from copy import deepcopy

import pytest
import torch

from open_clap import InputError
from tests.support.manual import write_terms
from tests.support.models import tiny_model
from tests.support.ranks import spawn
from tests.support.replayed import replay_on_a_cpu
from tests.support.runs import assert_identical, column, flags, prepare, train
from tests.support.sounds import write_sounds
from training.distributed.world import World
from training.speed.shapes import PaddedForward, ladder
from training.train import evaluate, train_step


@pytest.mark.parametrize(
    "extra",
    [
        "--amodel HTSAT-nano --tmodel {} --micro-batch-size 2 --global-batch-size 5",
        "--amodel HTSAT-nano --tmodel {} --precision bf16 --freeze-text --lr 1e-3",
        "--micro-batch-size 3",
        "--micro-batch-size 3 --config {1}",
    ],
)
def test_replayed_steps_match_plain_ones(
    table, tmp_path, device, extra, monkeypatch, steady_roberta
):
    few = write_sounds(tmp_path / "few", clips=3)
    common = f"--val-data {few} --max-steps 3 --global-batch-size 4 --optimizer sgd --lr 0.01"
    extra = extra.format(steady_roberta, write_terms(tmp_path, 32))
    arguments = flags(table, "unused", f"{common} {extra}")
    runs = []
    for switch in ("--no-cuda-graphs", "--cuda-graphs"):
        if device.type == "cpu" and runs:
            replay_on_a_cpu(monkeypatch.setattr)
        state, batches, _ = prepare([*arguments, switch], World(device=device))
        norms = [train_step(state, batch).grad_norm for batch in batches]
        runs.append([*norms, *state.buffers.snapshot()])
    gradients = state.parallel.gradient_buffers
    assert {*gradients} >= {*state.task.model.audio_tower.parameters()}
    torch.testing.assert_close(*runs, rtol=3e-2 if "bf16" in extra else 1e-3, atol=0)
    assert evaluate(state, state.task.validation)


@pytest.mark.parametrize("parallel", ["ddp", "horovod"], indirect=True)
def test_ranks_exchange_the_gradients_that_replays_leave(table, tmp_path, parallel):
    extra = "--micro-batch-size 4 --optimizer sgd --lr 0.1 --freeze-text-after 1"
    train(table, tmp_path / "plain", extra)
    arguments = flags(table, tmp_path / "replayed", f"{extra} --parallel {parallel}")
    result = spawn(arguments, 2, "tests.support.replayed")
    assert "Speed-ups: CUDA graphs" in result.stderr and "going on without" not in result.stderr
    expected = column(tmp_path / "plain", "grad_norm")
    assert column(tmp_path / "replayed", "grad_norm") == pytest.approx(expected, rel=1e-4)


def test_a_tower_that_a_callback_changes_is_recorded_again_and_then_given_up(
    table, monkeypatch, caplog
):
    replay_on_a_cpu(monkeypatch.setattr)
    state, batches, _ = prepare(flags(table, "unused", "--max-steps 7"))
    tower, recorded = state.task.model.text_tower, []
    for batch in batches:
        tower.embedding.train(state.step % 2 == 0)
        train_step(state, batch)
        recorded.append(next(iter(tower.forward._graphs.values()), None))
    assert len({*recorded[:5]} - {None}) == 5 and recorded[5:] == [None, None]
    assert sum("its settings keep changing" in text for text in caplog.messages) == 1


def test_a_copy_of_the_model_is_plain_and_has_its_own_weights(table, monkeypatch):
    replay_on_a_cpu(monkeypatch.setattr)
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *given: function(*given))
    state, batches, _ = prepare(flags(table, "unused", "--compile"))
    inputs = state.task.inputs(batch := next(batches))
    train_step(state, batch)
    expected = state.task.model(*inputs)
    copies = deepcopy(state.task.model), pickle.loads(pickle.dumps(state.task.model))
    train_step(state, next(batches))
    for copy in copies:
        torch.testing.assert_close(copy(*inputs), expected)


def test_a_backward_pass_whose_activations_are_gone_is_refused(table, monkeypatch):
    replay_on_a_cpu(monkeypatch.setattr)
    state, batches, _ = prepare(flags(table, "unused"))
    first, second = (state.task.model(*state.task.inputs(next(batches)))[0] for _ in range(2))
    second.sum().backward()
    with pytest.raises(RuntimeError, match="only its latest forward pass"):
        first.sum().backward()


def test_a_second_backward_pass_is_refused(table, monkeypatch):
    """The first one has used the activations' memory for its own work."""
    replay_on_a_cpu(monkeypatch.setattr)
    state, batches, _ = prepare(flags(table, "unused"))
    total = state.task.model(*state.task.inputs(next(batches)))[0].sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="for one backward pass"):
        total.backward()


def test_hooks_on_a_tower_and_on_a_weight_are_called_beside_graphs(table, monkeypatch, caplog):
    replay_on_a_cpu(monkeypatch.setattr)
    state, batches, _ = prepare(flags(table, "unused"))
    tower, calls = state.task.model.audio_tower, []
    train_step(state, next(batches))
    tower.register_forward_hook(lambda *_: calls.append("tower"))
    [*tower.parameters()][-1].register_hook(lambda _: calls.append("weight"))
    train_step(state, next(batches))
    assert calls == ["tower", "weight"] and "going on without" not in caplog.text


def test_running_the_shapes_ahead_leaves_no_trace():
    models = [tiny_model(amodel="PANN-nano")]
    models.append(deepcopy(models[0]))
    waveform, outputs = torch.randn(3, 9000), []
    for model, warms_up in zip(models, (False, True), strict=True):
        PaddedForward(model, "audio", warms_up)
        torch.manual_seed(0)
        outputs.append((model.encode_audio(waveform), model.state_dict()))
    assert_identical(*outputs)


def test_the_shapes_reach_the_largest_size_and_waste_little():
    assert ladder(96, least=2) == [96, 68, 48, 34, 24, 17, 12, 9, 6]
    assert ladder(77, step=16) == [77, 64, 48, 32, 16]
    assert ladder(3, least=2) == [3, 2] and ladder(1, least=2) == [1]


@pytest.mark.parametrize(("extra", "message"), [("", "needs a GPU"), ("--use-bn-sync", "not go")])
def test_graphs_are_refused_where_they_cannot_work(table, tmp_path, extra, message):
    with pytest.raises(InputError, match=f"--cuda-graphs.* {message}"):
        train(table, tmp_path, f"--cuda-graphs {extra}")
