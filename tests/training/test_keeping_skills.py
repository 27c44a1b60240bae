"""The terms and recipes that learn new sounds and keep the old, and what a run says at its end."""

import json
import re
from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

import open_clap
from tests.support.gradients_of_methods import first_gradient
from tests.support.models import tiny_model
from tests.support.ranks import spawn
from tests.support.runs import (
    assert_identical,
    column,
    flags,
    prepare,
    records,
    saved_steps,
    train,
    unfinish,
    weights,
)
from training.cli.main import call
from training.losses.anchor import general_phrases
from training.settings.config_file import FORMER_DEFAULTS
from training.settings.flags import parse_settings
from training.train import compute_gradient, train_step

# With batch norm, where the tower is trained.
AUDIO = {"finetune": "PANN-nano", "finetune-frozen": "spectrogram-transformer"}
TERMS = "--anchor 3 --general-negatives 0.5"
FORMER = "batch-size: 32\nwarmup: 20\nwd: 0.01\nbeta2: 0.98\ngrad-clip-norm: 1\n"
FORMER_CONFIGS = {
    "finetune": FORMER + "epochs: 10\nlr: 1e-5\n",
    "finetune-frozen": FORMER + "epochs: 60\nlr: 1e-3\nfreeze-audio: true\nfreeze-text: true\n"
    "cache-frozen: true\ncache-views: 1\ntime-masks: 0\nmel-masks: 0\n",
}


def tune(config, model, data, output, extra=""):
    given = f"--config {config} --pretrained {model} --train-data {data} --output {output} {extra}"
    quick = "--workers 0 --no-examples --report-to= --device cpu --precision fp32"
    return call("train", f"{given} {quick}".split(), "train")


