import json
import os
import shutil

import pytest

from tests.conftest import absent
from tests.support.ranks import spawn
from tests.support.runs import records, train
from tests.support.sounds import tone, write_wav
from training.reporting.findings import History, findings
from training.reporting.page import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, Series, lay_out_chart

ATTACK = "<script>document.title = 'run'</script><img src=x onerror=alert(1)> & more"


@pytest.fixture(scope="module")
def runs(table, tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("reported"), ["audio,caption"]
    for number in range(6):
        write_wav(folder / f"<b>{number}.wav", tone(300 + 400 * number, 0.8, 22050), 22050)
        lines.append(f"<b>{number}.wav,{number} {ATTACK}")
    (folder / "marked.csv").write_text("\n".join(lines))
    for name, extra in (("first", ""), ("<i>second", "--lr 0.003 --seed 1")):
        train(
            table, folder / name, f"--examples --val-data {folder}/marked.csv --val-every 3 {extra}"
        )
    return folder / "first", folder / "<i>second"


@pytest.fixture(scope="module")
def page():
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        absent("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        options = {"executable_path": browser, "chromium_sandbox": os.geteuid() != 0}
        # Without the page's own policy, only the escaping stands between a caption and a script.
        yield playwright.chromium.launch(**options).new_page(bypass_csp=True)


def test_the_report_plays_a_clip_and_keeps_users_text_as_text(runs, page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := shutil.copy(runs[0] / "report.html", tmp_path / "alone.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert page.title() == "first" and not page.locator("script, img[src=x], .file b").count()
    assert page.locator(".example").count() == 6
    assert all(ATTACK in text for text in page.locator(".caption").all_inner_texts())
    assert all("<b>" in text for text in page.locator(".file").all_inner_texts())
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 7
    titles = page.locator("figcaption").all_inner_texts()
    assert {"Loss", "Learning rate", "Logit scale", "Gradient norm", "Text to audio"} <= {*titles}
    assert "chance 2.485" in page.locator(".legend").first.inner_text()
    latest = records(runs[0], "results")[-1]["marked/text_to_audio_R@1"]
    assert page.locator("#scores td").all_inner_texts()[:2] == ["marked", f"{latest:.3f}"]

    clip = page.locator("audio").first
    clip.click(position={"x": 20, "y": 18})
    page.wait_for_function("() => document.querySelector('audio').currentTime > 0.2")
    assert clip.evaluate("audio => audio.duration") == pytest.approx(0.8, abs=0.1)


def test_the_examples_are_the_best_and_the_worst(runs):
    (shown,) = json.loads((runs[0] / "examples.json").read_text()).values()
    ranks = [example["rank"] for example in shown["examples"]]
    assert ranks[:3] + ranks[:2:-1] == sorted(ranks) and shown["step"] == 6
    mean = records(runs[0], "results")[-1]["marked/audio_to_text_mean_rank"]
    assert sum(ranks) / 6 == pytest.approx(mean)


def test_one_command_compares_runs(runs, page, tmp_path):
    spawn([*runs, "--output", output := tmp_path / "both.html"], module="training.report")
    page.goto(output.as_uri())
    rows = [row.split("\t") for row in page.locator("#settings tr").all_inner_texts()]
    assert rows == [
        ["", "first", "<i>second"],
        ["--seed", "4242", "1"],
        ["--lr", "0.0005", "0.003"],
    ]
    assert page.locator("figure").first.locator("polyline").count() == 3
    refused = spawn([tmp_path, "--output", output], module="training.report", status=2)
    assert "is not a run folder" in refused.stderr


def history(results=(), **changes):
    healthy = {"loss": 1, "chance_loss": 4, "logit_scale": 20, "data_wait": 0.01, "bad_clips": 0}
    lines = [{"step": 100 * step, **healthy, **changes} for step in range(1, 9)]
    scores = [{"step": 100 * n, "a/num_samples": 50, **one} for n, one in enumerate(results, 1)]
    settings = {"warmup": 10, "global_batch_size": 8, "precision": "bf16"}
    return History(
        name="", command="", settings=settings, train=lines, results=scores, showcases={}
    )


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (history(results=[{"a/audio_likeness": 0.999}]), "looks collapsed"),
        (history(loss=3.99), "no better than chance"),
        (history(logit_scale=100), "upper limit"),
        (history(logit_scale=1), "lower limit"),
        (history(data_wait=0.5), "starved: 50%"),
        (history(bad_clips=20), "160 could not be read"),
        (history(skipped_steps=5), "40 steps were skipped"),
        (history(results=[{"a/num_bad": 3}]), "3 clips of a are left out"),
        (history(results=[{"a/loss": loss} for loss in (3, 2, 2.9)]), "lowest at step 200"),
    ],
)
def test_each_trouble_is_put_in_words(run, words):
    (text,) = findings(run)
    assert words in text and not findings(history())


@pytest.mark.parametrize(
    "settings",
    [
        {"cache_frozen": True, "freeze_audio": True},
        {"loss": "teacher-text"},
        {"loss": "infonce", "losses": [{"name": "teacher-text", "weight": 2}]},
    ],
)
def test_a_run_that_decodes_nothing_is_not_starved(settings):
    (run := history(data_wait=0.5)).settings.update(settings)
    assert not findings(run)


def test_a_real_collapse_is_seen(table, tmp_path):
    train(table, tmp_path, f"--examples --val-data {table} --lr 3")
    assert "looks collapsed" in (tmp_path / "report.html").read_text()


def test_a_report_that_cannot_be_written_does_not_end_training(
    table, tmp_path, monkeypatch, capsys
):
    def fail(*_):
        raise ValueError("it broke")

    for name in ("write_report", "showcase_of"):
        monkeypatch.setattr(f"training.reporting.reporter.{name}", fail)
    train(table, tmp_path, f"--examples --val-data {table}")
    assert capsys.readouterr().err.count("the work goes on: it broke") == 2
    assert len(records(tmp_path, "results")) == 2 and (tmp_path / "model").is_dir()


@pytest.mark.parametrize("values", [[0], [5, 5], [1e-9, 2e-9], [-3, 1e30], range(5000)])
def test_any_values_stay_within_their_chart(values):
    (line,) = lay_out_chart("", [Series("", [*enumerate(values)], 0)]).lines
    assert len(line.places) <= MAX_POINTS
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in line.places)
