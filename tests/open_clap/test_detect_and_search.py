"""`open-clap detect` and `search --moments`, with a model that has learned to find tones."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import open_clap
from open_clap import Event, SearchIndex
from open_clap.audio.recording import Recording
from tests.support.events import RATE, with_tones
from tests.support.models import tiny_model
from tests.support.sounds import write_wav
from tests.support.sources import catalog, items
from training.cli.main import main
from training.data.source import Needs
from training.data.sources.spec import Spec

TRUTH = {
    "field/=a.wav": [(1, 1.6, "low_hum"), (3, 3.5, "high_whistle")],
    "field/far/long.wav": [(61.3, 61.9, "middle_tone")],
    "field/quiet.wav": [],
}
LABELS = ["--labels", "low_hum", "middle_tone", "high_whistle"]


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    for name, events in TRUTH.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_wav(folder / name, with_tones(70 if "long" in name else 4, events), RATE)
    return folder


@pytest.fixture
def run(field, tone_finder, tmp_path, monkeypatch, capsys):
    shutil.copytree(field / "field", tmp_path / "field")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def command(name, *arguments, model=tone_finder):
        main([name, "--pretrained", str(model), "--batch-size=32", *arguments])
        return json.loads(capsys.readouterr().out)

    return command


def events_in(location, *flags):
    source = catalog(*flags).open(Spec.parse(location), needs=Needs(events=True))
    return {Path(item.audio.file).name: item.annotations.events for item in items(source)}


def test_detect_finds_the_tones_and_writes_what_reads_back(run):
    Path("field/broken.mp3").write_text("not audio")
    files = "--output out/events.tsv --plot out/timeline.png --audacity tracks"
    result = run("detect", "field", *LABELS, *files.split())
    assert (result["method"], result["skipped"]) == ("frame head", ["field/broken.mp3"])
    expected = [(path, *event) for path, some in TRUTH.items() for event in some]
    assert [
        (one["path"], one["onset"], one["offset"], one["label"]) for one in result["events"]
    ] == [
        (path, pytest.approx(onset, abs=0.15), pytest.approx(offset, abs=0.15), label)
        for path, onset, offset, label in expected
    ]
    found = {
        Path(path).name: [
            Event(e["onset"], e["offset"], e["label"])
            for e in result["events"]
            if e["path"] == path
        ]
        for path in TRUTH
    }
    assert events_in("out/events.tsv") == found == events_in("tracks", "--audio-root=field")
    assert Path("tracks/far/long.txt").read_text().endswith("00000\tmiddle_tone\n")
    assert Image.open("out/timeline.png").width > 1000


def test_users_text_stays_text(run, monkeypatch):
    monkeypatch.chdir("field")
    labels = ["--labels", "=1+1", "$\\frac{$ 雨\tb", "--threshold=0"]
    run("detect", "=a.wav", *labels, "--output=events.csv", "--plot=timeline.svg")
    rows = [line.split(",") for line in Path("events.csv").read_text().splitlines()[1:]]
    assert [(row[0], row[3]) for row in rows] == [
        ("./=a.wav", "$\\frac{$ 雨 b"),
        ("./=a.wav", "'=1+1"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("detect field --labels a --output field/quiet.wav", "ends in .tsv or .csv"),
        ("detect field --labels a --plot a.txt", "ends in .png or"),
        ("detect field --labels a --audacity field", "is not an empty folder"),
        ("detect field --labels a --threshold 2", "below 1"),
        ("search field field/quiet.wav --moments", "by a description"),
        ("search field a --prompt {}", "is for --moments"),
    ],
)
def test_mistakes_get_a_message(run, arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments.split())
    assert message in capsys.readouterr().err


def test_a_second_query_decodes_nothing_until_a_file_changes(run, tone_finder, monkeypatch):
    first = run("search", "field", "middle_tone", "--moments", "--top=3")
    best = first["results"][0]
    assert (best["path"], len(first["results"]), first["num_cached"]) == (
        "field/far/long.wav",
        3,
        0,
    )
    assert (best["onset"], best["offset"]) == pytest.approx((61.3, 61.9), abs=0.15)
    model = open_clap.load(tone_finder)
    assert best["score"] == pytest.approx(
        model.detect(best["path"], "middle_tone")[0].score, abs=2e-3
    )

    index = SearchIndex(model, "field")
    with monkeypatch.context() as patch:
        patch.delattr(Recording, "open")
        assert [hit._asdict() for hit in index.moments("middle_tone", 3)] == first["results"]
        assert index.moments("low_hum")[0][:2] == ("field/=a.wav", pytest.approx(1, abs=0.15))
    write_wav("field/far/long.wav", with_tones(3, [(2, 2.6, "middle_tone")]), RATE)
    assert index.moments("middle_tone")[0].onset == pytest.approx(2, abs=0.15)
    assert (index.num_files, index.num_cached) == (3, 2)
    assert index.search(Path("field/quiet.wav"), 1) == [("field/quiet.wav", pytest.approx(1))]


def test_an_interrupted_file_is_not_taken_for_whole(run, tone_finder, monkeypatch):
    model = open_clap.load(tone_finder)
    expected = SearchIndex(model, "field/far", cache="other").moments("middle_tone")
    real, calls = model.encode_frames, iter(range(15))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            model,
            "encode_frames",
            lambda *given: real(*given) if next(calls, None) is not None else 1 / 0,
        )
        SearchIndex(model, "field/far").moments("middle_tone")
    assert SearchIndex(model, "field/far").moments("middle_tone") == expected


def test_a_model_with_no_head_says_how_it_answers(run, caplog):
    open_clap.save(tiny_model(), "plain")
    for command in (
        ["detect", "field/=a.wav", *LABELS],
        ["search", "field/=a.wav", "a", "--moments"],
    ):
        assert run(*command, model="plain")["method"] == "sliding windows"
    assert caplog.text.count("no frame head") == 2
