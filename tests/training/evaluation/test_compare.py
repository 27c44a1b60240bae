import json

import pytest
import torch
from scipy.stats import ttest_rel

import open_clap
from open_clap import InputError
from tests.support.evaluations import figures, read_csv, run
from tests.support.models import tiny_model
from tests.support.runs import train
from training import evaluate_model
from training.evaluation.bootstrap import mean_average_precision, mean_over_queries
from training.jobs.compare import paired_test
from training.reporting.findings import forgetting


@pytest.fixture(scope="module")
def tuned(table, model_folder, tmp_path_factory):
    extra = f"--pretrained {model_folder} --max-steps 40 --lr 3e-3 --save-frequency 0"
    train(table, folder := tmp_path_factory.mktemp("tuned"), f"{extra} --caption-column=")
    return folder


def test_differences_are_those_of_the_two_evaluations(table, model_folder, tuned, tmp_path):
    data = f"--val-data {table} --caption-column="
    result = run(
        "compare", f"--pretrained {model_folder} {tuned} {model_folder} {data} --output {tmp_path}"
    )
    a, b = (
        evaluate_model(one, table, caption_column="", workers=0) for one in (model_folder, tuned)
    )
    for key in (f"sounds/{one}" for one in ("zero_shot_acc", "zero_shot_map", "audio_to_text_R@1")):
        assert result[f"{key}/difference"] == pytest.approx(b[key] - a[key])
        assert result[f"{key}/low"] <= result[f"{key}/difference"] <= result[f"{key}/high"]
    assert result["sounds/zero_shot_acc/p_value"] < 0.05 and result["sounds/classes_gained"]
    changes = [
        float(row["difference"]) for row in read_csv(tmp_path / "compare-sounds-classes.csv")
    ]
    assert sum(changes[:3]) / 3 == pytest.approx(
        result["sounds/zero_shot_acc/difference"], abs=1e-5
    )
    assert json.loads((tmp_path / "compare.json").read_text()) == result

    itself = result["comparisons"][1]
    assert {one for key, one in itself.items() if key.endswith(("/difference", "/low"))} == {0}
    assert {one for key, one in itself.items() if key.endswith("/p_value")} == {1}
    on_two = run("compare", f"--pretrained {model_folder} {tuned} {data}", 2)
    assert figures(on_two) == figures(result)


def test_a_blend_is_the_interpolated_model(table, model_folder, tuned):
    result = run(
        "compare", f"--pretrained {model_folder} {tuned} --val-data {table} --interpolate 0.3"
    )
    blend = open_clap.interpolate(open_clap.load(tuned), open_clap.load(model_folder), 0.3)
    expected = evaluate_model(blend, table, workers=0)["sounds/zero_shot_map"]
    assert result["comparisons"][1]["sounds/zero_shot_map/b"] == pytest.approx(expected)


def test_models_that_cannot_be_blended_are_refused_before_any_is_scored(
    table, model_folder, tmp_path, monkeypatch
):
    open_clap.save(tiny_model(audio_width=48), other := tmp_path / "other")
    monkeypatch.setattr("training.jobs.compare.score_sets", lambda *_: pytest.fail("it scored"))
    with pytest.raises(InputError, match="cannot interpolate between two models that differ"):
        run("compare", f"--pretrained {model_folder} {other} --val-data {table} --interpolate 0.3")


def test_clips_of_one_recording_are_resampled_together(table, model_folder, tuned, tmp_path):
    """Four stretches of each file, which differ only in name, say no more than the files do."""
    header, *rows = table.read_text().splitlines()
    lines = [f"{table.parent}/{row},{100 + end}" for row in rows for end in range(4)]
    (tmp_path / "sounds.csv").write_text("\n".join([f"{header},end", *lines]))
    common, key = f"--pretrained {model_folder} {tuned} --val-data", "sounds/zero_shot_acc"
    once, cut = (run("compare", f"{common} {one}") for one in (table, tmp_path / "sounds.csv"))
    assert cut[f"{key}/low"] == pytest.approx(once[f"{key}/low"])
    by_label = run("compare", f"{common} {table} --group-by label")
    assert by_label[f"{key}/low"] < once[f"{key}/low"]


