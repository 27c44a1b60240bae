"""A model card tells the truth about the weights beside it, and nothing private."""

import hashlib
import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import open_clap
from open_clap import InputError
from open_clap.config import History, TrainingNotes
from open_clap.weights.history import with_run
from tests.support.models import tiny_model
from tests.support.runs import ROOT, keywords, records, train, unfinish
from tests.support.sounds import write_sounds
from training import Trainer, evaluate_model
from training.cli.main import main

FORMATS = ROOT / "tests" / "formats"
TOKEN = "hf_" + "abcdef" * 6
KEYS = [
    f"held/{metric}"
    for metric in (
        "zero_shot_acc",
        "text_to_audio_R@1",
        "audio_to_text_R@1",
        "text_to_audio_mAP@10",
    )
]


class Card:
    """An export's card, as the Hub's own parser and a Markdown renderer see it."""

    def __init__(self, folder):
        parsed = ModelCard.load(folder / "README.md")
        self.folder, self.text, self.data = folder, parsed.content, parsed.data.to_dict()
        self.rows, self.markup, row = [], set(), None
        for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(parsed.text):
            if token.type == "tr_open":
                self.rows.append(row := [])
            elif token.type == "tr_close":
                row = None
            elif token.type == "inline" and row is not None:
                row.append("".join(one.content for one in token.children))
                self.markup |= {one.type for one in token.children}

    def facts(self, label):
        return [row[1] for row in self.rows if row[0] == label]

    def scores(self, column=2):
        rows = (
            row for row in self.rows if len(row) > column and row[1].partition(",")[0].isdigit()
        )
        return {row[0]: float(row[column]) for row in rows}


@pytest.fixture
def card_of(tmp_path):
    def export(model, flags=""):
        out = tmp_path / f"export-{len([*tmp_path.iterdir()])}"
        if isinstance(model, open_clap.CLAP):
            open_clap.export_model(model, out, "open_clap")
        else:
            main(f"export --pretrained {model} --format open_clap --output {out} {flags}".split())
        return Card(out)

    return export


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    table = write_sounds(tmp_path_factory.mktemp("held"), clips=69, name="held")
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, *rows[48:]]))
    return table


@pytest.fixture(scope="module")
def measured(held):
    """Score any weights afresh, to the four digits of a card."""

    def score(model):
        found = evaluate_model(model, held, workers=0, bootstrap=0)
        return pytest.approx({key: found[key] for key in KEYS}, rel=1e-3)

    return score


@pytest.fixture(scope="module")
def run(table, held, model_folder, tmp_path_factory):
    """It has LoRA, a teacher and an average, is resumed once, and has no --val-at-start."""
    folder = tmp_path_factory.mktemp("private") / "tuned"
    open_clap.save(tiny_model(), teacher := folder.with_name("wise"))
    start = shutil.copytree(model_folder, folder.with_name("first"))
    extra = f"--pretrained {start} --val-data {held} --lora-rank 2 --teacher {teacher} --lr 0.02"
    extra += " --ema-decay 0.9 --val-every 3 --save-every 3 --gain-db 2"
    train(table, folder, extra)
    unfinish(folder, keep_step=3)
    shutil.rmtree(start)
    train(table, folder, extra)
    return folder


@pytest.mark.parametrize(
    ("part", "flags", "weights"),
    [
        ("", "", "Of step 6"),
        ("", "--ema", "The moving average (EMA) at step 6"),
        ("model-ema", "", "The moving average (EMA) at step 6"),
        ("checkpoints/step_000000003", "", "Of step 3"),
        ("checkpoints/step_000000003", "--ema", "The moving average (EMA) at step 3"),
    ],
)
def test_a_card_has_the_scores_of_its_own_weights_and_how_they_were_trained(
    run, model_folder, card_of, measured, part, flags, weights
):
    card = card_of(run / part, flags)
    assert card.scores() == measured(card.folder) and card.scores(3) == measured(model_folder)
    labels = ("Base model", "Teacher", "LoRA rank, merged", "Data", "Weights")
    expected = ["first", "wise", "2", "sounds.csv (48 clips)", weights]
    assert [fact for label in labels for fact in card.facts(label)] == expected
    (recipe,) = card.facts("Recipe")
    assert {"lr 0.02", "warmup 2", "gain-db 2.0", "ema-decay 0.9"} <= {*recipe.split(" --")}
    assert card.data["license"] == "unknown" and "base_model" not in card.data
    for file in card.folder.iterdir():
        assert str(run.parents[2]).encode() not in file.read_bytes()
    checksum = hashlib.sha256((card.folder / "model.safetensors").read_bytes()).hexdigest()
    assert card.facts("model.safetensors") == [checksum]


