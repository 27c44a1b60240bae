"""`open-clap index`, queries of its library, and marks."""

import gzip
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow.parquet import write_table

import open_clap
from open_clap import InputError, Library
from open_clap.audio.decode import read_audio
from open_clap.io.cache import cache_folder
from tests.support.evaluations import read_csv
from tests.support.models import tiny_model
from tests.support.ranks import halted_after_20_windows, spawn
from tests.support.runs import snapshot, train
from tests.support.sounds import tone, write_sounds, write_wav
from tests.support.sources import write_tar
from training.cli.main import call
from training.data.sources.catalog import Catalog
from training.data.sources.spec import Spec
from training.settings.data import DataConfig

RATE = 16000


@pytest.fixture(scope="module")
def model(model_folder):
    return open_clap.load(model_folder)


@pytest.fixture
def sounds(tmp_path, monkeypatch):
    """A folder of six clips of under a second, and `long.wav`, whose three seconds differ."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "sounds").mkdir()
    for number in range(6):
        write_wav(folder / f"{number}.wav", tone(300 + 500 * number, 0.9, RATE), RATE)
    parts = [tone(hertz, 1, RATE) for hertz in (150, 5000, 7000)]
    write_wav(folder / "long.wav", np.concatenate(parts), RATE)
    return folder


@pytest.fixture
def index(model_folder):
    def run(source="sounds", model=model_folder, output="library"):
        # A file that has only just been written is not known by its stamp.
        time.sleep(0.03)
        given = [str(source), f"--pretrained={model}", f"--output={output}", "--device=cpu"]
        return call("index", given, "open-clap index")

    return run


def search(*arguments):
    return call("search", [*map(str, arguments), "--device=cpu"], "open-clap search")


def names(hits):
    return [Path(hit["path"] if isinstance(hit, dict) else hit.path).stem for hit in hits]


@pytest.mark.parametrize("changes", [{}, {"clap_mlploss": True}])
def test_scores_are_those_of_the_best_window_and_need_no_audio(sounds, index, changes):
    open_clap.save(model := tiny_model(**changes).eval(), "model")
    windows = {path.stem: model.embed_windows(path).embeddings for path in sounds.iterdir()}
    example = shutil.copy(sounds / "2.wav", "example.wav")
    assert index(model="model")["num_windows"] == 9
    shutil.rmtree(sounds)
    Path("queries.txt").write_text(f"a hum\n{example}\n")
    answers = search("library", "--queries=queries.txt", "--top=99")["queries"]
    assert answers[0]["results"][0]["key"] == search("library", "a hum")["results"][0]["key"]
    for answer, scores_of in zip(
        answers,
        [
            lambda rows: model.similarities(rows, model.embed_text("a hum")).detach(),
            lambda rows: rows @ model.embed_audio(example).T,
        ],
        strict=True,
    ):
        hits, expected = answer["results"], {x: scores_of(rows) for x, rows in windows.items()}
        scores = [hit["score"] for hit in hits]
        assert len(hits) == 7 and scores == sorted(scores, reverse=True)
        assert scores == pytest.approx([expected[x].max().item() for x in names(hits)], abs=1e-3)
        long = hits[names(hits).index("long")]
        assert long["onset"] == long["offset"] - 1 == expected["long"].argmax()
    moments = search("library", "a hum", "--moments", "--top=99")["results"]
    assert sorted(hit["onset"] for hit in moments) == [0] * 7 + [1, 2]


def test_a_prompt_is_filled_with_the_query(sounds, index):
    index()
    plain = search("library", "Hear a hum.")["results"]
    prompted = search("library", "a hum", "--prompt=Hear {}.")["results"]
    assert [x["score"] for x in prompted] == pytest.approx([x["score"] for x in plain], abs=1e-6)


def test_an_update_embeds_only_what_changed_and_leaves_readers_alone(
    sounds, index, clips_run, empty_caches
):
    index()
    before = (reader := Library("library")).search("a hum", 99)
    empty_caches()
    clips_run.clear()
    (sounds / "0.wav").unlink()
    (sounds / "bad.wav").write_text("no audio")
    for name, hertz in (("1", 4000), ("new", 6000)):
        write_wav(sounds / f"{name}.wav", tone(hertz, 0.9, RATE), RATE)
    result = index()
    assert [result[f"num_{x}"] for x in ("files", "cached", "removed")] == [7, 5, 1]
    assert clips_run["clips"] == 2 and "bad.wav" in result["skipped"][0]
    assert reader.search("a hum", 99) == before and len([*Path("library").glob("[!.]*")]) == 3
    index(output="afresh")
    assert np.allclose(Library("library").vectors, Library("afresh").vectors, atol=1e-3)
    with pytest.raises(InputError, match="may have been updated"):
        Library("library").mark(before[0], "hum")


def test_an_unchanged_library_is_left_without_importing_torch(sounds, index, model_folder):
    (sounds / "bad.wav").write_text("no audio")
    result, before = index(), snapshot(Path("library"))
    code = (
        "import sys; from training.cli.main import main; main(); assert 'torch' not in sys.modules"
    )
    given = ["sounds", f"--pretrained={model_folder}", "--output=library", "--device=cpu"]
    printed = subprocess.check_output([sys.executable, "-c", code, "index", *given])
    assert json.loads(printed) == result | {"num_cached": 7}
    assert snapshot(Path("library")) == before


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("sounds", lambda: shutil.copy("sounds/0.wav", "sounds/deep/a.wav")),
        ("sounds", lambda: Path("sounds/0.txt").write_text("a hum")),
        ("sounds", lambda: (shutil.rmtree("model"), open_clap.save(tiny_model(), "model"))),
        ("sounds", lambda: next(Path("library").glob("vectors*")).write_bytes(b"")),
        ("sounds/t.csv", lambda: shutil.copy("sounds/5.wav", "sounds/0.wav")),
        ("sounds/t.csv", lambda: Path("sounds/t.csv").write_text("audio\n1.wav\n")),
        ("sounds/*.csv", lambda: Path("sounds/u.csv").write_text("audio\n1.wav\n")),
    ],
)
def test_every_kind_of_change_is_noticed(sounds, index, model_folder, source, change):
    shutil.copytree(model_folder, "model")
    (sounds / "deep").mkdir()
    (sounds / "t.csv").write_text("audio\n0.wav\n")
    index(source, "model")
    change()
    index(source, "model")
    index(source, "model", "afresh")
    one, other = Library("library"), Library("afresh")
    assert one.clips == other.clips and np.allclose(one.vectors, other.vectors, atol=1e-3)


def test_a_library_within_its_source_is_no_part_of_that(sounds, index):
    index(output="sounds/library")
    (library := Library("sounds/library")).mark(library.hit(0), "hum")
    (sounds / "1.wav").unlink()
    result = index(output="sounds/library")
    assert (result["num_files"], result["skipped"]) == (6, [])


def test_stored_log_mels_are_found_like_their_audio(sounds, index, model_folder):
    Path("t.csv").write_text("audio,label\nsounds/3.wav,a\nsounds/long.wav,b\n")
    given = ["t.csv", "--features", f"--pretrained={model_folder}", "--output=packed"]
    call("pack", [*given, "--workers=0"], "open-clap pack")
    index("packed")
    (hit,) = Library("library").search("sounds/3.wav", 1)
    assert hit.columns["label"] == "a" and hit.score > 0.99 and hit.path.endswith(".npy")


def test_conditions_select_as_they_do_in_training(sounds, index):
    rows = [
        f'{n}.wav,"{x}",{"North" if n < 2 else "south"},{n or ""}' for n, x in enumerate("aabb")
    ]
    rows.append('4.wav,"a,b",,4.5')
    (sounds / "t.csv").write_text("\n".join(["audio,labels,Site,depth", *rows]))
    index("sounds/t.csv")
    for conditions, expected in {
        "site=north": "01",
        "site=": "4",
        "site!=north depth<4": "23",
        "label=b": "234",
        "label!=b": "01",
        "site=west": "",
    }.items():
        hits = search("library", "x", *(f"--where={one}" for one in conditions.split()))["results"]
        assert "".join(sorted(names(hits))) == expected, conditions
    (hit,) = Library("library").search("x", where={"depth": [2, 9], "site": str.islower})
    assert hit.columns == {"id": "2", "label": "b", "labels": "b", "site": "south", "depth": "2"}


def _shard(name):
    members = [(f"{n}.wav", Path(f"sounds/{n}.wav").read_bytes()) for n in (0, 1, "long")]
    write_tar(Path("plain.tar"), members)
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(Path("plain.tar").read_bytes()))
    return name


def _parquet():
    cells = [{"bytes": Path(f"sounds/{n}.wav").read_bytes(), "path": None} for n in (0, "long")]
    write_table(pa.table({"audio": cells, "tags": [["a"], []], "x": [{"y": 1}, None]}), "t.parquet")
    return "t.parquet"


def _stretches():
    write_wav("two.wav", np.stack([tone(400, 3, RATE), tone(900, 3, RATE)], 1), RATE)
    rows = ["two.wav,0,0.5,0", "two.wav,0,0.5,1", "two.wav,0.25,0.75,1", "sounds/long.wav,1,3,0"]
    Path("t.csv").write_text("\n".join(["audio,start,end,channel", *rows]))
    return "t.csv"


@pytest.mark.parametrize(
    "write",
    [
        lambda: "sounds",
        lambda: _shard("plain.tar"),
        lambda: _shard("a.tar.gz"),
        _parquet,
        _stretches,
    ],
)
def test_marks_are_a_source_of_the_very_windows_that_were_found(
    sounds, index, model, write, empty_caches
):
    index(source := write())
    library = Library("library")
    labels = {hit.key: f"=clip, {hit.key}" for hit in library.search("x", 99, moments=True)}
    for hit in library.search("x", 99, moments=True):
        library.mark(hit, labels[hit.key])
    shutil.rmtree(cache_folder("index"))
    marks = Catalog.create(DataConfig()).open(Spec.parse("library/marks.csv"))
    assert len(marks) == len(library.vectors) and not marks.omissions.dropped
    for number, (key, label) in enumerate(labels.items()):
        item, window = marks.item(number), library.window_of(key)
        heard = model.embed_audio([read_audio(item.audio, RATE)], sample_rate=RATE)
        assert [*item.annotations.labels] == [label]
        assert np.allclose(heard[0], library.vectors[window], atol=1e-3)
    empty_caches()
    shutil.move("library", "moved")
    index(source, output="moved")
    for key, label in labels.items():
        assert Library("moved").marks(label) == {library.window_of(key): True}


def test_marks_rerank_and_are_trained_on(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    index(write_sounds(tmp_path / "sounds", 48))
    library, wanted = Library("library"), "middle_tone"

    def share(hits):
        return np.mean([hit.columns["label"] == wanted for hit in hits])

    before = library.search("x", 48)
    for hit in before[::4]:
        library.mark(hit, "tone", hit.columns["label"] == wanted)
    after = Library("library").search("x", 48, label="tone")
    assert share(after[:8]) == 1 > share(before[:8])
    doubtful = library.search("x", 5, label="tone", doubtful=True)
    assert {hit.key for hit in doubtful}.isdisjoint(hit.key for hit in before[::4])
    doubts = [abs(hit.score - 0.5) for hit in doubtful]
    assert doubts == sorted(doubts) and doubts[0] < abs(after[0].score - 0.5)
    rows = read_csv(Path("library/marks.csv"))
    assert {(row["label"], row["wrong_for"]) for row in rows} == {
        ("tone", ""),
        ("something else", "tone"),
    }
    train("library/marks.csv", "run", "--max-steps 1")
    index("sounds/sounds.csv", "run")
    assert len(Library("library").marks("tone")) == 12


def test_a_mark_replaces_the_last_one_and_keeps_a_persons_edits(sounds, index):
    index()
    library, path = Library("library"), Path("library/marks.csv")
    first, second = library.search("x", 2)
    library.mark(first, "hmu")
    header, row = path.read_text(encoding="utf-8-sig").splitlines()
    path.write_text(f"{header},note\n{row.replace('hmu', 'hum')},mine\n")
    for right in (True, False):
        library.mark(second, " hum ", right)
    library.mark(second, "buzz")
    assert [(row["label"], row["wrong_for"], row["note"]) for row in read_csv(path)] == [
        ("hum", "", "mine"),
        ("buzz", "hum", ""),
        ("buzz", "", ""),
    ]
    library.mark(second, "hum", None)
    assert library.marks("hum") == {library.window_of(first.key): True}
    path.write_text(damaged := path.read_text().replace(",", ";"))
    with pytest.raises(InputError, match="is not a table of marks"):
        library.mark(second, "hum")
    assert path.read_text() == damaged


def test_mistakes_are_refused(sounds, index, model_folder, model):
    index()
    open_clap.save(tiny_model(), "other")
    before = snapshot(sounds)
    for action, message in [
        (lambda: index(output="sounds"), "exists and is no library"),
        (lambda: search("library", "x", "--pretrained=other"), "made by other weights"),
        (lambda: search("library", "x", "--where=site=a"), "has no column 'site'"),
        (lambda: search("library", "x", "--where=id>1"), "'long' is not a number"),
        (lambda: search("library", "x", "--label=dog"), "has a mark for 'dog'"),
        (lambda: search("library", "x", "--truncate-dim=4"), "is for a folder"),
        (lambda: search("sounds", "x"), "give --pretrained"),
        (lambda: search("sounds", "x", "--where=a=b"), "is for a library"),
        (lambda: Library("sounds"), "is no library"),
    ]:
        with pytest.raises(InputError, match=message):
            action()
    assert snapshot(sounds) == before


def test_another_text_side_may_query_it(sounds, index, model_folder):
    index()
    with torch.no_grad():
        for weights in (other := open_clap.load(model_folder)).text_projection[-1].parameters():
            weights.neg_()
    own, opposite = (Library("library", x).search("a", 9, moments=True) for x in (None, other))
    assert [hit.score for hit in own] == pytest.approx([-x.score for x in opposite[::-1]], abs=1e-6)


def test_a_killed_update_leaves_the_library_and_goes_on_with_other_ranks(
    sounds, index, model_folder, empty_caches
):
    index("synthetic:test", output="expected")
    index()
    empty_caches()
    given = ["synthetic:test", f"--pretrained={model_folder}", "--output=library", "--device=cpu"]
    with (
        halted_after_20_windows("training.index", given),
        pytest.raises(InputError, match="another job is writing"),
    ):
        index("synthetic:test")
    assert len(Library("library").search("x", 99)) == 7
    assert json.loads(spawn(given, 2, "training.index").stdout)["num_cached"] == 10
    one, other = Library("library"), Library("expected")
    assert one.clips == other.clips and np.allclose(one.vectors, other.vectors, atol=1e-3)