@pytest.mark.parametrize("metric", ["captions", "map"])
def test_about_a_twentieth_of_equal_models_seem_to_differ(metric):
    """A clip's five captions succeed or fail together, which resampling them apart would miss."""
    clips, p_values, clip_of = 150, [], torch.arange(150).repeat_interleave(5)
    truth = torch.eye(3)[torch.arange(clips) % 3].bool()
    for _ in range(400):
        ease, models = torch.randn(clips, 1), []
        for _ in "ab":
            skill = ease + torch.randn(clips, 1)
            hits = (skill + 0.3 * torch.randn(clips, 5) > 0).flatten().double()
            scores = truth * (1 + skill / 2) + torch.randn(clips, 3)
            both = mean_over_queries(hits, clip_of), mean_average_precision(scores, truth)
            models.append({"m": both[metric == "map"]})
        p_values.append(paired_test(*models, torch.arange(clips), 200)["m"]["p_value"])
    assert 0.025 < sum(p < 0.05 for p in p_values) / len(p_values) < 0.08


def test_the_p_value_is_near_a_paired_t_tests():
    a = torch.randn(400).double()
    b = a + 0.05 + 0.5 * torch.randn(400)
    found = paired_test(*({"m": mean_over_queries(x)} for x in (a, b)), torch.arange(400), 5000)[
        "m"
    ]
    expected = ttest_rel(b, a)
    assert found["p_value"] == pytest.approx(expected.pvalue, abs=0.015)
    assert (found["low"], found["high"]) == pytest.approx(expected.confidence_interval(), abs=0.005)


@pytest.mark.parametrize("groups", [2, 5, 7, 12])
def test_few_groups_get_a_paired_t_test(groups):
    a, group_of = torch.randn(groups, 4).double(), torch.arange(groups).repeat_interleave(4)
    b = a + 0.3 + torch.randn(groups, 1)
    both = ({"m": mean_over_queries(x.flatten())} for x in (a, b))
    found, expected = paired_test(*both, group_of, 4000)["m"], ttest_rel(b.mean(1), a.mean(1))
    assert found["p_value"] == pytest.approx(max(expected.pvalue, 2 / 2**groups), abs=0.015)
    low, high = expected.confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx((low, high), abs=0.02 * (high - low))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("", "two or more models"),
        ("{model} --bootstrap 0", "--bootstrap above 0"),
        ("{model} --interpolate 2", "from 0 to 1"),
        ("{model} --group-by take", "has no column 'take'"),
        ("missing/", "cannot load a model"),
    ],
)
def test_a_mistake_is_named(table, model_folder, extra, message):
    with pytest.raises(InputError, match=message):
        run(
            "compare",
            f"--val-data {table} --pretrained {{model}} {extra}".format(model=model_folder),
        )


def test_a_run_warns_when_a_general_set_falls(table, tuned, tmp_path):
    swapped = table.read_text().replace("low_hum", "X").replace("middle_tone", "low_hum")
    (own := table.with_name("own.csv")).write_text(swapped.replace("X", "middle_tone"))
    extra = (
        f"--pretrained {tuned} --val-data {own} general={table} --val-at-start --val-frequency 0"
    )
    train(own, tmp_path, f"{extra} --caption-column= --max-steps 40 --lr 3e-3 --save-frequency 0")
    for name in ("out.log", "report.html"):
        assert (text := (tmp_path / name).read_text()).count("is forgetting") == 1
        assert "general/zero_shot_acc has fallen" in text


@pytest.mark.parametrize(("right", "warns"), [(29, False), (24, True)])
def test_one_clip_is_no_fall(right, warns):
    results = [
        {"step": step, "a/num_samples": 30, "a/zero_shot_acc": n / 30}
        for step, n in enumerate([30, right])
    ]
    assert bool([*forgetting(results)]) == warns
