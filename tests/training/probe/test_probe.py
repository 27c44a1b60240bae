import json
import math
import shutil
from statistics import fmean

import pytest
import torch

import open_clap
from open_clap import InputError
from tests.support.evaluations import figures, read_csv, run
from tests.support.ranks import spawn
from tests.support.runs import (
    assert_identical,
    column,
    records,
    snapshot,
    train,
    weights,
)
from tests.support.sounds import PITCHES, tone, write_sounds
from training.jobs.files import classify
from training.tasks.probe import as_targets, probe_losses


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return write_sounds(tmp_path_factory.mktemp("held"), clips=9, name="held")


@pytest.fixture
def arguments(model_folder, table, held_out, tmp_path):
    data = f"--train-data {table} --val-data {held_out}"
    return f"--pretrained {model_folder} {data} --output {tmp_path}/run"


def test_the_losses_follow_their_formulas():
    outputs, truth = torch.tensor([[0.0, math.log(3), 0]]), torch.tensor([[1.0, 1, 0]])
    losses = {
        n: probe_losses(outputs, as_targets(truth, n), n).item() for n in ("bce", "ce", "mse")
    }
    assert losses == pytest.approx(
        {
            "bce": -fmean(map(math.log, [1 / 2, 3 / 4, 1 / 2])),
            "ce": -fmean(map(math.log, [1 / 5, 3 / 5])),
            "mse": (1 + (math.log(3) - 1) ** 2) / 3,
        }
    )


@pytest.mark.parametrize(
    "head",
    [
        *("--lp-loss bce", "--lp-loss ce --lp-mlp", "--lp-loss ce --lp-act prelu"),
        *("--lp-loss mse --lp-act sigmoid", "--lp-loss mse --lp-act softmax --precision amp"),
    ],
)
def test_a_frozen_probe_embeds_each_clip_once_learns_and_labels_new_files(
    arguments, model_folder, held_out, tmp_path, clips_run, head
):
    result = run(
        "linear_probe", f"{arguments} --lp-freeze {head} --max-steps 300 --lr 0.03 --val-every 100"
    )
    # The held-out sounds are copies of nine of the others. Fourteen take two windows.
    assert clips_run["clips"] == 48 + 14 and set(column(tmp_path / "run", "lr")) == {0.03}
    assert min(result[f"held/{metric}"] for metric in ("acc", "map", "mauc")) > 0.85
    assert_identical(weights(tmp_path / "run"), open_clap.load(model_folder).state_dict())

    probe = open_clap.load_probe(tmp_path / "run")
    row = read_csv(tmp_path / "run" / "linear_probe-held-predictions.csv")[1]
    assert len(probe.model.embed_windows(row["audio"]).starts) == 1
    scores = probe.classify(row["audio"])
    assert next(iter(scores)) == row["class_1"] == "middle_tone"
    assert scores["middle_tone"] == pytest.approx(float(row["probability_1"]), abs=5e-3)
    assert len(probe.classify([tone(200, 3, 8000)] * 2, sample_rate=8000)[1]) == 3
    (labelled,) = classify(str(tmp_path / "run"), "cpu", None, [row["audio"]], None, [], False)[
        "results"
    ]
    assert labelled["scores"] == pytest.approx(scores)


def test_the_head_reads_the_projection_before_it_is_normalised(arguments, tmp_path):
    run("linear_probe", f"{arguments} --lp-freeze --max-steps 1 --lp-metrics acc")
    assert "held/map" not in records(tmp_path / "run", "results")[0]
    probe, seen = open_clap.load_probe(tmp_path / "run"), []
    probe.model.audio_projection.register_forward_hook(lambda _, __, output: seen.append(output))
    outputs = probe(torch.randn(2, 8000), torch.tensor([8000, 8000]), None)
    head = probe.head
    expected = (seen[0] - head.centre) / head.spread @ head.out.weight.T + head.out.bias
    torch.testing.assert_close(outputs, expected)


def test_fine_tuning_moves_the_audio_side_alone_at_its_own_rate(arguments, model_folder, tmp_path):
    start = open_clap.load(model_folder)
    start.logit_scale_a.data.fill_(6)
    open_clap.save(start, tmp_path / "start")
    extra = "--epochs 15 --warmup 2 --lr 1e-3 --lp-lr 1e-2 --log-every 1 --val-frequency 0 --mixup"
    extra += " --save-frequency 0"
    result = run("linear_probe", f"{arguments} {extra} --lp-loss ce --pretrained {tmp_path}/start")
    before, after, folder = start.state_dict(), weights(tmp_path / "run"), tmp_path / "run"
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"logit_scale_a", *(name for name in before if name.startswith("audio_"))}
    assert after["logit_scale_a"].item() == pytest.approx(math.log(100))
    assert (max(column(folder, "lr/head")), max(column(folder, "lr/encoder"))) == (1e-2, 1e-3)
    assert result["held/acc"] == 1 and column(folder, "lr")[-1] < 1e-4
    last = open_clap.load_probe(folder / "checkpoints" / "step_000000030")
    assert_identical(last.state_dict(), open_clap.load_probe(folder).state_dict())


