"""A user's terms and towers are looked after like our own, and no copy of state is left behind."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import open_clap
from open_clap import InputError
from open_clap.towers.spectrogram_transformer import SpectrogramTransformer
from tests.support.models import tiny_model
from tests.support.ranks import spawn
from tests.support.runs import (
    assert_identical,
    column,
    flags,
    keywords,
    saved_steps,
    train,
    unfinish,
    weights,
)
from training import Trainer, evaluate_model
from training import train as loop
from training.settings.config_file import FORMER_DEFAULTS


class Head(nn.Module):
    def __init__(self, keeps_model=False):
        super().__init__()
        self.keeps_model = keeps_model
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
        self.register_buffer("queue", torch.zeros(0, 16), persistent=False)
        self.norm = nn.BatchNorm1d(16)

    def build(self, model):
        self.layer = nn.Linear(model.config.embed_dim, 1)
        self.model = model if self.keeps_model else None

    def forward(self, pairs, config):
        audio = pairs.embeddings.audio[pairs.own]
        self.queue = torch.cat([self.queue, audio.detach()])
        return self.layer(self.norm(audio)).square()


class Plain:
    def __init__(self):
        self.layers = [nn.Linear(16, 1)]

    def __call__(self, pairs, config):
        return self.layers[0](pairs.embeddings.audio[pairs.own])


class WithASpareLayer(SpectrogramTransformer):
    def __init__(self, config):
        super().__init__(config)
        self.spare = nn.Linear(3, 3)


def fit(table, output, term, **extra):
    return Trainer(**keywords(table, output, losses=["infonce", term], **extra)).fit()


def test_a_skipped_step_leaves_a_terms_buffers_alone(table, tmp_path, monkeypatch):
    def spoil_step_3(state, batch, step=loop.train_step):
        return step(state, replace(batch, audio=batch.audio / (state.step != 2)))

    monkeypatch.setattr(loop, "train_step", spoil_step_3)
    fit(table, tmp_path, term := Head())
    assert saved_steps(tmp_path)[-1] == 6 and term.mask.isinf().any()
    assert term.norm.num_batches_tracked == 5 and len(term.queue) == 5 * 12
    assert term.norm.running_var.isfinite().all() and term.queue.isfinite().all()


def test_a_term_that_keeps_the_model_changes_nothing(table, tmp_path):
    for name, keeps in {"without": False, "with": True}.items():
        fit(table, tmp_path / name, Head(keeps), save_every=3)
    assert column(tmp_path / "with", "grad_norm") == column(tmp_path / "without", "grad_norm")
    unfinish(tmp_path / "with", keep_step=3)
    fit(table, tmp_path / "with", Head(keeps_model=True), save_every=3)
    assert_identical(weights(tmp_path / "with"), weights(tmp_path / "without"))


def test_a_finished_script_gives_its_term_the_trained_weights(table, tmp_path):
    fit(table, tmp_path, first := Head())
    fit(table, tmp_path, again := Head())
    assert_identical(again.state_dict(), first.state_dict())


def test_a_layer_that_nothing_would_train_is_refused(table, tmp_path):
    with pytest.raises(InputError, match="Plain has a layer that would never be trained"):
        fit(table, tmp_path, term := Plain())
    term.layers[0].requires_grad_(False)
    fit(table, tmp_path, term)
    assert saved_steps(tmp_path)[-1] == 6


def test_a_tower_with_an_unused_layer_trains_alike_on_two_ranks(table, tmp_path):
    extra = f"--amodel {__file__}:WithASpareLayer --optimizer sgd --micro-batch-size 3"
    train(table, tmp_path / "one", extra)
    spawn(flags(table, tmp_path / "two", extra), 2)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"))


def test_a_fork_saves_the_model_that_it_trained_at_a_new_lora_scale(table, tmp_path):
    train(table, tmp_path / "first", "--lora-rank 2 --lr 0.01")
    fork = f"--fork-from {tmp_path}/first --lora-alpha 64 --max-steps 8 --val-data {table}"
    in_the_run = train(table, tmp_path / "fork", fork)["sounds/loss"]
    saved = evaluate_model(tmp_path / "fork", table, device="cpu", workers=0)["sounds/loss"]
    assert saved == pytest.approx(in_the_run, rel=1e-4)


def test_a_forks_new_siglip_bias_takes_effect_and_an_inherited_one_does_not(table, tmp_path):
    train(table, tmp_path / "first", "--loss siglip --siglip-bias -2 --lr 0.05")
    learned = column(tmp_path / "first", "logit_bias")[-1]
    for name, extra, expected in [("same", "", learned), ("new", "--siglip-bias -9", -9)]:
        train(
            table, tmp_path / name, f"--fork-from {tmp_path}/first --max-steps 7 --lr 1e-6 {extra}"
        )
        assert column(tmp_path / name, "logit_bias") == pytest.approx([expected], abs=1e-4)
    assert abs(learned + 2) > 0.01


def test_the_averages_frozen_layers_are_the_checkpoints(table, tmp_path):
    def run(seed):
        torch.manual_seed(seed)
        model = tiny_model(amodel="patch-transformer", audio_depth=2)
        settings = {"ema_decay": 0.5, "drop_tokens": 0.5, "freeze_audio_layers": 1, "save_every": 3}
        given = keywords(table, tmp_path / "run", model=model, **settings)
        Trainer(**given, losses=["infonce", "self-distillation"]).fit()
        return column(tmp_path / "run", "loss")

    unbroken = run(seed=0)
    unfinish(tmp_path / "run", keep_step=3)
    # A run that a release began may be resumed with a model that was drawn anew.
    record = json.loads((path := tmp_path / "run" / "run.json").read_text())
    record["settings"] = {k: v for k, v in record["settings"].items() if k not in FORMER_DEFAULTS}
    path.write_text(json.dumps(record))
    assert run(seed=1) == unbroken


def test_a_finished_run_keeps_its_frozen_weights_once(table, model_folder, tmp_path):
    given = keywords(table, tmp_path / "run", pretrained=model_folder, cache_views=1)
    Trainer(**given, freeze_audio=True, freeze_text=True, cache_frozen=True).fit()
    assert not [*(tmp_path / "run").glob("base-*")]
    last = open_clap.load(tmp_path / "run" / "checkpoints" / "step_000000006")
    assert_identical(last.state_dict(), weights(tmp_path / "run"))
