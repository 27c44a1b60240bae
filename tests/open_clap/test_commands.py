import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import open_clap
from tests.support.models import tiny_model
from tests.support.sounds import tone, write_wav
from training.cli.main import main

OPEN_CLAP = Path(sys.executable).with_name("open-clap")


@pytest.fixture
def model(tmp_path, table, monkeypatch):
    """A saved model, in a working folder that also has `clips/`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "clips" / "more").mkdir(parents=True)
    for index, name in enumerate(["a.wav", "b é.WAV", "more/c.wav", "._a.wav", "notes.txt"]):
        shutil.copy(table.parent / f"{index}.wav", tmp_path / "clips" / name)
    open_clap.save(model := tiny_model(), "model")
    return model


PATHS = ["clips/a.wav", "clips/b é.WAV", "clips/more/c.wav"]


@pytest.fixture
def run(capsys):
    def command(name, *arguments):
        main([name, "--pretrained", "model", *arguments])
        return json.loads(capsys.readouterr().out)

    return command


def test_folders_are_searched_through_links_as_in_training(model, run):
    Path("links").mkdir()
    Path("links/more").symlink_to("../clips/more")
    Path("links/loop").symlink_to(".")
    results = run("classify", "links", "--labels", "a")["results"]
    assert [result["path"] for result in results] == ["links/more/c.wav"]


def test_embed_writes_the_good_files_and_names_the_bad(model):
    Path("clips/broken.mp3").write_text("not audio")
    command = [OPEN_CLAP, "embed", "--pretrained", "model", "clips", "--output", "new/out.npz"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["skipped"] == ["clips/broken.mp3"]
    assert "\nwarning: skipped clips/broken.mp3" in result.stderr
    written = np.load("new/out.npz")
    assert written["paths"].tolist() == PATHS
    np.testing.assert_allclose(written["embeddings"], model.embed_audio(PATHS), atol=1e-5)


@pytest.mark.parametrize("skipped", [[], ["clips/notes.txt", "clips/list.csv", "clips/old.tar"]])
def test_tables_and_archives_among_audio_files_do_not_take_their_place(model, run, skipped):
    for name in ("notes.txt", "list.csv", "old.tar"):
        Path("clips", name).write_text("not audio")
    assert run("embed", "clips", *skipped, "--output", "out.npz")["skipped"] == skipped
    assert np.load("out.npz")["paths"].tolist() == PATHS


def test_embed_over_time(model, run):
    write_wav(Path("long.wav"), tone(440, 1.2, 8000), 8000)
    run("embed", "long.wav", "long.wav", "--output", "out.npz", "--window", "0.5", "--hop", "0.4")
    written = np.load("out.npz")
    assert written["starts"].tolist() == [0, 0.4, 0.8] * 2 and len(written["paths"]) == 6
    expected = model.embed_windows("long.wav", window_seconds=0.5, hop_seconds=0.4).embeddings
    np.testing.assert_allclose(written["embeddings"][3:], expected, atol=1e-5)


def test_classify(model, run):
    results = run("classify", *PATHS, "--labels", "hum", "a dog", "--prompt", "{}!")["results"]
    expected = model.classify(PATHS, ["hum", "a dog"], prompt="{}!")
    for result, path, scores in zip(results, PATHS, expected, strict=True):
        assert result["scores"] == pytest.approx(scores, abs=1e-5)
        assert (result["path"], result["label"]) == (path, max(scores, key=scores.get))


def test_search_embeds_only_what_is_new_to_this_model(model, run):
    first = run("search", "clips", "a low hum", "--top", "2")
    scores = (model.embed_audio(PATHS) @ model.embed_text("a low hum")[0]).tolist()
    best = sorted(zip(scores, PATHS, strict=True), reverse=True)[:2]
    assert first["results"] == [{"path": p, "score": pytest.approx(s, abs=1e-5)} for s, p in best]
    assert run("search", "clips", "a low hum", "--top", "2") == first | {"num_cached": 3}
    assert first["num_cached"] == 0

    Path(PATHS[0]).unlink()
    write_wav(Path(PATHS[1]), tone(3000, 0.5, 8000), 8000)
    by_sound = run("search", "clips", PATHS[1])
    assert (by_sound["num_files"], by_sound["num_cached"]) == (2, 1)
    assert by_sound["results"][0] == {"path": PATHS[1], "score": pytest.approx(1, abs=1e-5)}

    shutil.rmtree("model")
    open_clap.save(tiny_model(), "model")
    assert run("search", "clips", "a low hum")["num_cached"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("embed absent.wav --output out.npz", "absent.wav: no such file"),
        ("embed clips --output clips/a.wav", "ends in .npz"),
        ("embed clips --output clips/a.wav/out.npz", "cannot write"),
        ("embed model/model.safetensors --output out.npz", "no file could be decoded"),
        ("embed clips --output out.npz --window 5", "at most 1 s"),
        ("embed clips --output out.npz --device tpu", "--device must be"),
        ("embed clips --output out.npz --pretrained absent.pt", "absent.pt: no such file"),
        ("classify clips", "give --labels"),
        ("search model rain", "model has no audio files"),
        ("search clips absent.wav", "absent.wav"),
        ("search clips rain --top 0", "above 0"),
        ("search clips rain --cache clips/a.wav", "cannot write to"),
        ("export --format open_clap --output clips", "exists and is not an empty folder"),
        ("export --format transformers --output out", "needs an HTS-AT audio tower"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(model, run, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments.split())
    out, err = capsys.readouterr()
    assert not out and err.count("error: ") == 1 and message in err
    assert sorted(path.name for path in Path().iterdir()) == ["clips", "model"]


def test_help_imports_no_torch():
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    for command in ("search", "download"):
        result = subprocess.run([OPEN_CLAP, command, "-h"], capture_output=True, text=True, env=env)
        assert result.stdout.startswith(f"usage: open-clap {command}")
        assert "argparse" in result.stderr and "torch" not in result.stderr
