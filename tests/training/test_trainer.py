"""`Trainer` and `evaluate_model`, as a program or a notebook uses them."""

import json
import logging
import os
import signal
from copy import deepcopy
from pathlib import Path

import pytest
import torch

import open_clap
from open_clap import InputError
from tests.support import evaluations, manual
from tests.support.models import tiny_model
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, column, keywords, saved_steps, train, weights
from training import Trainer, evaluate_model
from training.distributed.stopping import SIGNALS


def test_the_manuals_example_gives_the_curve_of_the_same_command(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    header, *rows = table.read_text().splitlines()
    for name in ("train.csv", "test.csv"):
        Path(name).write_text("\n".join([header, *(f"{table.parent}/{row}" for row in rows[:8])]))
    short = {"max_steps": 3, "global_batch_size": 4, "log_every": 1, "workers": 0, "device": "cpu"}
    exec(manual.TRAINING.replace("lr=3e-4", "lr=3e-4, **short"), found := {"short": short})
    given = [f"--{name.replace('_', '-')}={value}" for name, value in short.items()]
    given += [
        "--config",
        "small",
        "--train-data",
        "train.csv",
        "--val-data",
        "test.csv",
        "--output",
        "b",
        "--lr",
        "3e-4",
    ]
    assert found["scores"] == evaluations.run("main", given)
    assert column(Path("runs/a"), "loss") == column(Path("b"), "loss")
    assert_identical(found["trainer"].model.state_dict(), weights(Path("b")))
    assert evaluations.run("main", [*given, "--output=runs/a"]) == found["scores"]


def test_keywords_win_over_the_config_and_that_over_the_weights(table, model_folder, tmp_path):
    (tmp_path / "c.yaml").write_text(f"pretrained: {model_folder}\nlr: 0.5\nwd: 0.3\nepochs: 9\n")
    given = {"lr": 0, "max_steps": 1, "batch_size": 4, "kernels": None, "workers": 0}
    given |= {"groups": {"text": {"lr": 1e-5}}, "noise_snr_db": (10, 20), "eval": False}
    trainer = Trainer(tmp_path / "c.yaml", train_data=table, output=tmp_path / "run", **given)
    trainer.fit()
    found = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    expected = given | {"noise_snr_db": [10, 20], "batch_size": None, "epochs": None}
    assert found | expected | {"wd": 0.3, "embed_dim": 16} == found
    start = open_clap.load(model_folder)
    assert_identical(trainer.model.audio_tower.state_dict(), start.audio_tower.state_dict())


def test_a_model_from_python_trains_as_its_folder_does_and_gets_the_result(table, tmp_path):
    open_clap.save(model := tiny_model(), tmp_path / "start")
    twin, extra = deepcopy(model), {"loss": "siglip", "lora_rank": 2}
    train(table, tmp_path / "a", f"--pretrained {tmp_path / 'start'} --loss siglip --lora-rank 2")
    # The second finds the run finished.
    for one in (model, twin):
        trainer = Trainer(**keywords(table, tmp_path / "b", model=one, **extra))
        trainer.fit()
        assert trainer.model is one and not one.training
        assert_identical(one.state_dict(), weights(tmp_path / "a"))
        assert all(parameter.requires_grad for parameter in one.parameters())


def test_an_interrupt_saves_and_fit_goes_on_and_leaves_nothing_behind(table, tmp_path):
    class Interrupt:
        def on_step(self, state, result):
            if state.step == 2:
                os.kill(os.getpid(), signal.SIGINT)

    def surroundings():
        return [*map(signal.getsignal, SIGNALS), [*logging.getLogger("training").handlers]]

    before, trainer = (
        surroundings(),
        Trainer(**keywords(table, tmp_path / "a", callbacks=[Interrupt()])),
    )
    with pytest.raises(InputError, match="no trained model"):
        _ = trainer.model
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    assert saved_steps(tmp_path / "a") == [2] and surroundings() == before
    halfway = trainer.model
    trainer.fit()
    train(table, tmp_path / "b")
    assert_identical(trainer.model.state_dict(), weights(tmp_path / "b"))
    assert halfway.logit_scale_a != trainer.model.logit_scale_a


def test_an_error_can_be_caught_and_leaves_the_folder_free(table, tmp_path):
    class Faulty:
        def on_step(self, state, result):
            raise KeyError("mine")

    before = [*map(signal.getsignal, SIGNALS)]
    with pytest.raises(KeyError, match="mine"):
        Trainer(**keywords(table, tmp_path, callbacks=[Faulty])).fit()
    assert [*map(signal.getsignal, SIGNALS)] == before
    Trainer(**keywords(table, tmp_path)).fit()
    assert len(column(tmp_path, "loss")) == 6


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_step": 3}, r"unknown flag --max-step \(did you mean --max-steps"),
        ({"lr": "fast"}, "--lr should be a valid number"),
        ({"lr": [1, 2]}, "--lr should be a valid number"),
        ({"help": True}, "no help="),
        ({"groups": {"txet": {}}}, "the groups are"),
        ({"model": "built", "embed_dim": 8}, "embed_dim= has no effect"),
        ({"model": "built", "init": "xavier"}, "init= has no effect"),
        ({"model": "runs/a"}, "pretrained="),
    ],
)
def test_a_wrong_keyword_is_an_error_at_once(given, message):
    with pytest.raises(InputError, match=message):
        Trainer(**given | ({"model": tiny_model()} if given.get("model") == "built" else {}))


def test_evaluate_model_gives_both_commands_figures(table, model_folder):
    expected, given = {}, f"--pretrained {model_folder} --val-data {table} --bootstrap 20"
    for command in ("retrieval", "zero_shot"):
        expected |= evaluations.figures(evaluations.run(command, given))
    model = open_clap.load(model_folder).train()
    for one in (model, model_folder):
        found = evaluate_model(one, table, bootstrap=20, device="cpu", workers=0)
        assert evaluations.figures(found) == pytest.approx(expected, rel=1e-6)
    assert model.training
    with pytest.raises(InputError, match="unknown flag --output"):
        evaluate_model(model, table, output="results")


def test_two_ranks_can_train_and_evaluate_again_and_again(table, tmp_path):
    spawn([table, tmp_path], 2, "tests.support.fit_in_python")
    first, scored, second, _ = json.loads((tmp_path / "results.json").read_text())
    assert first == second
    assert scored["sounds/loss"] == pytest.approx(first["sounds/loss"])
    train(table, tmp_path / "alone")
    assert column(tmp_path / "first", "loss") == pytest.approx(column(tmp_path / "alone", "loss"))


def test_forward_names_what_its_tuple_holds():
    model = tiny_model(clap_mlploss=True).eval()
    inputs = torch.randn(2, 8000), torch.tensor([8000, 4000]), None, None
    ids, mask = model.tokenizer(["a", "a dog"])
    named = model(*inputs, ids, mask, return_dict=True)
    assert_identical(model(*inputs, ids, mask), tuple(named.values()))
    assert_identical(named["audio_embeddings"], model.encode_audio(*inputs))
    assert_identical(named["text_mlp"], model.text_transform(model.encode_text(ids, mask)))
