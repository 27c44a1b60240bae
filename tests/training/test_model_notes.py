"""A model keeps its prompts, and its card says where it came from."""

import json

import pytest

import open_clap
from open_clap import InputError
from tests.support import evaluations
from tests.support.runs import flags, pretrain, train
from tests.support.sounds import PITCHES
from training import evaluate_model
from training.cli.main import main
from training.settings.flags import parse_settings

PROMPT, USUAL = "der Klang: {}!", "This is a sound of {}."


@pytest.fixture(scope="module")
def labels(table, tmp_path_factory):
    rows = (line.split(",") for line in table.read_text().splitlines()[1:])
    path = tmp_path_factory.mktemp("labels") / "labels.csv"
    path.write_text("audio,label\n" + "".join(f"{table.parent / a},{b}\n" for a, _, b in rows))
    return path


@pytest.fixture(scope="module")
def tuned(labels, model_folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("tuned")
    arguments = flags(labels, run, f"--pretrained {model_folder} --lora-rank 2")
    pretrain(parse_settings([*arguments, "--prompt", PROMPT]))
    return run


@pytest.mark.parametrize("part", ["", "checkpoints/step_000000006"])
def test_a_models_prompts_are_the_default_wherever_labels_become_texts(
    tuned, labels, table, part, capsys
):
    source, clip, names = tuned / part, str(table.parent / "0.wav"), list(PITCHES)
    model = open_clap.load(source)
    expected = model.classify(clip, names, prompt=PROMPT)
    assert model.classify(clip, names) == expected != model.classify(clip, names, prompt=USUAL)
    main(["classify", "--pretrained", str(source), clip, "--labels", *names])
    (printed,) = json.loads(capsys.readouterr().out)["results"]
    assert printed["scores"] == pytest.approx(expected)

    def score(*more):
        given = ["--pretrained", source, "--val-data", labels, "--bootstrap=0", *more]
        return evaluations.run("zero_shot", given)["labels/zero_shot_map"]

    assert score() == score("--prompt", PROMPT) != score("--prompt", USUAL)
    assert evaluate_model(model, labels, workers=0)["labels/zero_shot_map"] == score()


def test_the_prompts_outlast_more_training_and_an_export(tuned, labels, tmp_path):
    train(labels, tmp_path / "more", f"--pretrained {tuned}")
    open_clap.export_model(open_clap.load(tmp_path / "more"), tmp_path / "out", "open_clap")
    assert open_clap.load(tmp_path / "out").notes.prompts == (PROMPT,)


def test_the_card_names_the_base_model_the_prompts_and_the_rank(tuned, tmp_path):
    main(["export", f"--pretrained={tuned}", "--format=open_clap", f"--output={tmp_path}/out"])
    rows = (tmp_path / "out" / "README.md").read_text().splitlines()
    expected = [f"| Prompts for labels | {PROMPT} |", "| Base model | model |"]
    assert {*expected, "| LoRA rank, merged | 2 |"} <= set(rows)


@pytest.mark.parametrize("text", ["{", "[]", '{"prompts": ["no slot"]}', '{"prompts": [1]}'])
def test_damaged_notes_are_named(tuned, tmp_path, text):
    open_clap.save(open_clap.load(tuned), tmp_path / "model")
    (tmp_path / "model" / "training.json").write_text(text)
    with pytest.raises(InputError, match=r"cannot read .*training\.json"):
        open_clap.load(tmp_path / "model")


def test_skipped_weights_are_named_in_the_runs_log(table, model_folder, tmp_path):
    train(table, tmp_path, f"--pretrained {model_folder} --embed-dim 8 --skip-mismatch")
    assert "audio_projection" in (tmp_path / "out.log").read_text()
