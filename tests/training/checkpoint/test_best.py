"""The best model that is kept is the best that was evaluated."""

import math
import shutil

import pytest

import open_clap
from tests.support.runs import assert_identical, records, saved_steps, train, weights
from training import evaluate_model
from training import train as loop
from training.cli.main import call

BY_LOSS = "--val-every 1 --save-frequency 0 --top-k-checkpoint-select-metric loss"


@pytest.fixture
def script(monkeypatch):
    """Makes the validation loss at each step a given one. An evaluation past the last fails."""

    def follow(*losses, evaluate=loop.evaluate):
        def scripted(state, sets):
            return evaluate(state, sets) | {"sounds/loss": losses[state.step]}

        monkeypatch.setattr(loop, "evaluate", scripted)

    return follow


def best_step(run):
    return int((run / "checkpoints" / "best").readlink().name[-9:])


def test_stopping_early_leaves_the_weights_with_the_lowest_loss(table, tmp_path):
    """The captions to validate on are those of other sounds, so learning makes their loss rise."""
    header, *rows = table.read_text().replace("low", "high").replace("hum", "whistle").splitlines()
    swapped = (row.replace("middle tone", "low hum") for row in rows[:12])
    (wrong := tmp_path / "sounds.csv").write_text("\n".join([header, *swapped]))
    data, run = f"{wrong}::audio-root={table.parent}", tmp_path / "run"
    extra = f"--val-data {data} {BY_LOSS} --early-stop-patience 2 --lr 3e-3 --max-steps 20"
    result = train(table, run, extra)
    found = records(run, "results")
    assert result == min(found, key=lambda one: one["sounds/loss"]) == found[-3]
    loss = evaluate_model(run, data, workers=0, bootstrap=0)["sounds/loss"]
    assert loss == pytest.approx(result["sounds/loss"], abs=1e-5) != found[-1]["sounds/loss"]
    assert train(table, run, extra) == result


@pytest.mark.parametrize(
    ("losses", "extra", "best"),
    [
        ((1, 3, 2), "--val-at-start", 0),
        ((9, 5, 4, 3, 2, 1, 2), "--keep-checkpoints 1", 5),
        ((9, 5, 4.9, 4.95), "--early-stop-min-delta 1", 2),
        ((9, math.nan, 3, math.nan, 2, 4, 4), "--save-top-performance 2", 4),
    ],
    ids=["the start", "to the last step", "a small gain", "NaN"],
)
def test_the_model_and_its_average_are_of_the_best_step(
    table, tmp_path, script, losses, extra, best
):
    script(*losses)
    extra += f" --val-data {table} {BY_LOSS} --early-stop-patience 2 --ema-decay 0.9"
    assert train(table, tmp_path, extra)["step"] == best_step(tmp_path) == best
    assert saved_steps(tmp_path)[-1] == len(losses) - 1
    for ema in (False, True):
        models = (open_clap.load(tmp_path / part, ema=ema) for part in ("", "checkpoints/best"))
        assert_identical(*(model.state_dict() for model in models))


def test_a_resume_from_the_starting_weights_or_in_a_copy_keeps_the_best(table, tmp_path, script):
    extra = f"--val-data {table} {BY_LOSS} --val-at-start --early-stop-patience 3"
    whole, broken, copy = (tmp_path / name for name in ("whole", "broken", "copy"))
    # The evaluation of step 2 fails, and the checkpoint of that step is then lost.
    script(2, 3)
    with pytest.raises(IndexError):
        train(table, broken, extra)
    shutil.rmtree(broken / "checkpoints" / "step_000000002")
    assert saved_steps(shutil.copytree(broken, copy)) == [0]
    script(2, 3, 1, 4, 4, 4)
    for run in (whole, broken, copy):
        assert train(table, run, extra)["step"] == best_step(run) == 2
        assert_identical(weights(run), weights(whole))


def test_a_resume_that_keeps_no_best_leaves_no_link_to_one(table, tmp_path, script):
    extra = f"--val-data {table} {BY_LOSS}"
    script(9, 1, 2)
    with pytest.raises(IndexError):
        train(table, tmp_path, f"{extra} --save-top-performance 1")
    script(*range(7))
    train(table, tmp_path, extra)
    assert not (tmp_path / "checkpoints" / "best").is_symlink()


def test_a_probe_that_stops_early_is_its_best_and_its_towers_say_so(
    table, model_folder, tmp_path, script
):
    script(9, 2, 1, 3, 3)
    flags = f"--pretrained {model_folder} --train-data {table} --val-data {table} {BY_LOSS}"
    flags += f" --early-stop-patience 2 --workers 0 --bootstrap 0 --output {tmp_path}"
    assert call("probe", flags.split(), "open-clap probe")["provenance"]["probe"]["steps"] == 2
    probes = (open_clap.load_probe(tmp_path / part) for part in ("", "checkpoints/best"))
    assert_identical(*(probe.state_dict() for probe in probes))
    last = open_clap.load(tmp_path).history.stages[-1]
    assert (last.step, last.facts["Data"]) == (2, "sounds.csv (48 clips)")