def test_a_blend_says_so_and_has_no_other_models_scores(run, model_folder, card_of):
    card = card_of(run, f"--interpolate 0.25 --start {model_folder}")
    assert card.facts("Weights")[-1] == "An interpolation: 0.25 of tuned and 0.75 of model"
    assert card.facts("Teacher") == ["wise"] and not card.scores()
    assert card_of(card.folder).facts("Weights") == card.facts("Weights")


def test_export_scores_a_blend_and_takes_a_licence(run, model_folder, held, card_of, measured):
    card = card_of(run, f"--interpolate 0.5 --start {model_folder} --val-data {held} --license MIT")
    assert card.scores() == measured(card.folder) and card.scores(3) == measured(model_folder)
    assert card.data["license"] == "mit"


def test_scores_outlast_saving_and_no_change(run, card_of, tmp_path):
    open_clap.save(open_clap.load(run), saved := tmp_path / "saved")
    assert card_of(saved).scores() == card_of(run).scores() != {}

    checkpoint = open_clap.load(run / "checkpoints" / "step_000000006")
    with torch.no_grad():
        checkpoint.audio_projection[0].weight.neg_()
    open_clap.save(checkpoint, edited := tmp_path / "edited")
    shutil.copy(edited / "model.safetensors", saved)
    for changed in (checkpoint, edited, saved):
        card = card_of(changed)
        assert not card.scores() and card.facts("Weights")[-1].startswith("Changed outside")
    card = card_of(open_clap.load(run, data_filling="repeat"))
    assert not card.scores() and card.facts("Settings") == ["--data-filling repeat in place of pad"]


def test_more_training_and_forks_keep_the_earlier_stages(run, table, held, card_of, measured):
    first = run / "checkpoints" / "step_000000003"
    model = open_clap.load(first)
    given = keywords(held, run.with_name("more"), model=model, val_data=held, max_steps=1)
    Trainer(**given).fit()
    fork = run.with_name("fork")
    Trainer(fork_from=first, pretrained=None, output=fork, max_steps=4, device="cpu").fit()
    for card, data in ((card_of(model), "held.csv (21 clips)"), (card_of(fork), None)):
        assert card.facts("Data") == ["sounds.csv (48 clips)", data or "sounds.csv (48 clips)"]
        assert card.facts("Base model") == ["first", first.name]
        assert card.scores() == measured(card.folder) and card.scores(3) == measured(first)


