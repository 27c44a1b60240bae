"""Token dropping, and the terms that get more from each pair."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import open_clap
from open_clap import InputError
from open_clap.weights.checkpoint import read_checkpoint
from tests.support.gradients_of_methods import first_gradient
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, column, flags, keywords, prepare, weights
from tests.support.sounds import tone, write_wav
from training import Trainer, evaluate_model
from training.cli.main import main
from training.train import compute_gradient

PATCHES = "--amodel patch-transformer --patch-frames 2 --drop-tokens 0.5"
TERMS = [
    {"name": "nested", "dims": [4, 16]},
    {"name": "caption", "weight": 0.5, "width": 32},
    {"name": "self-distillation", "weight": 2, "width": 32},
]


@pytest.fixture(scope="module")
def all_terms(tmp_path_factory):
    (path := tmp_path_factory.mktemp("terms") / "c.yaml").write_text(json.dumps({"losses": TERMS}))
    return f"--config {path} {PATCHES} --ema-decay 0.5"


def test_half_of_each_clip_is_kept_until_the_last_stretch(table):
    extra = f"{PATCHES} --max-steps 10 --drop-tokens-until 0.8"
    batches = [*prepare(flags(table, "unused", extra))[1]]
    for step, batch in enumerate(batches):
        patches = -(-(batch.lengths // 480 + 1) // 2)
        expected = patches - patches // 2 if step < 8 else patches
        assert batch.kept_counts == tuple(expected.tolist())
        for row, count, most in zip(batch.kept.tolist(), expected, patches, strict=True):
            assert len({*row[:count]} & {*range(most)}) == count and {*row[count:]} <= {-1}
    assert len({tuple(row) for row in batches[0].kept.tolist()}) == 12


def test_the_gradient_is_that_of_the_terms_written_out_for_each_clip(table, all_terms):
    state, batches, _ = prepare(flags(table, "unused", f"{all_terms} --micro-batch-size 5"))
    batch, model, terms = next(batches), state.task.model, state.task.loss_modules
    average = open_clap.create_model(model.config).eval()
    for name, one in state.task.averages.items():
        average.get_parameter(name).data.copy_(one.add_(0.05 * torch.randn_like(one)))
    losses = compute_gradient(state, batch)
    trained = [one for one in (*model.parameters(), *terms.parameters()) if one.requires_grad]

    outputs, expected = state.task.forward(model, batch, tokens=True), 0
    for dim in (4, 16):
        audio, text = (F.normalize(outputs[f"{s}_embeddings"][:, :dim]) for s in ("audio", "text"))
        logits, pairs = outputs["logit_scale"] * audio @ text.T, torch.arange(12)
        expected += (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 4
    with torch.no_grad():
        whole = average.audio_tower(average.audio_input(batch.audio, batch.lengths, None, None))
    for clip in range(12):
        size = whole.mask[clip].sum()
        tokens, kept = outputs["audio_tokens"][clip, :size], outputs["audio_mask"][clip, :size]
        expected += 2 / 12 * distilled(terms, tokens, kept, whole.tokens[clip, :size])
        expected += 0.5 / 12 * captioned(terms, tokens, kept, batch.ids[clip][batch.mask[clip]])
    torch.testing.assert_close(losses.mean(), expected)
    gradients = [*torch.autograd.grad(expected, trained)]
    torch.testing.assert_close([one.grad for one in trained], gradients, atol=1e-5, rtol=1e-4)


def distilled(terms, tokens, kept, targets):
    term = terms["self-distillation"]
    given = [
        term.narrow(one) if k else term.placeholder for one, k in zip(tokens, kept, strict=True)
    ]
    guess = term.widen(term.predictor(torch.stack(given)[None], torch.ones_like(kept)[None]))[0]
    return F.mse_loss(guess[~kept], F.layer_norm(targets, [32])[~kept])


def captioned(terms, tokens, kept, ids):
    """The last token's guess comes from a pass that is never shown it."""
    from open_clap.towers.transformer import sinusoids

    term, cpu = terms["caption"], torch.device("cpu")
    audio = (term.narrow(tokens) + sinusoids(len(tokens), 32, cpu))[kept]
    x = torch.cat([torch.zeros(1, 32), term.embedding(ids[:-1])]) + sinusoids(len(ids), 32, cpu)
    guesses = [term.layers[0](x[: at + 1], audio)[-1] for at in range(len(ids))]
    return F.cross_entropy(term.out(torch.stack(guesses)), ids)


