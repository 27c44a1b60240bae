"""With no unusual flag, nothing is leaked, lost or wrongly reported."""

import csv
import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import open_clap
from open_clap import InputError
from open_clap.audio.excerpt import Excerpt
from open_clap.io import claims, folders
from tests.support.evaluations import run
from tests.support.models import tiny_model
from tests.support.runs import (
    assert_identical,
    column,
    flags,
    keywords,
    pretrain,
    snapshot,
    train,
    unfinish,
    weights,
)
from tests.support.sounds import tone, write_wav
from tests.support.sources import reader
from training import Trainer, evaluate_model
from training.checkpoint.folder import RunFolder
from training.cli.main import call
from training.data.source import Annotations, Item
from training.evaluation import validation_set
from training.settings.flags import parse_settings


@pytest.fixture
def clips(table, tmp_path, monkeypatch):
    """The working folder has six clips, and `clips.csv` for them."""
    monkeypatch.chdir(tmp_path)
    for index in range(6):
        shutil.copy(table.parent / f"{index}.wav", tmp_path)
    Path("clips.csv").write_text("".join(table.read_text().splitlines(keepends=True)[:7]))
    return "clips.csv"


# ---- Secrets


class Notify:
    def __init__(self, **arguments):
        self.arguments = arguments

    def on_step(self, state, result):
        assert "SECRET" in str(self.arguments)


def test_a_secret_at_any_depth_is_in_no_file_and_is_asked_for_again(table, tmp_path, capsys):
    arguments = {
        "url": "https://example.org/hook?token=SECRET1",
        "more": [{"mirror": "https://name:SECRET2@example.org/"}, {"api_key": "SECRET3"}],
        "headers": {"Authorization": "Bearer SECRET4"},
        "chat": "https://hooks.slack.com/services/T0/B0/SECRET5",
    }
    callback = {"class": f"{__file__}:Notify", **arguments}
    given = keywords(table, tmp_path / "run", callbacks=[callback], val_data=table, save_every=3)
    Trainer(**given, wandb_notes="see https://example.org/?key=SECRET6").fit()
    call("report", [str(tmp_path / "run"), "--output", str(tmp_path / "all.html")], "")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if b"SECRET" in path.read_bytes()]
    assert "example.org/hook" in (tmp_path / "run/config.yaml").read_text()
    assert "SECRET" not in "".join(capsys.readouterr())
    with pytest.raises(InputError, match="give it again in full"):
        Trainer(tmp_path / "run/config.yaml", output=tmp_path / "again").fit()


# ---- Outputs

DETECT = "detect 0.wav --labels hum --threshold 0"
WRITERS = [
    (f"{DETECT} --output out.tsv", ["out.tsv"]),
    (f"{DETECT} --output out.csv --plot out.png", ["out.csv", "out.png"]),
    (f"{DETECT} --plot out.pdf", ["out.pdf"]),
    (f"{DETECT} --plot out.svg", ["out.svg"]),
    ("score clips.csv --output out.csv", ["out.csv", "out.html"]),
    ("score clips.csv --output out.parquet", ["out.parquet", "out.html"]),
    ("embed 0.wav --window 0.5 --output out.npz", ["out.npz"]),
    ("embed --text hum --output out.parquet", ["out.parquet"]),
    ("embed clips.csv --captions --output out.npz", ["out.npz"]),
    (
        "zero-shot --val-data clips.csv --workers 0 --output .",
        ["zero_shot.json", *(f"zero_shot-clips-{x}" for x in ("predictions.csv", "confusion.png"))],
    ),
    (
        "compare --val-data clips.csv --workers 0 --bootstrap 5 --output . --pretrained {model}",
        ["compare.json", "compare-clips-classes.csv"],
    ),
]


def write_users_file(path):
    if path.suffix == ".npz":
        np.savez(path, embeddings=np.ones(3), notes=np.ones(3))
    elif path.suffix == ".parquet":
        import pyarrow as pa
        from pyarrow.parquet import write_table

        write_table(pa.table({"audio": ["0.wav"], "caption": ["mine"]}), path)
    else:
        cells = ["filename onset offset event_label score", "0.wav 0.1 0.2 hum 1"]
        separator = "\t" if path.suffix == ".tsv" else ","
        path.write_text("".join(f"{separator.join(row.split())}\n" for row in cells))


@pytest.mark.parametrize(("command", "names"), WRITERS, ids=[one for one, _ in WRITERS])
def test_a_command_replaces_only_what_it_wrote(clips, model_folder, empty_caches, command, names):
    name, *arguments = command.format(model=model_folder).split()

    def write():
        call(name, [*arguments, "--device=cpu", "--pretrained", str(model_folder)], "open-clap")

    for path in map(Path, names):
        write_users_file(path)
        before = {one: one.read_bytes() for one in Path().glob("*.*")}
        with pytest.raises(InputError, match=f"{path} exists and is not"):
            write()
        assert {one: one.read_bytes() for one in Path().glob("*.*")} == before
        path.unlink()
    write()
    # It knows its own files on another machine too.
    empty_caches()
    os.utime("0.wav")
    before = {path: Path(path).stat().st_ino for path in names}
    write()
    assert all(Path(path).stat().st_ino != before[path] for path in names)
    for path in (Path(one) for one in names if one.endswith("sv")):
        os.utime("0.wav")
        path.write_bytes(path.read_bytes().replace(b"hum", b"corrected"))
        with pytest.raises(InputError, match=f"{path} was changed after"):
            write()


