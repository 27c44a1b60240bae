"""Work is shared between commands, and a result is always the one that empty caches give."""

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import open_clap
from open_clap import InputError, SearchIndex
from open_clap.io.cache import cache_folder
from tests.support.evaluations import read_csv
from tests.support.models import tiny_model
from tests.support.runs import column, flags, keywords, unfinish
from tests.support.sounds import tone, write_wav
from tests.support.sources import items, open_source, write_files
from training import Trainer
from training import train as loop
from training.cli.main import call

CLIPS = 12
FROZEN = "--freeze-audio --freeze-text --cache-frozen --cache-views 1 --time-masks 0 --mel-masks 0"


def command(line):
    name, *arguments = line.split()
    return call(name, arguments, f"open-clap {name}")


def write_clips(folder, base=200, seconds=0.5):
    """Clips of the same names and sizes, whatever their pitch."""
    Path(folder).mkdir(exist_ok=True)
    for n in range(CLIPS):
        write_wav(f"{folder}/{n}.wav", tone(base + 90 * n, seconds, 16000), 16000)
        Path(folder, f"{n}.txt").write_text(f"tone {n}")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, empty_caches):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    open_clap.save(tiny_model(), "model")
    write_clips("clips")


def frozen_run(output, data="clips", extra=""):
    call("train", flags(data, output, f"--pretrained model {FROZEN} {extra}"), "open-clap train")
    return column(Path(output), "loss")


def scores(output="scored.csv"):
    command(f"score clips --pretrained model --output {output}")
    return [float(row["clap_score"]) for row in read_csv(Path(output))]


def test_after_embed_no_command_runs_the_audio_tower_again(clips_run):
    assert command("embed clips --pretrained model --output a.npz")["num_cached"] == 0
    assert clips_run["clips"] == CLIPS
    shutil.copytree("clips", "copy")
    Path("clips/0.wav").chmod(0o600)
    for folder in ("clips", "copy"):
        assert command(f"search {folder} tone --pretrained model")["num_cached"] == CLIPS
        assert command(f"score {folder} --pretrained model --output s.csv")["num_cached"] == CLIPS
        quick = "--global-batch-size 4 --epochs 2 --workers 0 --report-to="
        data = f"--pretrained model --train-data {folder} --val-data {folder}"
        command(f"train --config finetune-frozen {data} {quick} --output {folder}-run")
        command(f"compare --pretrained model {folder}-run --val-data {folder} --workers 0")
    assert clips_run["clips"] == CLIPS


def test_a_run_that_was_killed_leaves_nothing_to_one_on_other_data(empty_caches, monkeypatch):
    write_clips("others", base=1500)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "train_step", lambda *_: 1 / 0)
        frozen_run("run")
    assert any(Path("run/frozen-outputs").rglob("*.safetensors"))
    found = frozen_run("run", "others")
    empty_caches()
    assert found == pytest.approx(frozen_run("clean", "others"), abs=1e-5)


