"""On a CPU, these check what lies around the graphs: a stand-in just runs the work again."""

import pytest
import torch

from open_clap import InputError
from tests.support.models import tiny_encoder
from tests.support.runs import flags, prepare, train
from tests.support.sounds import write_sounds
from training.distributed import graphs
from training.distributed.world import World
from training.train import evaluate, train_step


class Rerunner:
    def warm_up(self, work):
        work()

    def record(self, work):
        results = [one.clone() for one in work()]

        def replay():
            with torch.enable_grad():
                for target, one in zip(results, work(), strict=True):
                    target.copy_(one)

        return replay, results


@pytest.mark.parametrize("extra", ["--micro-batch-size 2", "--precision bf16"])
def test_replayed_steps_match_plain_ones(table, tmp_path, device, extra, monkeypatch, published):
    published("roberta-base")
    if device.type == "cpu":
        monkeypatch.setattr(graphs, "Recorder", Rerunner)
    # Padding to a few shapes would change what dropout draws.
    text = tiny_encoder(tmp_path, "roberta", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    few = write_sounds(tmp_path / "few", clips=3)
    extra += f" --amodel HTSAT-nano --tmodel {text} --val-data {few} --max-steps 3"
    extra += " --global-batch-size 4 --optimizer sgd --lr 0.01"
    runs = []
    for replayed in (False, True):
        state, batches, data = prepare(flags(table, "unused", extra), World(device=device))
        model = state.task.model
        if replayed:
            graphs.graph_towers(model)
        norms = [train_step(state, batch).grad_norm for batch in batches]
        runs.append([*norms, *model.audio_tower.input.norm.buffers()])
    assert model.audio_tower.forward._graphs and model.text_tower.forward._graphs
    torch.testing.assert_close(*runs, rtol=3e-2 if "bf16" in extra else 1e-3, atol=0)
    assert evaluate(state, data.validation)


@pytest.mark.parametrize(("extra", "message"), [("", "needs a GPU"), ("--use-bn-sync", "not go")])
def test_graphs_are_refused_where_they_cannot_work(table, tmp_path, extra, message):
    with pytest.raises(InputError, match=f"--cuda-graphs.* {message}"):
        train(table, tmp_path, f"--cuda-graphs {extra}")