def test_the_gradient_is_that_of_the_terms_written_out(table):
    state, batches, _ = prepare(flags(table, "unused", f"{TERMS} --micro-batch-size 5 --lr 0.01"))
    model, start = state.task.model, deepcopy(state.task.model)
    for _ in range(3):
        train_step(state, next(batches))
    batch, phrases = next(batches), start.embed_text(general_phrases(start))
    # So that some phrases say the same as a caption, and some do not.
    outputs = state.task.forward(model, batch, tokens=True)
    audio, text = outputs["audio_embeddings"], outputs["text_embeddings"]
    phrases[0] = state.task.loss_modules["general-negatives"].phrases[0] = text[0].detach()
    scale, features = model.logit_scale_a.exp(), outputs["random_features"]
    losses = compute_gradient(state, batch)

    logits, pairs = scale * audio @ text.T, torch.arange(12)
    expected = (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
    both = model.audio_projection(features), start.audio_projection(features).detach()
    expected += 3 * (moved := 1 - F.cosine_similarity(*both).mean())
    for clip, caption in zip(audio, text, strict=True):
        candidates = torch.cat([caption[None], phrases[phrases @ caption <= 0.9]])
        expected += 0.5 / 12 * F.cross_entropy(scale * candidates @ clip, torch.tensor(0))
    assert moved > 0.01 and state.terms["general-negatives"].min() > 0
    torch.testing.assert_close(losses.mean(), expected)
    trained = [one for one in model.parameters() if one.requires_grad]
    gradients = [*torch.autograd.grad(expected, trained)]
    torch.testing.assert_close([one.grad for one in trained], gradients, atol=1e-5, rtol=1e-4)


def test_the_anchors_features_lie_around_those_of_the_everyday_phrases(table):
    state, batches, _ = prepare(flags(table, "unused", TERMS))
    model, centres = state.task.model, state.task.loss_modules["anchor"].centres
    phrases = model.embed_text(general_phrases(model))
    found, by_chance = (
        F.cosine_similarity(model.audio_projection(x), phrases).mean()
        for x in (centres, centres.flip(1))
    )
    assert found > by_chance + 0.2
    centres.copy_(100 * torch.arange(len(centres))[:, None])
    features = state.task.forward(model, next(batches), tokens=True)["random_features"]
    chosen = (features.mean(1, keepdim=True) / 100).round()
    assert len(chosen.unique()) > len(centres) / 2
    assert (features - 100 * chosen).std().item() == pytest.approx(0.55, abs=0.03)


def test_two_ranks_give_the_gradient_of_one(table, tmp_path, parallel):
    # The noise moves the weights off their start, where neither term has a gradient.
    terms = TERMS + " --weight-noise 0.2"
    split = f"--parallel {parallel} --micro-batch-size 4"
    module, env = "tests.support.gradients_of_methods", {"METHODS": terms}
    spawn(flags(table, tmp_path / "seen", split), 2, module, env=env)
    expected, *weaker = (
        first_gradient(flags(table, "unused", terms + more))
        for more in ("", " --anchor 1", " --general-negatives 0.1")
    )
    torch.testing.assert_close(torch.load(tmp_path / "seen")[terms], expected, atol=1e-5, rtol=1e-4)
    name = "audio_projection.0.weight"
    assert all((expected[name] - one[name]).abs().max() > 1e-3 for one in weaker)


@pytest.mark.parametrize("config", FORMER_CONFIGS)
def test_a_resume_is_exact_though_the_starting_weights_are_gone(table, tmp_path, config):
    open_clap.save(start := tiny_model(amodel=AUDIO[config]), folder := tmp_path / "start")
    given = (
        config,
        folder,
        table,
        (run := tmp_path / "run"),
        "--max-steps 4 --save-every 2 --batch-size 4",
    )
    tune(*given)
    unbroken, moved = weights(run), open_clap.load(run).history.stages[-1].facts["Embeddings moved"]
    changed = [n for n, one in start.state_dict().items() if not torch.equal(one, unbroken[n])]
    assert changed and not any(re.search("^text|running_", name) for name in changed)
    unfinish(run, keep_step=2)
    if config == "finetune":
        folder.rename(tmp_path / "gone")
    tune(*given)
    assert_identical(weights(run), unbroken)
    assert open_clap.load(run).history.stages[-1].facts["Embeddings moved"] == moved


@pytest.mark.parametrize("config", FORMER_CONFIGS)
def test_a_run_of_the_former_recipe_resumes_by_the_same_command(
    table, model_folder, tmp_path, config
):
    (former := tmp_path / "former.yaml").write_text(FORMER_CONFIGS[config])
    given = (
        model_folder,
        table,
        (run := tmp_path / "run"),
        "--batch-size 24 --save-every 15 --log-every 5",
    )
    tune(former, *given)
    unbroken = column(run, "loss")
    unfinish(run, keep_step=saved_steps(run)[-2])
    record = json.loads((path := run / "run.json").read_text())
    newer = "anchor", "general_negatives", "freeze_text_side", "min_steps", "label_captions"
    for name in (*FORMER_DEFAULTS, *newer):
        del record["settings"][name]
    path.write_text(json.dumps(record))
    tune(config, *given)
    assert column(run, "loss") == unbroken


@pytest.mark.parametrize(
    ("given", "terms", "text_is_frozen"),
    [
        ("", "infonce anchor general-negatives", True),
        ("--loss siglip --split-opt", "siglip anchor general-negatives", True),
        ("--teacher other", "infonce teacher anchor general-negatives", True),
        ("--freeze-text-layers 1", "infonce anchor general-negatives", False),
        ("--tmodel roberta", "infonce anchor", False),
        ("--amodel PANN-6", "infonce general-negatives", True),
        ("--anchor 0 --general-negatives 0 --no-freeze-text-side", "infonce", False),
    ],
)
def test_a_side_that_the_flags_replace_is_not_held(model_folder, given, terms, text_is_frozen):
    settings = parse_settings(f"--config finetune --pretrained {model_folder} {given}".split())
    assert [one["name"] for one in settings.loss.terms()] == terms.split()
    assert settings.tuning.freeze_text_side == text_is_frozen


@pytest.mark.parametrize(("steps", "of_the_tower"), [(60, 30), (1000, 200)])
def test_the_tower_warms_up_later_than_its_projection(model_folder, steps, of_the_tower):
    optim = parse_settings(f"--config finetune --pretrained {model_folder}".split()).optim
    found = [optim.of_group(name).warmup_steps(steps) for name in ("projections", "audio")]
    assert found == [20, of_the_tower]


def test_a_clip_with_a_caption_learns_its_label_too(table):
    state, batches, data = prepare(flags(table, "unused", "--label-captions --prompt {}"))
    assert data.dataset_for(state.task.model).captions(0) == ["take 0 of a low hum", "low hum"]
    drawn = {bytes(t for t in row if t < 256) for one in batches for row in one.ids.tolist()}
    assert b"low hum" in drawn and any(text.startswith(b"take") for text in drawn)


def test_few_clips_get_enough_steps_unless_a_length_is_given(table, model_folder, tmp_path):
    few = f"{table}::where=label=low_hum"
    for name, extra, steps in (("a", "--epochs 2 --min-steps 5", 5), ("b", "--epochs 3", 3)):
        size = " --batch-size 16" * (name == "b")
        tune("finetune-frozen", model_folder, few, tmp_path / name, extra + size)
        assert records(tmp_path / name)[-1]["step"] == steps


def test_a_run_ends_with_its_scores_before_and_after(table, model_folder, tmp_path, capsys):
    cosines = []
    for name, anchor in (("free", 0), ("held", 50)):
        extra = f"--val-data {table} --max-steps 30 --lr 0.01 --anchor {anchor}"
        tune("finetune-frozen", model_folder, table, tmp_path / name, extra)
        before, after = (one["sounds/zero_shot_acc"] for one in records(tmp_path / name, "results"))
        ending = (tmp_path / name / "out.log").read_text().rpartition("before")[2]
        assert re.search(rf"sounds/zero_shot_acc +{before:.3f} +{after:.3f}", ending)
        cosines.append(re.findall(r"Embeddings moved: .* (-?\d\.\d+) for random", ending)[0])
    assert 1 - float(cosines[0]) > 3 * (1 - float(cosines[1])) > 0
    export = f"--pretrained {tmp_path}/held --format open_clap --output {tmp_path}/export"
    call("export", export.split(), "export")
    card = (tmp_path / "export/README.md").read_text()
    assert cosines[1] in card.partition("## Scores")[2].partition("##")[0]

    train(table, tmp_path / "unscored", "--max-steps 1")
    capsys.readouterr()
    runs = [str(tmp_path / name) for name in ("free", "held", "unscored")]
    call("report", [*runs, f"--output={tmp_path}/all.html"], "report")
    head, *rows = map(str.split, capsys.readouterr().err.splitlines())
    last = (records(tmp_path / name, "results")[-1]["sounds/zero_shot_map"] for name in head[:2])
    assert head == ["free", "held", "unscored"]
    assert ["sounds/zero_shot_map", *(f"{score:.3f}" for score in last), "-"] in rows