def test_a_resume_is_not_misled_by_damaged_outputs():
    expected = frozen_run("run", extra="--save-every 3")
    unfinish(Path("run"), keep_step=3)
    for path in cache_folder("outputs").glob("[!.]*"):
        content = path.read_bytes()
        path.write_bytes(bytes(len(content) // 3) + content[len(content) // 3 :])
    assert frozen_run("run", extra="--save-every 3") == pytest.approx(expected, abs=1e-5)


def test_a_failure_is_not_stored(empty_caches):
    for n in range(3):
        Path(f"clips/{n}.wav").write_bytes(bytes(Path(f"clips/{n}.wav").stat().st_size))
    with pytest.raises(InputError, match="unusable"):
        frozen_run("run", extra="--max-bad-fraction 0")
    write_clips("clips")
    found = frozen_run("run", extra="--max-bad-fraction 0")
    empty_caches()
    assert found == pytest.approx(frozen_run("clean"), abs=1e-5)


def test_clips_that_are_rewritten_at_the_same_size_are_scored_anew(empty_caches):
    before = scores()
    write_clips("clips", base=1500)
    found = scores()
    empty_caches()
    assert found == pytest.approx(scores(), abs=2e-6) != pytest.approx(before, abs=1e-3)


@pytest.mark.parametrize(
    "edit", [("GAIN = 1", "GAIN = -1"), ("x * GAIN", "x.flip(1) * GAIN"), ("add=0", "add=1")]
)
def test_an_edit_to_a_towers_code_is_noticed(edit):
    code = """from open_clap.towers.spectrogram_transformer import SpectrogramTransformer
GAIN = 1
def scaled(x, add=0):
    return x * GAIN + add
class Mine(SpectrogramTransformer):
    def forward(self, audio):
        output = super().forward(audio)
        return output._replace(pooled=scaled(output.pooled))
"""
    Path("mine.py").write_text(code)
    open_clap.save(tiny_model(amodel="mine.py:Mine"), "own")
    search = "search clips tone --pretrained own --trust-code"
    first = command(search)
    Path("mine.py").write_text(f"# A comment changes nothing.\n{code}")
    assert command(search) == first | {"num_cached": CLIPS}
    Path("mine.py").write_text(code.replace(*edit))
    assert (edited := command(search))["num_cached"] == 0 and edited != first


def test_a_sound_in_memory_is_a_query():
    index, samples = SearchIndex(open_clap.load("model"), "clips"), tone(470, 0.5, 16000)
    for query in (Path("clips/3.wav").read_bytes(), samples, torch.from_numpy(samples)):
        assert index.search(query, 1, sample_rate=16000)[0].path == "clips/3.wav"


def test_distances_between_two_models_embeddings_are_refused():
    open_clap.save(tiny_model(), "other")
    command("embed clips --pretrained model --output a.npz")
    command("embed clips --pretrained model --output a.parquet")
    command("embed clips --pretrained other --output b.npz")
    assert command("distance a.npz a.parquet")["fad"] == pytest.approx(0, abs=1e-4)
    for sets in ("a.parquet b.npz", "a.npz clips --pretrained other"):
        with pytest.raises(InputError, match="from different models"):
            command(f"distance {sets}")


def test_a_data_sets_lengths_are_read_anew():
    def run(seconds):
        sounds = (tone(200 + 90 * n, seconds, 16000) for n in range(CLIPS))
        rows = [{"audio": one, "sample_rate": 16000, "caption": "a tone"} for one in sounds]
        given = {"freeze_audio": True, "cache_frozen": True, "time_masks": 0, "mel_masks": 0}
        Trainer(**keywords(rows, "run", max_steps=1, **given)).fit()

    with pytest.raises(InputError, match="cut the clips"):
        run(seconds=2)
    run(seconds=0.5)
    assert Path("run/model").is_dir()


def test_a_large_folder_or_table_is_read_again_once_its_files_change(monkeypatch):
    monkeypatch.setattr("training.data.sources.cache.MIN_CLIPS_KEPT", 2)
    Path("t.csv").write_text("audio,caption\nclips/0.wav,a\nclips/1.wav,b\nclips/2.wav,c\n")
    assert open_source("clips").annotations(0).captions == ["tone 0"]
    assert len(open_source("t.csv")) == 3
    Path("clips/0.txt").write_text("hum, 0")
    Path("clips/1.wav").unlink()
    assert open_source("clips").annotations(0).captions == ["hum, 0"]
    assert len(open_source("t.csv")) == 2


def test_a_second_job_leaves_the_table_that_the_first_has_mapped():
    mapped = open_source("clips").table.path
    inode = mapped.stat().st_ino
    assert open_source("clips").table.path == mapped and mapped.stat().st_ino == inode
    Path("clips/0.txt").write_text("another")
    assert open_source("clips").table.path != mapped and mapped.stat().st_ino == inode


def test_a_remote_file_is_fetched_again_unless_it_is_known_to_be_the_same(server):
    server.faults["/t.csv"] = ["untagged"] * 20
    for count in (5, 10):
        rows = "".join(f"clips/{n}.wav,tone\n" for n in range(count))
        Path("t.csv").write_text(f"audio,caption\n{rows}")
        assert len(open_source(f"{server.url}/t.csv")) == count
    Path("clips/0.wav").unlink()
    assert len(open_source(f"{server.url}/t.csv")) == 9
    Path("t.csv").unlink()
    with pytest.raises(InputError, match="404"):
        open_source(f"{server.url}/t.csv")


def test_a_remote_model_that_loses_its_prompt_has_none(server):
    write_files("model", {"training.json": json.dumps({"prompts": ["a {}"]})})
    assert open_clap.load(f"{server.url}/model/").notes.prompts == ("a {}",)
    Path("model/training.json").unlink()
    assert open_clap.load(f"{server.url}/model/").notes.prompts == ()


def test_urls_that_differ_only_in_what_looks_like_a_secret_are_two_files(server):
    rows = "".join(f"{server.url}/clips/0.wav?signal_id={n},tone\n" for n in range(4))
    Path("t.csv").write_text(f"audio,caption\n{rows}")
    assert len(open_source("t.csv")) == 4


def test_pruning_frees_what_no_job_uses_and_changes_no_result(server, tmp_path):
    Path("t.csv").write_text("audio,caption\nclips/0.wav,a\n")
    held = open_source(f"{server.url}/t.csv")
    expected = scores()
    gc.collect()
    assert command("cache")["caches"]["outputs"]["bytes"] > 0
    (mine := tmp_path / "given" / f"{'0' * 32}.wav").parent.mkdir()
    mine.write_text("the user's own")
    assert command("cache --prune")["caches"]["outputs"]["bytes"] == 0
    command("cache --prune --cache given --index-folder given")
    assert items(held)[0].audio.content() == Path("clips/0.wav").read_bytes() and mine.exists()
    np.testing.assert_array_equal(scores(), expected)
