"""`training.zero_shot` and `training.retrieval`, and what the probe has in common with them."""

import json
import os
import shutil

import pytest
import torch
from matplotlib.image import imread

import open_clap
from open_clap import InputError
from tests.support.evaluations import figures, read_csv, run
from tests.support.ranks import spawn
from tests.support.runs import records, snapshot, train
from tests.support.sounds import PITCHES, write_sounds


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Eleven clips with one to three captions each, one of them bad; and two clips."""
    odd = write_sounds(tmp_path_factory.mktemp("odd"), clips=11, name="odd")
    more = [f"{clip}.wav,caption {n} of {clip}," for clip in range(11) for n in range(clip % 3)]
    odd.write_text(odd.read_text() + "\n".join(more))
    (odd.parent / "4.wav").write_text("not audio")
    return f"{odd} {write_sounds(tmp_path_factory.mktemp('pair'), clips=2, name='pair')}"


@pytest.fixture(scope="module")
def trained(table, sets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(table, folder, f"--val-data {sets} --val-every 2 --save-every 2 --lr 3e-3")
    return folder


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("zero_shot", ""),
        ("retrieval", ""),
        ("linear_probe", "--lp-freeze --lp-mlp --max-steps 20 --global-batch-size 7"),
        ("linear_probe", "--lp-freeze --mixup --max-steps 4"),
        ("linear_probe", "--max-steps 4 --micro-batch-size 5 --parallel fsdp"),
    ],
)
def test_results_do_not_depend_on_the_processes(trained, table, sets, tmp_path, command, extra):
    arguments = f"--pretrained {trained} --val-data {sets} --eval-batch-size 3 {extra}"
    arguments += f" --train-data {table}" * (command == "linear_probe")
    arguments += " --workers 0 --bootstrap 20"
    one, three = (run(command, f"{arguments} --output {tmp_path}/{n}", n) for n in (1, 3))
    assert [one[key] for key in ("odd/num_samples", "odd/num_bad", "pair/num_samples")] == [
        10,
        1,
        2,
    ]
    assert figures(three) == pytest.approx(figures(one), rel=1e-4)


def test_the_commands_give_the_figures_of_training(trained, sets):
    arguments = f"--pretrained {trained} --val-data {sets} --bootstrap 0"
    result = figures(run("zero_shot", arguments)) | figures(run("retrieval", arguments))
    # Only a run knows what it was trained on.
    shared = {"odd/num_shared": 10, "pair/num_shared": 2, "all/num_shared": 12}
    assert result | shared == pytest.approx(figures(records(trained, "results")[-1]))
    assert (result["odd/num_captions"], result["all/num_captions"]) == (19, 21)


def test_all_is_one_pool_of_clips_and_captions(trained, table, tmp_path):
    lines = [f"{table.parent}/{line}" for line in table.read_text().splitlines()[1:]]
    for name, rows in {"all": lines[:20], "rest": lines[20:]}.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["audio,caption,label", *rows]))
    whole = run("retrieval", f"--pretrained {trained} --val-data {table}")
    parts = run(
        "retrieval", f"--pretrained {trained} --val-data {tmp_path}/all.csv {tmp_path}/rest.csv"
    )
    assert parts["all/num_samples"] == 20
    for key, value in figures(whole).items():
        if not key.endswith("_likeness"):
            assert parts[key.replace("sounds/", "all-sets/")] == pytest.approx(value, rel=1e-5)


def test_each_set_has_its_own_interval(table, sets, tmp_path):
    odd, pair = sets.split()
    train(table, tmp_path, f"--val-data {odd}::val-frequency=1 {pair} --val-every 1")
    scored = [{key.split("/")[0] for key in figures(r)} for r in records(tmp_path, "results")]
    every = {"odd", "pair", "all"}
    assert scored == [{"pair"}] * 3 + [every, {"pair"}, every]


def test_zero_shot_predicts_what_classify_does(trained, table, tmp_path):
    prompts, labels = ["a {}", "listen: {}!"], ["gull", *PITCHES]
    (tmp_path / "classes.json").write_text(json.dumps([x.replace("_", " ") for x in labels]))
    arguments = ["--pretrained", trained, "--val-data", table, "--output", tmp_path]
    arguments += ["--class-label-path", tmp_path / "classes.json"]
    result = run("zero_shot", [*arguments, "--prompt", prompts[0], "--prompt", prompts[1]])
    rows, model = read_csv(tmp_path / "zero_shot-sounds-predictions.csv"), open_clap.load(trained)
    long = [row for row in rows if len(model.embed_windows(row["audio"]).starts) > 1]
    for row in rows:
        label, chance = next(iter(model.classify(row["audio"], labels, prompt=prompts).items()))
        assert row["class_1"] == label.replace("_", " ")
        assert float(row["probability_1"]) == pytest.approx(chance, abs=1e-4)
    right = sum(row["class_1"] == row["labels"] for row in rows)
    assert len(long) > 5 and result["sounds/zero_shot_acc"] == pytest.approx(right / 48)
    assert result["sounds/zero_shot_acc_low"] < right / 48 < result["sounds/zero_shot_acc_high"]

    classes = read_csv(tmp_path / "zero_shot-sounds-classes.csv")
    assert [(row["clips"], bool(row["recall"])) for row in classes] == [
        ("0", False),
        *[("16", True)] * 3,
    ]
    assert sum(16 * float(row["recall"]) for row in classes[1:]) == right
    assert imread(tmp_path / "zero_shot-sounds-confusion.png").std() > 0.1
    assert json.loads((tmp_path / "zero_shot.json").read_text()) == result
    record = result["provenance"]
    assert record["sets"]["sounds"]["class_texts"]["gull"] == ["a gull", "listen: gull!"]
    assert (record["weights"]["source"], record["preprocessing"]["fmax"]) == (str(trained), 8000)


def test_labels_that_are_no_class_are_counted_and_named(trained, table, tmp_path):
    (tmp_path / "classes.txt").write_text("low hum\nmiddle tone\n")
    arguments = [
        "--pretrained",
        trained,
        "--val-data",
        f"{table}::class-label-path={tmp_path}/classes.txt",
    ]
    result = spawn(arguments, module="training.zero_shot")
    assert json.loads(result.stdout)["sounds/num_unlabelled"] == 16
    assert "ignored 1 labels that are no class: 'high_whistle'" in result.stderr


def test_user_text_stays_text_in_tables_and_pictures(trained, tmp_path):
    texts = ['=HYPERLINK("x")', "@SUM(1)", "-2+3", "$a^{", "犬, 猫\nと"]
    table = write_sounds(tmp_path, clips=5).with_suffix(".jsonl")
    rows = [{"audio": f"{n}.wav", "caption": text, "label": text} for n, text in enumerate(texts)]
    table.write_text("\n".join(map(json.dumps, rows)))
    for command in ("zero_shot", "retrieval"):
        run(command, f"--pretrained {trained} --val-data {table} --output {tmp_path}")
    expected = [f"'{text}" for text in texts[:3]] + texts[3:]
    by_clip = read_csv(tmp_path / "zero_shot-sounds-predictions.csv")
    by_query = read_csv(tmp_path / "retrieval-sounds-predictions.csv")
    assert (
        [row["labels"] for row in by_clip] == [row["caption"] for row in by_query[:5]] == expected
    )
    assert {row["first"] for row in by_query[5:]} <= set(expected)
    assert all((row["rank"] == "1.0") == (row["first"] == row["audio"]) for row in by_query[:5])


@pytest.mark.parametrize("command", ["zero_shot", "retrieval"])
def test_every_checkpoint_gives_a_row_with_what_training_saw(trained, sets, tmp_path, command):
    copy = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(copy / "model")
    (copy / "checkpoints" / "step_000000004" / "__0_0.distcp").write_text("damaged")
    arguments = f"--pretrained {copy} --every-checkpoint --val-data {sets} --bootstrap 0"
    rows = run(command, f"{arguments} --output {tmp_path}")["checkpoints"]
    assert [row["step"] for row in rows] == [2, 6]
    for row, record in zip(rows, records(trained, "results")[::2], strict=True):
        assert figures(row) == pytest.approx({key: record[key] for key in figures(row)})
    table = read_csv(tmp_path / f"{command}-checkpoints.csv")
    assert [row["checkpoint"] for row in table] == ["step_000000002", "step_000000006"]


def test_a_result_is_reused_only_for_the_same_weights_and_settings(trained, table, tmp_path):
    model, out = shutil.copytree(trained / "model", tmp_path / "model"), tmp_path / "out"
    arguments = f"--pretrained {model} --val-data {table} --output {out}"
    first, before = run("retrieval", arguments), snapshot(out)
    assert run("retrieval", arguments) == first and snapshot(out) == before
    assert (
        run("retrieval", f"{arguments} --data-filling repeat")["sounds/loss"]
        != first["sounds/loss"]
    )
    run("retrieval", arguments)
    changed = open_clap.load(model)
    with torch.no_grad():
        changed.logit_scale_a += 1
    shutil.rmtree(model)
    open_clap.save(changed, model)
    assert run("retrieval", arguments)["sounds/loss"] != first["sounds/loss"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--val-data {table}", "give --pretrained"),
        ("--pretrained {model}", "give --val-data"),
        ("--pretrained {model} --val-data synthetic:test", "test has no labels"),
        (
            "--pretrained {model} --val-data {table} --class-label-path {tmp}/a.txt",
            "among the classes",
        ),
        ("--pretrained {model} --val-data {table} --class-label-path {tmp}/b.txt", "cannot read"),
        ("--pretrained {model} --val-data {table} --every-checkpoint", "has none saved"),
        ("--pretrained {model} --val-data {table} --output {tmp}/a.txt", "cannot write to"),
        ("--pretrained {model} --val-data {table}::prompt=dog", "has no {}"),
        ("--pretrained {model} --val-data {table} --max-steps 1", "unknown flag --max-steps"),
    ],
)
def test_mistakes_are_named(model_folder, table, tmp_path, arguments, message):
    (tmp_path / "a.txt").write_text("gull\ntern")
    with pytest.raises(InputError, match=message):
        run("zero_shot", arguments.format(model=model_folder, table=table, tmp=tmp_path))


def test_a_kept_result_is_not_given_for_other_audio(model_folder, tmp_path):
    table = write_sounds(tmp_path / "a", clips=6)
    arguments = f"--pretrained {model_folder} --val-data {table} --bootstrap 0"
    kept = f"{arguments} --output {tmp_path}/scores"
    first = figures(run("retrieval", kept))
    other = shutil.copytree(table.parent, tmp_path / "b")
    for clip in other.glob("*.wav"):
        content = clip.read_bytes()
        clip.write_bytes(content[:44] + content[44:][::-1])
    expected = figures(run("retrieval", f"{arguments} --audio-root {other}"))
    assert figures(run("retrieval", f"{kept} --audio-root {other}")) == expected != first
    assert figures(run("retrieval", kept)) == first
    for clip in table.parent.glob("*.wav"):
        then = clip.stat()
        clip.write_bytes((other / clip.name).read_bytes())
        os.utime(clip, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert figures(run("retrieval", kept)) == expected
