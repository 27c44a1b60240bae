"""Lists of loss terms, and terms that users write: the manual's own examples."""

import json
import shutil
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import open_clap
from open_clap import InputError
from open_clap.weights.checkpoint import read_checkpoint
from tests.support.gradients_of_methods import first_gradient
from tests.support.manual import write_plugins
from tests.support.ranks import spawn
from tests.support.runs import (
    assert_identical,
    column,
    flags,
    keywords,
    prepare,
    records,
    train,
    weights,
)
from tests.support.sounds import PITCHES
from training import Trainer
from training.settings.flags import parse_settings
from training.train import compute_gradient

MORE = """
def by_take(pairs, config):
    takes = torch.tensor([float(cell) for cell in pairs.columns["take"]])
    return (takes[:, None] * pairs.embeddings.text).mean(0).square().sum() / 100


by_take.columns = ["take"]
"""


@pytest.fixture(scope="module")
def takes(table):
    """The table, with each clip's number in a column of its own."""
    header, *rows = table.read_text().splitlines()
    path = table.with_name("takes.csv")
    path.write_text(f"{header},Take\n" + "".join(f"{row},{n}\n" for n, row in enumerate(rows)))
    return path


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """The flag for each of several lists of terms."""
    mine = write_plugins(folder := tmp_path_factory.mktemp("plugins"), MORE)
    prototypes = {"class": f"{mine}:Prototypes", "weight": 0.3, "classes": 3, "dim": 16}
    tagger = {"class": f"{mine}:TokenTagger", "weight": 2, "classes": 3, "width": 32}
    lists = {
        "both": [{"name": "infonce"}, prototypes, tagger],
        "only-tokens": [tagger],
        "only-audio": [prototypes],
        "ours": ["multi-positive", {"name": "supcon", "weight": 0.5}],
        "columns": [{"class": f"{mine}:smoothed", "smoothing": 2e-1}, f"{mine}:by_take"],
    }
    for name, losses in lists.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"losses": losses}))
    return {name: f"--config {folder / name}.yaml" for name in lists}


