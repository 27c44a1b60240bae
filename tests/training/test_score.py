"""`training.score` and `training.embed`, and selecting rows by a number."""

import csv
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow.parquet import read_table, write_table
from sklearn.metrics import roc_auc_score

import open_clap
from open_clap import InputError
from open_clap.audio.decode import read_audio
from open_clap.messages import as_typed, not_a_formula
from tests.support.evaluations import read_csv
from tests.support.evaluations import run as run_command
from tests.support.models import FUSED
from tests.support.ranks import halted_after_20_windows, spawn
from tests.support.sounds import tone, write_wav
from training.cli.main import main
from training.data.sources.catalog import Catalog
from training.data.sources.spec import Spec
from training.distributed.world import World
from training.jobs.copies import nearest
from training.settings.data import DataConfig

CAPTIONS = ["=1+1", "'=x", "-3.5", '@home, "é"', "＝SUM(A1)", "+ <script>a</script>", "'quoted'"]  # noqa: RUF001


@pytest.fixture(scope="module")
def model(model_folder):
    return open_clap.load(model_folder)


@pytest.fixture
def score(model_folder, tmp_path):
    def run(source, *extra, output="elsewhere/scored.csv", processes=None):
        given = [source, f"--pretrained={model_folder}", f"--output={tmp_path / output}", *extra]
        return run_command("score", given, processes), tmp_path / output

    return run


def opened(location):
    source = Catalog.create(DataConfig()).open(Spec.parse(str(location)))
    return [source.item(clip) for clip in range(len(source))]


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_each_pair_gets_its_cosine_and_keeps_its_place_and_cells(table, model, score, suffix):
    rows = [[f"{n % 5}.wav", text, f"-{n}", "=note"] for n, text in enumerate(CAPTIONS)]
    header = ["file_name", "caption", "level", "note"]
    source = write_rows(table.with_name(f"odd-{suffix}.csv"), [header, *rows])
    result, output = score(source, output=f"elsewhere/scored.{suffix}")
    found = read_csv(output) if suffix == "csv" else read_table(output).to_pylist()
    files = [table.parent / row[0] for row in rows]
    texts = CAPTIONS
    expected = (model.embed_audio(files) * model.embed_text(texts)).sum(1)
    assert [float(row["clap_score"]) for row in found] == pytest.approx(expected, abs=1e-5)
    assert open_clap.clap_score(model, files, texts).tolist() == pytest.approx(expected, abs=1e-6)
    assert [[as_typed(row[name]) for name in header[::2]] for row in found] == [
        r[::2] for r in rows
    ]
    assert (result["num_samples"], result["num_pairs"]) == (5, 7)
    assert result["quantiles"]["50%"] == pytest.approx(expected.median().item(), abs=1e-5)
    if suffix == "csv":
        cells = [row[name] for row in found for name in ("caption", "note")]
        assert [cell for cell in cells if cell[0] in "=+-@＝"] == ["-3.5"]  # noqa: RUF001
    assert [(x.audio.file, x.annotations) for x in opened(output)] == [
        (x.audio.file, x.annotations) for x in opened(source)
    ]
    limit = sorted(float(row["clap_score"]) for row in found)[4]
    kept = opened(f"{output}::where=clap_score>={limit}")
    assert sum(len(item.annotations.captions) for item in kept) == 3
    page = output.with_suffix(".html").read_text()
    assert page.count("<audio") == 7 and "<script>" not in page and "&lt;script&gt;" in page
    assert sorted(path.name for path in output.parent.iterdir()) == sorted(
        [output.name, "scored.html"]
    )


@pytest.mark.parametrize("text", [*CAPTIONS, "''-a", "'", "a=b", " =x", "'-3"])
def test_an_escaped_cell_reads_back(text):
    assert as_typed(not_a_formula(text)) == text


def _shard(folder, table, mode):
    with tarfile.open(path := folder / f"a.tar{'.gz' * bool(mode)}", f"w{mode}") as shard:
        for n in range(4):
            shard.add(table.parent / f"{n}.wav", f"x/{n}.wav")
            (member := tarfile.TarInfo(f"x/{n}.txt")).size = 7
            shard.addfile(member, io.BytesIO(f"a{n}\nb{n} c".encode()))
    return path


def _embedded(folder, table):
    cells = [{"bytes": (table.parent / f"{n}.wav").read_bytes(), "path": None} for n in range(4)]
    columns = {"audio": cells, "caption": [*"abcd"], "year": [1999, None, 2001, 2002]}
    write_table(pa.table(columns), path := folder / "in.parquet")
    return path


def _stretches(folder, table):
    rows = [[table.parent / "0.wav", "hum", at, 0.1] for at in (0, 0.05, 0.1)]
    return write_rows(folder / "t.csv", [["audio_filepath", "text", "offset", "duration"], *rows])