def test_a_model_from_the_hub_is_the_base_model(
    table, model_folder, card_of, tmp_path, monkeypatch
):
    repository, commit = tmp_path / "hub" / "models--acme--tiny", "a" * 40
    shutil.copytree(model_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    train(table, tmp_path / "run", "--pretrained acme/tiny --max-steps 1")
    card = card_of(tmp_path / "run")
    assert card.data["base_model"] == card.facts("Base model") == ["acme/tiny"]
    assert card.data["base_model_relation"] == "finetune"
    blend = card_of(tmp_path / "run", "--interpolate 0.5 --start acme/tiny").data
    assert (blend["base_model"], blend["base_model_relation"]) == (["acme/tiny"], "merge")


def test_a_card_has_no_secret_and_no_path(table, server, card_of, tmp_path):
    shutil.copytree(table.parent, tmp_path / "my clips")
    (code := tmp_path / "term.py").write_text(
        "class Term:\n    def __init__(self, key): pass\n"
        "    def __call__(self, pairs, config): return pairs.embeddings.audio.mean()"
    )
    data = [
        f"{server.url}/my clips/sounds.csv?sig=hunter2",
        f"own={table}::audio-root={table.parent}::where=label=low_hum",
    ]
    losses = ["infonce", {"class": f"{code}:Term", "key": "hunter2"}]
    more = {"noise_folder": tmp_path / "my clips", "noise_snr_db": 10, "prompt": f"{TOKEN} {{}}"}
    Trainer(**keywords(data, tmp_path / "run", losses=losses, max_steps=1, **more)).fit()
    card = card_of(tmp_path / "run")
    assert card.facts("Data") == ["sounds.csv, own=sounds.csv::where=label=low_hum (64 clips)"]
    assert "{class: term.py:Term}" in card.facts("Recipe")[0]
    for private in ("hunter2", TOKEN, tmp_path.parent.name, "127.0.0.1"):
        assert not [one for one in card.folder.iterdir() if private.encode() in one.read_bytes()]


@pytest.mark.parametrize(
    ("source", "name", "datasets"),
    [
        ("hf://datasets/acme/birds/train/*.tar", "hf://datasets/acme/birds", ("acme/birds",)),
        ("s3://key:hunter2@bucket/birds/{0..9}.tar", "birds", ()),
        ("pipe:curl -u me:hunter2 https://host/private/0.tar", "0.tar", ()),
        ("https://host/private/a.csv#hunter2", "a.csv", ()),
        ("scenes:/home/me/a.csv::label-names=/home/me/b.csv", "scenes:a.csv", ()),
        ("/home/me/a.csv::where=audio=/home/me/x.wav", "a.csv::where=audio=x.wav", ()),
    ],
)
def test_each_kind_of_source_is_named_without_its_place(source, name, datasets):
    history = with_run(History(), {"train_data": [source]})
    assert (history.stages[0].facts["Data"], history.hub_datasets) == (name, datasets)


def test_a_users_text_stays_text(tmp_path):
    text = "<b>a</b> | *b* _c_ ~~d~~ [e](f) ![g](h) `i` &amp; \\ <http://j> {}"
    model = tiny_model()
    model.notes = TrainingNotes(prompts=(text,))
    open_clap.save(model, source := tmp_path / "<i>_x_")
    blend = open_clap.interpolate(open_clap.load(source), model, 0.5)
    open_clap.export_model(blend, tmp_path / "out", "open_clap")
    card = Card(tmp_path / "out")
    assert card.facts("Prompts for labels") == [text] and "<i>_x_" in card.facts("Weights")[0]
    assert card.markup == {"text", "code_inline"} and "<i>" not in card.text
    with pytest.raises(InputError, match="--license takes"):
        open_clap.export_model(model, tmp_path / "bad", "open_clap", license="mit\nx: 1")


def test_a_run_of_an_earlier_release_gets_its_card_from_its_files(run, card_of, tmp_path):
    old = shutil.copytree(run, tmp_path / "tuned")
    for path in old.rglob("history.json"):
        path.unlink()
    for part, flags in (("", ""), ("", "--ema"), ("checkpoints/step_000000003", "")):
        card, new = card_of(old / part, flags), card_of(run / part, flags)
        assert card.scores() == new.scores() != {} and card.facts("Data") == ["sounds.csv"]
        assert all(card.facts(one) == new.facts(one) for one in ("Teacher", "Weights"))
    # The weights are then of a later step than the last scores.
    (old / "results.jsonl").write_text(json.dumps(records(run, "results")[0]))
    assert not card_of(old).scores()

    card = card_of(FORMATS / "version_2/lora-run/checkpoints/step_000000003")
    assert card.facts("LoRA rank, merged") == ["2"] and card.facts("Weights") == ["Of step 3"]
    assert card_of(FORMATS / "version_1/model").facts("Data and recipe") == ["Not recorded"]


@pytest.mark.parametrize("text", ["{", "[]", '{"stages": [1]}'])
def test_a_damaged_history_is_named(model_folder, tmp_path, text):
    (shutil.copytree(model_folder, tmp_path / "model") / "history.json").write_text(text)
    with pytest.raises(InputError, match=r"cannot read .*history\.json"):
        open_clap.load(tmp_path / "model")
