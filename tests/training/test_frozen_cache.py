"""`--cache-frozen` changes the work, and not the result."""

import json

import pytest
import torch

from open_clap import InputError
from tests.support.evaluations import figures, run
from tests.support.ranks import spawn
from tests.support.runs import assert_identical, column, flags, train, unfinish, weights
from training import train as loop
from training.evaluation.embed import Embedder

STEADY = "--clip-seconds 1.5 --time-masks 0 --mel-masks 0 --no-frozen-dropout --max-steps 9"


@pytest.mark.parametrize(
    "frozen", ["--freeze-audio", "--freeze-text", "--freeze-audio --freeze-text"]
)
def test_the_curve_and_the_scores_are_the_uncached_ones(
    table, roberta, tmp_path, clips_run, frozen
):
    # A RoBERTa that is trained has dropout, whose draws must not move either.
    extra = f"{STEADY} {frozen} --tmodel {roberta} --val-data {table} --micro-batch-size 6"
    plain = train(table, tmp_path / "plain", extra)
    clips_run.clear()
    cached = train(table, tmp_path / "cached", f"{extra} --cache-frozen")
    curves = [column(tmp_path / name, "loss") for name in ("cached", "plain")]
    assert curves[0] == pytest.approx(curves[1], abs=1e-4)
    assert cached["sounds/loss"] == pytest.approx(plain["sounds/loss"], abs=1e-4)
    assert "audio" not in frozen or clips_run["clips"] < 2 * 48 + 12
    assert not (tmp_path / "cached/frozen-outputs").exists()


@pytest.mark.parametrize(
    ("frozen", "decodes"), [("--freeze-text", True), ("--freeze-audio", False)]
)
def test_only_steps_that_decode_open_the_audio_cache(table, tmp_path, frozen, decodes):
    train(table, tmp_path, f"{STEADY} {frozen} --cache-frozen")
    assert ("Decoded audio is kept" in (tmp_path / "out.log").read_text()) == decodes


def test_a_teacher_runs_once(table, tmp_path):
    train(table, tmp_path / "teacher", f"{STEADY} --max-steps 1")
    for name, extra in {"plain": "", "cached": "--cache-frozen"}.items():
        train(table, tmp_path / name, f"--teacher {tmp_path / 'teacher'} --max-steps 9 {extra}")
    curves = [column(tmp_path / name, "term/teacher") for name in ("cached", "plain")]
    assert curves[0] == pytest.approx(curves[1], abs=1e-4)


def test_a_frozen_probe_with_effects_runs_once_for_each_view(
    table, model_folder, tmp_path, clips_run
):
    common = f"--pretrained {model_folder} --train-data {table} --lp-freeze --gain-db 6"
    common += f" --val-data {table} --val-frequency 0 --epochs 6 --batch-size 12 --cache-frozen"
    common += " --long-clips centre"
    with pytest.raises(InputError, match="audio effects differ"):
        run("linear_probe", f"{common} --output {tmp_path / 'refused'}")
    clips_run.clear()
    assert figures(run("linear_probe", f"{common} --cache-views 2 --output {tmp_path / 'run'}"))
    assert 2 * 48 < clips_run["clips"] <= 3 * 48


def test_views_resume_exactly_and_do_not_depend_on_the_ranks(table, tmp_path, parallel):
    extra = "--freeze-audio --cache-frozen --cache-views 2 --max-steps 10 --save-every 5"
    spawn(flags(table, two := tmp_path / "two", f"{extra} --parallel {parallel}"), 2)
    train(table, one := tmp_path / "one", extra)
    assert column(two, "loss") == pytest.approx(column(one, "loss"), abs=1e-4)
    expected = weights(one)
    unfinish(one, 5)
    train(table, one, extra)
    assert_identical(weights(one), expected)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (STEADY, "needs --freeze-audio, --freeze-text or --teacher"),
        ("--freeze-audio --clip-seconds 2", "SpecAugment differs"),
        (f"--freeze-audio {STEADY} --clip-seconds 1", r"\.wav is over 1 s"),
        (f"--freeze-audio {STEADY} --gain-db 3", "audio effects differ"),
        (f"--freeze-audio {STEADY} --mixup --cache-views 2", "mixtures"),
        ("--freeze-text --loss caption", "stores no tokens"),
    ],
)
def test_what_would_make_it_wrong_is_refused(table, tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        train(table, tmp_path, f"{extra} --cache-frozen")


def test_a_clip_that_cannot_be_read_is_replaced_as_without_the_cache(table, tmp_path):
    header, *rows = table.read_text().splitlines()
    (tmp_path / "bad.wav").write_text(json.dumps("no audio"))
    lines = [header, "bad.wav,noise,low_hum", *(f"{table.parent}/{row}" for row in rows[1:])]
    (data := tmp_path / "t.csv").write_text("\n".join(lines))
    for name, extra in {"plain": "", "cached": "--cache-frozen"}.items():
        train(data, tmp_path / name, f"{STEADY} --freeze-audio --max-bad-fraction 0.5 {extra}")
    assert sum(column(tmp_path / "cached", "bad_clips")) >= 2
    curves = [column(tmp_path / name, "loss") for name in ("cached", "plain")]
    assert curves[0] == pytest.approx(curves[1], abs=1e-4)


@pytest.mark.parametrize(("given", "for_steps"), [("", 2), ("--threads 3", 3)])
def test_steps_that_run_no_tower_leave_a_core_to_the_loader(
    table, tmp_path, monkeypatch, given, for_steps
):
    seen = set()

    def noting(name, real):
        return lambda *given: (seen.add((name, torch.get_num_threads())), real(*given))[1]

    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(loop, "train_step", noting("step", loop.train_step))
    monkeypatch.setattr(Embedder, "pool_audio", noting("tower", Embedder.pool_audio))
    extra = f"{STEADY} --freeze-audio --freeze-text --cache-frozen --val-data {table} {given}"
    with loop.using_threads(3):
        train(table, tmp_path, extra)
        assert torch.get_num_threads() == 3
    assert seen == {("step", for_steps), ("tower", 3)}