def _already_cut(folder, table):
    rows = [[table.parent / f"{n}.wav", 50, 54, "dog_bark"] for n in range(3)]
    return write_rows(folder / "t.csv", [["slice_file_name", "start", "end", "class"], *rows])


def _five_captions(folder, table):
    rows = [[table.parent / f"{n}.wav", f"a{n}", "b", "x,y"] for n in range(3)]
    return write_rows(folder / "t.csv", [["file_name", "caption_1", "caption_2", "labels"], *rows])


@pytest.mark.parametrize(
    "write",
    [
        *(_embedded, _stretches, _already_cut, _five_captions),
        lambda *given: _shard(*given, ""),
        lambda *given: _shard(*given, ":gz"),
    ],
)
def test_the_output_has_the_same_pairs_when_the_cache_is_gone(table, model, score, tmp_path, write):
    source = write(tmp_path, table)
    _, output = score(source, f"--index-folder={tmp_path / 'index'}", output="o/scored.parquet")
    (tmp_path / "index").rename(tmp_path / "gone")
    for before, after in zip(opened(source), opened(output), strict=True):
        assert np.array_equal(*(read_audio(one.audio, 16000) for one in (before, after)))
        assert after.annotations.captions == before.annotations.texts(())
        assert after.annotations.labels == before.annotations.labels
    if write is _embedded:
        assert read_table(output)["year"].to_pylist() == [1999, None, 2001, 2002]


def test_stored_log_mels_score_like_their_audio(table, model_folder, score, tmp_path):
    short = write_rows(
        tmp_path / "t.csv",
        [["audio", "caption", "start", "end"]]
        + [[table.parent / f"{n}.wav", "a hum", 0, 0.2] for n in range(3)],
    )
    run_command(
        "pack", [short, "--features", f"--pretrained={model_folder}", f"--output={tmp_path}/p"]
    )
    first, second = (read_csv(score(one)[1]) for one in (short, tmp_path / "p"))
    for one, other in zip(first, second, strict=True):
        assert float(one["clap_score"]) == pytest.approx(float(other["clap_score"]), abs=2e-3)
    assert opened(tmp_path / "elsewhere/scored.csv")[0].suffix == ".npy"


def test_a_killed_job_resumes_on_other_ranks_with_the_same_result(
    model_folder, score, tmp_path, empty_caches
):
    expected = [row["clap_score"] for row in read_csv(score("synthetic:test")[1])]
    empty_caches()
    given = ["synthetic:test", f"--pretrained={model_folder}", f"--output={tmp_path}/o.csv"]
    with (
        halted_after_20_windows("training.score", [*given, "--device=cpu"]),
        pytest.raises(InputError, match="another job is writing"),
    ):
        score("synthetic:test", output="o.csv")
    assert not (tmp_path / "o.csv").exists()
    resumed = spawn([*given, "--device=cpu"], 2, "training.score")
    assert json.loads(resumed.stdout)["num_cached"] == 10, "each of these files has two windows"
    found = [float(row["clap_score"]) for row in read_csv(tmp_path / "o.csv")]
    assert found == pytest.approx([*map(float, expected)], abs=2e-6)
    assert len(opened(tmp_path / "o.csv")) == 240 and not (tmp_path / ".o.csv.blocks").exists()


def test_a_bad_clip_is_left_out_and_no_table_is_overwritten(table, score, tmp_path):
    (tmp_path / "bad.wav").write_text("no audio")
    rows = [
        ["audio", "caption"],
        ["bad.wav", "a"],
        [table.parent / "0.wav", "b"],
        ["gone.wav", "c"],
    ]
    result, output = score(source := write_rows(tmp_path / "t.csv", rows))
    assert (result["num_pairs"], result["num_bad"]) == (1, 2)
    for given, target, message in [
        (output, output, "source itself"),
        (output, source, "is not a table of CLAP scores"),
    ]:
        with pytest.raises(InputError, match=message):
            score(given, output=target)
    assert [*read_csv(score(output, output="again.csv")[1])[0]] == [
        "audio",
        "caption",
        "clap_score",
    ]


@pytest.mark.parametrize(
    ("condition", "kept"),
    [("x>0.2", "cd"), ("x>=0.2", "bcd"), ("x < 0.2", "a"), ("x<=-1e-1", "a"), ("x>9", "d")],
)
def test_rows_are_selected_by_a_number(table, tmp_path, condition, kept):
    cells = zip("abcdef", ["-0.5", "0,2", " 9 ", "1e1", "", "NA"], strict=True)
    rows = [[table.parent / f"{n}.wav", *two] for n, two in enumerate(cells)]
    path = write_rows(tmp_path / "t.csv", [["audio", "caption", "X"], *rows])
    assert "".join(x.annotations.captions[0] for x in opened(f"{path}::where={condition}")) == kept


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("caption>1", r"line 2: 'take 0 of a low hum' is not a number"),
        ("caption>__import__('os')", "is not a number"),
        ("caption>", "select rows by"),
        ("clap_score>0", "has no column 'clap_score'"),
    ],
)
def test_a_bad_comparison_is_named(table, condition, message):
    with pytest.raises(InputError, match=message):
        opened(f"{table}::where={condition}")