def test_a_report_replaces_only_a_report(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(table, "run", "--max-steps 1")
    for _ in range(2):
        call("report", ["run"], "")
    Path("compare.html").write_text("<title>Mine</title>")
    with pytest.raises(InputError, match="is not a report"):
        call("report", ["run"], "")
    assert Path("compare.html").read_text() == "<title>Mine</title>"


@pytest.mark.parametrize("name", ["run.json", "profile/rank0.txt", "code/training/mine.py"])
def test_a_run_leaves_a_folder_of_other_files_alone(table, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"run's record|would overwrite"):
        train(table, tmp_path)
    assert {path: at for path, at in snapshot(tmp_path).items() if path in before} == before


@pytest.mark.parametrize("finished", [True, False])
def test_a_second_model_is_not_given_the_first_ones_run(table, tmp_path, finished):
    first, second = tiny_model(), tiny_model()
    Trainer(**keywords(table, tmp_path, model=first, save_every=3)).fit()
    if not finished:
        unfinish(tmp_path, keep_step=3)
    own = {name: one.clone() for name, one in second.state_dict().items()}
    with pytest.raises(InputError, match="started from other weights than model= has"):
        Trainer(**keywords(table, tmp_path, model=second, save_every=3)).fit()
    assert_identical(second.state_dict(), own)
    # As the message advises.
    again = open_clap.load(RunFolder(tmp_path).latest_weights())
    Trainer(**keywords(table, tmp_path, model=again, save_every=3)).fit()
    assert_identical(again.state_dict(), first.state_dict())
    assert_identical(weights(tmp_path), first.state_dict())


def test_a_run_with_no_name_names_the_same_one_that_is_unfinished(table, tmp_path, capsys):
    def unnamed(extra=""):
        given = [*flags(table, tmp_path, f"--save-every 3 {extra}"), "--logs", str(tmp_path)]
        del given[given.index("--output") : given.index("--output") + 2]
        before = {*tmp_path.iterdir()}
        pretrain(parse_settings(given))
        (folder,) = {*tmp_path.iterdir()} - before
        # As if it were long ago.
        return folder.rename(tmp_path / f"2020010{len(before)}-{folder.name[9:]}")

    first = unnamed()
    unfinish(first, keep_step=3)
    unnamed("--lr 0.01")
    assert "unfinished" not in capsys.readouterr().err.replace(str(tmp_path), "")
    unnamed()
    assert f"--output {first} resumes that one" in capsys.readouterr().err


# ---- Locks

HOLDER = """
import errno, fcntl, pathlib, sys
from open_clap.io import claims

def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

with claims.locked(pathlib.Path(sys.argv[1]), "busy", no_locks):
    print("held", flush=True)
    input()
"""


def test_where_there_are_no_locks_a_second_job_is_refused_until_the_first_dies(
    table, tmp_path, monkeypatch
):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    command = [sys.executable, "-c", HOLDER, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"held\n"
        with pytest.raises(InputError, match="another job is training"):
            train(table, tmp_path)
        first.send_signal(signal.SIGKILL)
    train(table, tmp_path, "--max-steps 1")
    assert (tmp_path / "model").is_dir() and not [*tmp_path.glob("*.lease")]


def test_locks_that_hold_on_one_node_alone_are_not_trusted(tmp_path, monkeypatch):
    (mounts := tmp_path / "mounts").write_text(f"mds:/fs {tmp_path} lustre rw,localflock 0 0\n")
    monkeypatch.setattr(folders, "MOUNTS", mounts)
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 0.05)
    # Like two nodes, each gets the system's lock.
    with claims.locked(tmp_path / "lock", "busy", lambda *_: None):
        second = claims.locked(tmp_path / "lock", "busy", lambda *_: None)
        with pytest.raises(InputError, match="busy"), second:
            pass


# ---- Defaults


@pytest.mark.parametrize(("given", "ramp"), [({}, 2), ({"warmup": 10}, 10)])
def test_warm_up_takes_a_tenth_of_a_short_run_unless_it_is_given(table, tmp_path, given, ramp):
    settings = keywords(table, tmp_path, max_steps=20, lr=1e-3, global_batch_size=2)
    del settings["warmup"]
    Trainer(**settings, **given).fit()
    assert column(tmp_path, "lr")[:ramp] == pytest.approx(np.arange(1, ramp + 1) / ramp * 1e-3)


def test_bytes_hold_a_long_caption_and_cuts_are_counted(clips, tmp_path, capsys):
    start = "a small dog barks twice in a large empty hall while rain falls and then somebody "
    rows = tiny_model().embed_text([start + "laughs", start + "cries"])
    assert len(start) > 77 and not torch.allclose(*rows, atol=1e-4)
    with Path(clips).open() as file:
        cut = sum(len(row["caption"]) + 2 > 25 for row in csv.DictReader(file))
    extra = f"--text-max-length 25 --global-batch-size 6 --max-steps 1 --val-data {clips}"
    assert train(clips, "run", extra)["clips/num_captions_cut"] == cut == 2
    assert "2 of 6 sampled captions are cut" in capsys.readouterr().err
    assert run("score", f"{clips} --pretrained run --output a.csv")["num_captions_cut"] == cut


def test_a_tokenizers_cuts_are_counted(roberta):
    tokenizer = tiny_model(tmodel=roberta, text_max_length=10).tokenizer
    assert tokenizer.count_cut(["a" * length for length in range(1, 12)]) == 3


@pytest.mark.parametrize("most_compared", [5000, 1])
def test_scores_say_how_many_of_their_clips_were_trained_on(
    tmp_path, monkeypatch, capsys, most_compared
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(validation_set, "MOST_COMPARED", most_compared)
    Path("copies").mkdir()
    # All have one size, and the same silent middle.
    for name, hertz in {"a": 1, "b": 2, "c": 3, "d": 4, "copies/b": 2, "copies/c": 5}.items():
        write_wav(f"{name}.wav", np.pad(tone(300 * hertz, 0.3, 16000), (0, 16000)), 16000)
    shutil.copy("a.wav", "renamed.wav")
    header = "audio,caption,start,end\n"
    Path("train.csv").write_text(f"{header}a.wav,a,,\nb.wav,b,,\nc.wav,c,,\nd.wav,d,0,0.5\n")
    sets = {
        "copies": ("copies/b.wav,b,,\ncopies/c.wav,c,,\n", 1),
        "renamed": ("renamed.wav,a,,\ncopies/c.wav,c,,\n", 1),
        "stretches": ("d.wav,d,0.4,0.6\nd.wav,e,0.5,0.9\nc.wav,f,0.1,0.2\n", 2),
        "apart": ("d.wav,d,0.5,0.9\ncopies/c.wav,c,,\n", None),
    }
    for name, (rows, _) in sets.items():
        Path(f"{name}.csv").write_text(header + rows)
    extra = f"--global-batch-size 4 --max-steps 1 --val-data {'.csv '.join(sets)}.csv"
    result = train("train.csv", "run", extra)
    assert {name: result.get(f"{name}/num_shared") for name in sets} == {
        name: shared for name, (_, shared) in sets.items()
    }
    assert "stretches (3 clips, 2 also in the training data)" in capsys.readouterr().err
    assert json.loads(Path("run/results.jsonl").read_text())["all/num_shared"] == 4


@pytest.mark.parametrize("long_clips", ["whole", "centre"])
def test_evaluation_hears_a_long_clip_as_classify_does_unless_told(tmp_path, long_clips):
    model, parts = tiny_model().eval(), [tone(hertz, 1, 16000) for hertz in (300, 1000, 4000)]
    path = write_wav(tmp_path / "long.wav", np.concatenate(parts), 16000)
    centre = write_wav(tmp_path / "centre.wav", parts[1], 16000)
    other = write_wav(tmp_path / "other.wav", parts[0], 16000)
    rows = [{"audio": str(path), "caption": "one"}, {"audio": str(other), "caption": "two"}]
    result = evaluate_model(model, {"set": rows}, long_clips=long_clips, device="cpu", workers=0)
    first, second = model.embed_audio([path if long_clips == "whole" else centre, other])
    assert result["set/audio_likeness"] == pytest.approx((first @ second).item(), abs=1e-5)
    assert ("centre" in result["provenance"]["preprocessing"]["long_clips"]) == (
        long_clips == "centre"
    )


@pytest.mark.parametrize(
    ("hertz", "rate", "is_named"),
    [(45000, 250000, True), (12000, 44100, True), (7000, 250000, False), (7000, 16000, False)],
)
def test_a_sound_above_what_the_model_hears_is_named(tmp_path, caplog, hertz, rate, is_named):
    """Short calls, over a faint hiss."""
    calls = tone(hertz, 1, rate) * (np.arange(rate) % (rate // 10) < rate // 200)
    samples = calls + np.random.RandomState(0).normal(0, 0.005, rate)
    path, model = write_wav(tmp_path / "calls.wav", samples, rate), tiny_model()
    model.embed_audio(path)
    assert (f"{path}: its sound lies above the 8 kHz" in caplog.text) == is_named
    caplog.clear()
    copy = shutil.copy(path, tmp_path / "copy.wav")
    reader().read(Item("", Excerpt.of(copy), copy.name, Annotations()))
    assert (f"{copy}: its sound lies above the 8 kHz" in caplog.text) == is_named
