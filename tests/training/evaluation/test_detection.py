"""The detection metrics and their command. SED_SCORES_EVAL_PYTHON opts in to the reference."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import open_clap
from open_clap import Event, InputError
from open_clap.events import frame_edges, smoothed
from tests.support.evaluations import figures, read_csv, run
from tests.support.events import CLASSES, for_the_peer, random_case, write_events
from tests.support.models import tiny_model, unsettle
from tests.support.sounds import PITCHES
from tests.support.sources import catalog, items
from training import evaluate_model
from training.data.source import Needs
from training.data.sources.spec import Spec
from training.evaluation.event_metrics import METRICS, Timeline, detection_metrics

SUPPORT = Path(__file__).parents[2] / "support"
RECORDED = SUPPORT / "sed_scores_eval_outputs.json"
PYTHON = os.environ.get("SED_SCORES_EVAL_PYTHON")
SEEDS = range(12)
opt_in = pytest.mark.skipif(not PYTHON, reason="opt-in: set SED_SCORES_EVAL_PYTHON")


def peer(*cases):
    given = json.dumps([for_the_peer(*case) for case in cases])
    return json.loads(
        subprocess.check_output([PYTHON, "-P", SUPPORT / "sed_peer.py"], input=given, text=True)
    )


def assert_agree(ours, theirs):
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=1e-6)


def by_hand():
    """Three minutes, so one false alarm is 20 an hour."""
    scores = np.zeros((1800, 2))
    for column, first, end, score in [
        *((0, 10, 30, 0.9), (0, 100, 110, 0.8), (0, 50, 60, 0.6)),
        *((1, 200, 240, 0.7), (1, 300, 305, 0.4)),
    ]:
        scores[first:end, column] = score
    events = [(1, 2, "dog"), (2, 3, "dog"), (5, 6, "dog"), (20, 24, "rain"), (30, 32, "rain")]
    return [Timeline(frame_edges(180), scores, [Event(*one) for one in events])], CLASSES[:2], 0.5


def test_a_case_worked_by_hand():
    metrics, by_class = detection_metrics(*by_hand())
    # The touching barks are one event. The second is found only after the false alarm at 10 s, and
    # no threshold finds enough of the second rain.
    dog = {"psds1": 0.2 * 0.5 + 0.8 * 1, "event_f1": 4 / 5, "segment_f1": 6 / 7}
    rain = {"psds1": 0.5, "event_f1": 2 / 3, "segment_f1": 8 / 10}
    dog |= {"frame_map": 2 / 3 + 1 / 3 * 30 / 40, "frame_auroc": 1 - 10 * 10 / (30 * 1770)}
    rain |= {"frame_map": 45 / 60 + 15 / 60 * 60 / 1800, "frame_auroc": 1 - 15 / 60 / 2}
    assert by_class["dog"] == pytest.approx(dog | {"events": 2})
    assert by_class["rain"] == pytest.approx(rain | {"events": 2})
    means = {name: (dog[name] + rain[name]) / 2 for name in METRICS}
    assert metrics == pytest.approx(means | {"psds1": 0.2 * 0.5 + 0.8 * (0.75 - 0.25)})


@pytest.mark.parametrize("seed", SEEDS)
def test_random_cases_give_what_sed_scores_eval_did(seed):
    theirs = json.loads(RECORDED.read_text())[seed]
    assert all(0 < value < 1 for value in theirs.values())
    assert_agree(detection_metrics(random_case(seed), CLASSES, 0.5)[0], theirs)


@opt_in
def test_sed_scores_eval_still_gives_that():
    first, *rest = peer(by_hand(), *((random_case(seed), CLASSES, 0.5) for seed in SEEDS))
    assert_agree(detection_metrics(*by_hand())[0], first)
    for now, then in zip(rest, json.loads(RECORDED.read_text()), strict=True):
        assert_agree(now, then)


def test_a_class_with_no_event_is_left_out():
    ((edges, scores, events),), classes, _ = by_hand()
    wider = [Timeline(edges, np.c_[scores, np.ones(1800)], events)]
    assert detection_metrics(wider, [*classes, "siren"], 0.5) == detection_metrics(*by_hand())


@pytest.fixture(scope="module")
def given(tone_finder, tmp_path_factory):
    return tone_finder, write_events(tmp_path_factory.mktemp("events"), files=20)


def timelines_of(model, events, **options):
    timelines = []
    for item in items(catalog().open(Spec.parse(str(events)), needs=Needs(events=True))):
        times, scores = model.frame_scores(item.audio.file, sorted(PITCHES), **options)
        edges = frame_edges(round(2 * times[-1].item() - (len(times) - 1) / 10, 6))
        timelines.append(Timeline(edges, smoothed(scores.numpy()), item.annotations.events))
    return timelines, sorted(PITCHES), 0.5


@pytest.mark.parametrize("with_peer", [False, pytest.param(True, marks=opt_in)])
def test_one_and_three_ranks_give_the_metrics_of_frame_scores(given, with_peer):
    arguments = f"--pretrained {given[0]} --val-data {given[1]} --eval-batch-size 3"
    one, three = (figures(run("detection", arguments, processes)) for processes in (None, 3))
    assert one == three and one["events/num_samples"] == 20
    assert one["events/frame_map"] > 0.8 and one["events/psds1"] > 0.1
    case = timelines_of(open_clap.load(given[0]), given[1])
    expected = peer(case)[0] if with_peer else detection_metrics(*case)[0]
    assert_agree({key.removeprefix("events/"): value for key, value in one.items()}, expected)


def test_the_details_are_written_and_python_agrees(given, tmp_path):
    result = run("detection", f"--pretrained {given[0]} --val-data {given[1]} --output {tmp_path}")
    assert figures(evaluate_model(given[0], given[1], workers=0)).items() >= figures(result).items()
    classes = read_csv(tmp_path / "detection-events-classes.csv")
    assert np.mean([float(row["event_f1"]) for row in classes]) == pytest.approx(
        result["events/event_f1"], abs=1e-5
    )
    file = given[1].with_name("0.wav")
    rows = [
        r
        for r in read_csv(tmp_path / "detection-events-predictions.csv")
        if r["filename"] == str(file)
    ]
    events = open_clap.load(given[0]).detect(file, PITCHES)
    assert events and [(float(r["onset"]), r["event_label"]) for r in rows] == [
        (e.onset, e.label) for e in events
    ]


def test_a_model_with_no_head_is_scored_by_windows(given, tmp_path):
    torch.manual_seed(0)
    open_clap.save(model := unsettle(tiny_model()), tmp_path / "model")
    flags = f"--pretrained {tmp_path / 'model'} --val-data {given[1]} --detection-window 0.4"
    expected = detection_metrics(*timelines_of(model, given[1], window_seconds=0.4))[0]
    assert run("detection", flags)["events/frame_map"] == pytest.approx(
        expected["frame_map"], abs=1e-3
    )


def test_a_set_with_no_times_is_refused(given, table):
    with pytest.raises(InputError, match="sounds has no events: give a table with the columns"):
        run("detection", f"--pretrained {given[0]} --val-data {table}")