def test_the_nearest_clips_are_those_of_the_whole_matrix(monkeypatch):
    monkeypatch.setattr("training.jobs.copies.AT_ONCE", 7)
    rows, world = (
        torch.nn.functional.normalize(torch.randn(50, 3)),
        World(device=torch.device("cpu")),
    )
    for others, cosines in [(None, (rows @ rows.T).tril(-1)), (-rows[:20], rows @ -rows[:20].T)]:
        expected = {n: int(row.argmax()) for n, row in enumerate(cosines) if row.max() >= 0.9}
        found = nearest(rows.numpy(), others if others is None else others.numpy(), 0.9, world)
        assert found == expected and 10 < len(found) < 50


def test_published_weights_find_swapped_captions_and_copies(recordings, published, tmp_path):
    published(FUSED)
    rows = read_csv(recordings / "esc10/test.csv")
    labels = sorted({row["label"] for row in rows})
    rows = [row for label in labels for row in [one for one in rows if one["label"] == label][:3]]
    lines = [["audio", "label", "swapped"]]
    for n, row in enumerate(rows):
        label = labels[(labels.index(row["label"]) + 3 * (n % 3 == 0)) % 10]
        lines.append([recordings / "esc10" / row["audio"], label, int(n % 3 == 0)])
    for name, line in {"copy": lines[2], "leak": lines[5]}.items():
        write_wav(tmp_path / f"{name}.wav", 0.8 * read_audio(line[0], 48000), 48000)
    write_rows(tmp_path / "t.csv", [*lines, ["copy.wav", *lines[2][1:]]])
    write_rows(tmp_path / "test.csv", [["audio", "label"], ["leak.wav", "a"]])
    given = [tmp_path / "t.csv", f"--pretrained={FUSED}", f"--output={tmp_path}/o.csv"]
    result = run_command("score", [*given, "--duplicates", f"--val-data={tmp_path}/test.csv"])
    found = read_csv(tmp_path / "o.csv")
    truth, scores = ([float(row[name]) for row in found] for name in ("swapped", "clap_score"))
    assert 1 - roc_auc_score(truth, scores) >= 0.97
    assert found[-1]["duplicate_of"] == str(lines[2][0])
    assert found[4]["test_duplicate_of"] == str(tmp_path / "leak.wav")
    kept = opened(f"{tmp_path}/o.csv::where=duplicate_of=::where=test_duplicate_of=")
    assert len(kept) == 31 - result["num_duplicates"] - result["num_test_duplicates"] >= 27


def test_embed_takes_tables_shards_and_text(table, model, model_folder, tmp_path):
    common, files = ["--pretrained", str(model_folder)], [*table.parent.glob("[0-3].wav")]
    write_wav(tmp_path / "long.wav", tone(300, 3.3, 16000), 16000)
    rows = [["audio", "caption"], ["long.wav", "a"], [files[0], "b"]]
    given = [write_rows(tmp_path / "t.csv", rows), *common, f"--output={tmp_path}/t.parquet"]
    assert json.loads(spawn(["embed", *given], module="open_clap").stdout)["num_embeddings"] == 2
    found = read_table(tmp_path / "t.parquet").to_pydict()
    torch.testing.assert_close(torch.tensor(found["embedding"]), model.embed_audio(found["path"]))

    given = [_shard(tmp_path, table, ""), *common, f"--output={tmp_path}/e.npz"]
    run_command("embed", given, 2)
    with np.load(tmp_path / "e.npz") as found:
        torch.testing.assert_close(
            torch.tensor(found["embeddings"]), model.embed_audio(sorted(files))
        )
        assert found["paths"][1] == f"{tmp_path}/a.tar#x/1.wav"
    run_command("embed", [*given, "--captions"])
    texts = np.load(tmp_path / "e.npz")["texts"].tolist()
    assert texts[:3] == ["a0", "b0 c", "a1"]
    expected = torch.tensor(np.load(tmp_path / "e.npz")["embeddings"])

    (tmp_path / "texts.txt").write_text("\r\n".join(texts[1:]) + "\r\n\r\n", encoding="utf-16")
    main(["embed", f"{tmp_path}/texts.txt", *common, given[-1], "--text", texts[0]])
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "e.npz")["embeddings"]), expected)
    torch.testing.assert_close(expected, model.embed_text(texts))