@pytest.mark.parametrize("kind", ["--lp-freeze", "--mixup"])
def test_a_stopped_probe_resumes_exactly(arguments, tmp_path, kind):
    arguments = f"{arguments} {kind} --lp-mlp --max-steps 6 --val-frequency 0 --device cpu"
    expected = run("linear_probe", f"{arguments} --output {tmp_path}/whole", 2)
    env = {"COMMAND": "training.linear_probe", "FAULT": "SIGTERM@3"}
    stopped = spawn(arguments.split(), 2, "tests.support.faulty_main", env=env)
    assert json.loads(stopped.stdout) == {"stopped_at_step": 3}
    assert run("linear_probe", arguments, 2) == expected
    probes = (open_clap.load_probe(tmp_path / name).state_dict() for name in ("run", "whole"))
    assert_identical(*probes)
    before = snapshot(tmp_path)
    assert run("linear_probe", arguments) == expected and snapshot(tmp_path) == before


def test_cross_validation_is_the_mean_of_its_folds(model_folder, tmp_path, clips_run):
    table = write_sounds(tmp_path, clips=30)
    header, *lines = table.read_text().splitlines()
    # The wrong labels are all in fold 10, which has to score worst.
    lines[20:] = [line.rpartition(",")[0] + ",low_hum" for line in lines[20:]]
    folds = [f"{line},{(1, 2, 10)[n // 10]}" for n, line in enumerate(lines)]
    table.write_text("\n".join([f"{header},Fold", *folds]))
    common = (
        f"--pretrained {model_folder} --train-data {table} --lp-freeze --max-steps 99 --lr 0.03"
    )
    result = run("linear_probe", f"{common} --fold-column Fold --output {tmp_path}/cv")
    # Six are long enough for two windows.
    assert clips_run["clips"] - 6 == result["sounds/num_samples"] == 30
    scores = [result[f"sounds/acc_fold_{fold}"] for fold in result["provenance"]["folds"]]
    assert result["sounds/acc"] == pytest.approx(fmean(scores)) and scores[2] < min(scores[:2])

    split = f"--train-where fold!=2 --val-data {table} --val-where fold=2 --output {tmp_path}/two"
    alone = run("linear_probe", f"{common} {split}")
    assert alone["sounds/loss"] == pytest.approx(result["sounds/loss_fold_2"], rel=1e-3)
    assert open_clap.load_probe(tmp_path / "cv" / "fold-2").classes == tuple(sorted(PITCHES))
    assert not list(tmp_path.glob("cv/*/model/model.safetensors"))


def test_every_checkpoint_gets_a_probe(arguments, table, tmp_path):
    train(table, tmp_path / "clap", "--save-every 3")
    arguments += " --lp-freeze --max-steps 5"
    rows = run("linear_probe", f"{arguments} --pretrained {tmp_path}/clap/checkpoints")[
        "checkpoints"
    ]
    last = run("linear_probe", f"{arguments} --pretrained {tmp_path}/clap --output {tmp_path}/last")
    assert [row["step"] for row in rows] == [3, 6]
    assert figures(rows[0]) != figures(rows[1]) == figures(last)


def test_bad_and_unlabelled_training_clips_are_left_out(arguments, table, tmp_path):
    copy = shutil.copytree(table.parent, tmp_path / "data") / table.name
    (copy.parent / "0.wav").write_text("not audio")
    copy.write_text(copy.read_text().replace("1 of a middle tone,middle_tone", "1,"))
    arguments = arguments.replace(str(table), str(copy))
    result = run("linear_probe", f"{arguments} --lp-freeze --max-steps 300 --lr 0.03")
    assert result["provenance"]["probe"]["num_samples"] == 48 - 1 - 2
    assert result["held/acc"] > 0.85


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--lp-metrics acc,f1", "takes acc, map and mauc"),
        ("--lp-act tanh", "should be 'relu'"),
        ("--fold-column fold", "has no column 'fold'"),
        ("--fold-column label --train-where label=low_hum", "needs 2 to 100 folds"),
        ("--train-where label=low_hum --val-where label=low_hum", "needs two classes"),
    ],
)
def test_mistakes_are_named(arguments, tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        run("linear_probe", f"{arguments} {extra}")
    assert not (tmp_path / "run").exists()


def test_a_pretraining_folder_is_not_taken_over(arguments, table, tmp_path):
    train(table, tmp_path / "run")
    with pytest.raises(InputError, match=r"is a run of training\.main"):
        run("linear_probe", arguments)
    with pytest.raises(InputError, match="is not a probe"):
        open_clap.load_probe(tmp_path / "run")