def test_the_gradient_is_that_of_the_weighted_sum_written_out(table, configs):
    state, batches, _ = prepare(flags(table, "unused", f"{configs['both']} --micro-batch-size 5"))
    batch, model, terms = next(batches), state.task.model, state.task.loss_modules
    losses, parameters = compute_gradient(state, batch), [*model.parameters(), *terms.parameters()]
    trained = [one for one in parameters if one.requires_grad]

    outputs = model(*state.task.inputs(batch), return_dict=True, output_tokens=True)
    audio, mask = outputs["audio_embeddings"], outputs["audio_mask"]
    classes = torch.tensor([sorted(PITCHES).index([*PITCHES][clip % 3]) for clip in batch.clips])
    logits, pairs = outputs["logit_scale"] * audio @ outputs["text_embeddings"].T, torch.arange(12)
    tagged = [
        F.binary_cross_entropy_with_logits(rows[own], torch.eye(3)[label].expand_as(rows[own]))
        for rows, own, label in zip(
            terms["TokenTagger"].head(outputs["audio_tokens"]), mask, classes, strict=True
        )
    ]
    expected = (
        (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
        + 0.3 * F.cross_entropy(10 * audio @ F.normalize(terms["Prototypes"].prototypes).T, classes)
        + 2 * torch.stack(tagged).mean()
    )
    torch.testing.assert_close(losses.mean(), expected)
    gradients = [*torch.autograd.grad(expected, trained)]
    torch.testing.assert_close([one.grad for one in trained], gradients, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("extra", ["", "--micro-batch-size 4"])
def test_two_ranks_give_the_gradient_of_one(takes, configs, tmp_path, parallel, extra):
    arguments, env = flags(takes, tmp_path / "seen"), {"METHODS": "|".join(configs.values())}
    split = [*arguments, f"--parallel={parallel}", *extra.split()]
    spawn(split, 2, "tests.support.gradients_of_methods", env=env)
    expected = {one: first_gradient([*arguments, *one.split()]) for one in configs.values()}
    torch.testing.assert_close(torch.load(tmp_path / "seen"), expected, atol=1e-5, rtol=1e-5)
    for name in ("losses.Prototypes.prototypes", "losses.TokenTagger.head.weight"):
        assert expected[configs["both"]][name].norm() > 1e-3
    assert expected[configs["only-tokens"]]["text_projection.0.weight"].norm() == 0


def test_terms_learn_are_logged_and_resume_bit_for_bit(table, configs, tmp_path, parallel):
    extra = f"{configs['both']} --parallel {parallel} --micro-batch-size 3 --ema-decay 0.5"
    extra += " --max-steps 24 --save-every 10 --lr 5e-3"
    spawn(flags(table, whole := tmp_path / "whole", extra), 2)
    for name in ("Prototypes", "TokenTagger"):
        first, *_, last = column(whole, f"term/{name}")
        assert last < 0.75 * first, name
    for record in records(whole):
        own = 0.3 * record["term/Prototypes"] + 2 * record["term/TokenTagger"]
        assert record["loss"] == pytest.approx(record["term/infonce"] + own, rel=1e-5)

    assert "term/Prototypes" in (whole / "report.html").read_text()

    later = shutil.ignore_patterns("model", "model-ema", "step_00000002?")
    shutil.copytree(whole, resumed := tmp_path / "resumed", ignore=later)
    assert "Resuming from step 10" in spawn(flags(table, resumed, extra), 2).stderr
    assert_identical(weights(resumed), weights(whole))
    early, end = (f"checkpoints/step_0000000{step}" for step in (10, 24))
    terms = read_checkpoint(whole / end, "losses")
    assert_identical(read_checkpoint(resumed / end, "losses"), terms)
    before = read_checkpoint(whole / early, "losses")
    assert len(terms) == 3 and not any(torch.equal(terms[name], before[name]) for name in terms)
    open_clap.load(whole / end, ema=True)


def test_a_fork_may_drop_terms_and_add_them(table, configs, tmp_path):
    train(table, tmp_path / "a", f"{configs['only-audio']} --max-steps 2")
    for name, change in {"b": configs["only-tokens"], "c": "--loss infonce"}.items():
        train(table, tmp_path / name, f"--fork-from {tmp_path / 'a'} {change} --max-steps 3")
    terms = [{key for key in records(tmp_path / name)[-1] if "term/" in key} for name in "abc"]
    assert terms == [{"term/Prototypes"}, {"term/TokenTagger"}, {"term/infonce"}]


@pytest.mark.parametrize("name", ["multi-positive", "supcon"])
def test_several_positives_share_the_target(table, tmp_path, name):
    rows = [line.split(",") for line in table.read_text().splitlines()[1:13]]
    captions, labels = [n % 5 for n in range(12)], [{n % 3, n % 4} for n in range(12)]
    lines = [
        f"{table.parent / row[0]},text {captions[n]},{n % 3};{n % 4}" for n, row in enumerate(rows)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["audio,caption,label", *lines]))
    extra = f"--loss {name} --label-separator ;"
    state, batches, _ = prepare(flags(tmp_path / "t.csv", "unused", extra))
    audio, text, scale = state.task.model(*state.task.inputs(batch := next(batches)))
    logits, expected = scale * audio @ text.T, []
    for row, one in enumerate(batch.clips):
        alike = [
            labels[one] & labels[other] if name == "supcon" else captions[one] == captions[other]
            for other in batch.clips
        ]
        targets = F.normalize(torch.tensor([*map(bool, alike)]).float(), p=1, dim=0)
        both = F.cross_entropy(logits[row], targets) + F.cross_entropy(logits[:, row], targets)
        expected.append(both / 2)
    torch.testing.assert_close(compute_gradient(state, batch), torch.stack(expected))


def test_a_term_gets_its_clips_cells_and_labels(takes, tmp_path):
    seen = []

    def spy(pairs, config):
        names = [pairs.classes[number] for number in pairs.labels.argmax(1)]
        seen.extend(zip(pairs.columns["Take"], names, strict=True))
        return pairs.embeddings.audio.sum()

    spy.columns, spy.per_clip = "Take", True
    Trainer(**keywords(takes, tmp_path, losses=[spy], max_steps=4, micro_batch_size=5)).fit()
    assert sorted(seen) == sorted((str(n), [*PITCHES][n % 3]) for n in range(48))


def test_the_manuals_loss_trains_a_useful_model(table, tmp_path):
    extra = f"--loss {write_plugins(tmp_path)}:smoothed --val-data {table} --val-frequency 0"
    labelled = "--caption-column= --max-steps 80 --lr 2e-3 --save-frequency 0"
    result = train(table, tmp_path / "run", f"{extra} {labelled}")
    assert result["sounds/zero_shot_acc"] > 0.9 and result["sounds/audio_likeness"] < 0.8
    assert "mine.py" in json.loads((tmp_path / "run/run.json").read_text())["settings"]["loss"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss": "{mine}:other"}, "defines no other"),
        ({"loss": "none.py:a"}, "No such file"),
        ({"losses": ["{mine}:Prototypes"]}, "Prototypes cannot be created: missing .* 'classes'"),
        ({"losses": [{"name": "infonce", "wieght": 1}]}, "infonce cannot be created: .*wieght"),
        ({"losses": [{"name": "infonce", "weight": "1"}]}, "weight must be a number"),
        ({"losses": [{"weight": 1}]}, "needs a class"),
        ({"losses": ["infonc"]}, "must be infonce, siglip"),
        ({"losses": ["{mine}:by_take"]}, "has no column 'take' for a loss term"),
        ({"losses": [lambda pairs, _: pairs.embeddings.audio]}, r"12 pairs.rows, got \(12, 16\)"),
        ({"losses": [torch.nn.LazyLinear(3)]}, "lazy layer"),
        (
            {"losses": ["supcon"], "label_column": ""},
            "reads labels, and the training data has none",
        ),
        ({"losses": ["supcon"], "mixup": True}, "no targets for --mixup"),
        ({"losses": ["supcon"], "hard_negatives": 0.5}, "--hard-negatives is for the loss terms"),
        ({"losses": ["teacher"]}, "needs --teacher"),
        ({"losses": ["infonce"], "teacher": "a"}, "--teacher is for the loss terms teacher"),
        ({"losses": ["infonce"], "clap_mlploss": True}, "only the loss term mlp trains"),
        ({"losses": ["mlp"]}, "needs --clap-mlploss"),
        ({"losses": ["infonce"], "loss": "siglip"}, "not both"),
    ],
)
def test_a_mistake_in_the_terms_is_named(table, tmp_path, given, message):
    def spelt(value):
        if isinstance(value, list):
            return [*map(spelt, value)]
        return value.format(mine=write_plugins(tmp_path, MORE)) if isinstance(value, str) else value

    with pytest.raises(InputError, match=message):
        Trainer(**keywords(table, tmp_path / "run", **{k: spelt(given[k]) for k in given})).fit()