def test_two_ranks_give_the_gradient_of_one_and_resume_exactly(
    table, all_terms, tmp_path, parallel
):
    split = f"{all_terms} --parallel {parallel} --micro-batch-size 4"
    module = "tests.support.gradients_of_methods"
    spawn(flags(table, tmp_path / "seen", split), 2, module, env={"METHODS": ""})
    expected = first_gradient(flags(table, "unused", all_terms))
    torch.testing.assert_close(torch.load(tmp_path / "seen")[""], expected, atol=1e-5, rtol=1e-4)

    split += " --max-steps 14 --save-every 8 --lr 5e-3 --drop-tokens-until 0.9"
    spawn(flags(table, whole := tmp_path / "whole", split), 2)
    for name in ("caption", "self-distillation"):
        first, *_, last, _ = column(whole, f"term/{name}")
        assert last < 0.75 * first, name
    assert column(whole, "term/self-distillation")[-1] == 0
    later = shutil.ignore_patterns("model", "model-ema", "step_000000014")
    shutil.copytree(whole, resumed := tmp_path / "resumed", ignore=later)
    assert "Resuming from step 8" in spawn(flags(table, resumed, split), 2).stderr
    assert_identical(weights(resumed), weights(whole))
    end = "checkpoints/step_000000014"
    assert_identical(*(read_checkpoint(run / end, "losses") for run in (resumed, whole)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"drop_tokens": 0.5}, "spectrogram-transformer needs all its tokens"),
        ({"losses": ["self-distillation"]}, "predicts what --drop-tokens drops"),
        ({"losses": ["self-distillation"], "drop_tokens": 0.5}, "add --ema-decay"),
        ({"losses": [{"name": "caption", "width": 33}]}, "multiple of 32"),
        ({"losses": ["caption"], "mixup": True}, "no targets for --mixup"),
        ({"losses": [{"name": "nested", "dims": [4, 64]}]}, "dims"),
    ],
)
def test_a_mistake_is_named(table, tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        Trainer(**keywords(table, tmp_path, **given)).fit()


def test_a_shorter_embedding_is_the_normalised_start_of_the_whole(model_folder, table, tmp_path):
    (sounds := tmp_path / "sounds").mkdir()
    clips = [write_wav(sounds / f"{n}.wav", tone(n, 0.5, 16000), 16000) for n in (200, 900, 4000)]
    whole = open_clap.load(model_folder)
    expected = F.normalize(whole.embed_audio(clips)[:, :4])
    common = ["--pretrained", str(model_folder), "--truncate-dim=4"]
    main(["embed", *map(str, clips), *common, f"--output={tmp_path}/e.npz"])
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "e.npz")["embeddings"]), expected)

    short = open_clap.load(model_folder, truncate_dim=4)
    cosines = expected @ F.normalize(whole.embed_text("a hum")[0, :4], dim=0)
    open_clap.SearchIndex(whole, sounds, cache=tmp_path).search("a hum", 1)
    (hit,) = open_clap.SearchIndex(short, sounds, cache=tmp_path).search("a hum", 1)
    assert hit.score == pytest.approx(cosines.max().item(), abs=1e-5)

    cut, uncut = (evaluate_model(whole, table, truncate_dim=n, workers=0) for n in (4, None))
    loss = evaluate_model(short, table, workers=0)["sounds/loss"]
    assert cut["sounds/loss"] == loss != uncut["sounds/loss"] and whole.config.embed_dim == 16
    for format in ("open_clap", "laion"):
        with pytest.raises(InputError, match="truncated model cannot be"):
            open_clap.export_model(short, tmp_path / format, format)
    with pytest.raises(InputError, match="from 1 to 16"):
        whole.truncate(17)