def test_an_argument_with_an_exponent_is_a_number_unless_it_is_quoted(tmp_path):
    (tmp_path / "c.yaml").write_text("losses:\n  - {class: a.py:b, weight: 1e-3, tag: '1e3'}\n")
    (entry,) = parse_settings([f"--config={tmp_path / 'c.yaml'}"]).loss.losses
    assert entry == {"class": "a.py:b", "weight": 0.001, "tag": "1e3"}


class Shifted(torch.nn.Module):
    per_clip = True

    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.ones(32))

    def forward(self, pairs, config, power=2):
        return (pairs.audio_tokens.mean(1) - self.shift).abs().pow(power).mean(1)


def shifted(pairs, config, shift):
    return (pairs.embeddings.audio[pairs.own] - shift[:16]).square().mean(1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda term: term,
        lambda term: term.forward,
        lambda term: partial(term, power=1),
        lambda term: partial(shifted, shift=term.shift),
        lambda term: {"class": shifted, "shift": term.shift},
    ],
)
def test_a_terms_parameter_is_trained_and_saved_however_it_is_wrapped(table, tmp_path, wrap):
    term = Shifted()
    Trainer(**keywords(table, tmp_path, losses=[wrap(term)], max_steps=2)).fit()
    [saved] = read_checkpoint(tmp_path / "checkpoints/step_000000002", "losses").values()
    assert_identical(saved, term.shift.detach())
    assert (saved[:16] < 1).all()


def test_a_runs_config_does_not_make_an_object_again_with_other_arguments(table, tmp_path):
    Trainer(**keywords(table, tmp_path / "a", losses=[Shifted()], max_steps=1)).fit()
    with pytest.raises(InputError, match=r"Shifted\(...\) was an object in Python"):
        Trainer(fork_from=tmp_path / "a/checkpoints/step_000000001", output=tmp_path / "b").fit()


def test_an_own_term_must_train_the_mlps_and_gives_the_whole_batchs_gradient(table, tmp_path):
    extra = f"--loss {write_plugins(tmp_path)}:smoothed --clap-mlploss --max-steps 1"
    with pytest.raises(InputError, match="MLPs that no loss term trains"):
        train(table, tmp_path / "run", extra)
    (tmp_path / "mlps.py").write_text(
        "def term(pairs, config):\n"
        "    return (pairs.embeddings.audio * pairs.transformed.text).sum(1)[pairs.own]"
    )
    train(table, tmp_path / "run", extra := f"{extra} --loss {tmp_path}/mlps.py:term")
    whole = flags(table, "unused", extra)
    split = first_gradient([*whole, "--micro-batch-size=4"])
    torch.testing.assert_close(split, first_gradient(whole), atol=1e-5, rtol=1e-5)
