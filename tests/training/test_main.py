import gc
import json
import os
import pty
import re
import subprocess
import sys
import termios
import weakref
from contextlib import suppress

import pytest
import torch
import yaml

import open_clap
from open_clap import InputError
from tests.support import evaluations
from tests.support.ranks import spawn
from tests.support.runs import (
    ROOT,
    assert_identical,
    column,
    flags,
    launch,
    pretrain,
    records,
    train,
    weights,
)
from tests.support.sounds import write_sounds
from training.cli.main import COMMANDS
from training.distributed.stopping import DivergedError
from training.settings.flags import parse_settings


def test_a_run_writes_its_folder_and_prints_its_result(table, tmp_path):
    extra = f"--val-data dev={table} --max-steps 9 --log-every 2 --split-opt --lr-pretrained 1e-5"
    result = launch(flags(table, tmp_path, f"{extra} --examples"))
    assert json.loads(result.stdout) == records(tmp_path, "results")[-1]
    assert re.search(r"step 2/9, .* left", result.stderr) and "Warning" not in result.stderr
    assert result.stderr.endswith(f"Run folder: {tmp_path}\n")

    assert column(tmp_path, "step") == [2, 4, 6, 8, 9]
    assert column(tmp_path, "epoch") == [1, 1, 2, 2, 3]
    first = records(tmp_path)[0]
    assert (first["lr"], first["lr/new"], first["lr/pretrained"]) == (5e-4, 5e-4, 1e-5)
    assert first["logit_scale"] == pytest.approx(1 / 0.07, rel=0.01)
    assert first["samples_per_second"] * first["batch_time"] == pytest.approx(12)
    assert 0 < first["data_time"] < first["batch_time"]
    assert [(r["step"], r["epoch"]) for r in records(tmp_path, "results")] == [
        (4, 1),
        (8, 2),
        (9, 3),
    ]

    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert config["lr-pretrained"] == 1e-5 and config["provenance"]["torch"]
    assert "SpectrogramTransformer" in (tmp_path / "struct.txt").read_text()
    assert re.search(r"World size 1, ddp: rank 0 on \S+ cpu\n", result.stderr)
    assert "step 9/9" in (tmp_path / "out.log").read_text()
    assert open_clap.load(tmp_path).config.embed_dim == 16


def test_main_leaves_its_callers_garbage_to_be_collected(table, tmp_path):
    garbage = torch.nn.Module()
    garbage.itself = [garbage]
    left = weakref.ref(garbage)
    evaluations.run("main", flags(table, tmp_path, "--max-steps 1"))
    del garbage
    gc.collect()
    assert left() is None


def test_config_yaml_repeats_the_run_from_another_folder(table, tmp_path, monkeypatch):
    monkeypatch.chdir(table.parent)
    train(table.name, tmp_path / "first", "--seed 3")
    monkeypatch.chdir(tmp_path)
    pretrain(parse_settings(["--config", "first/config.yaml", "--name", "second"]))
    assert_identical(weights(tmp_path / "logs" / "second"), weights(tmp_path / "first"))
    train(table, tmp_path / "third", "--seed 4")
    assert column(tmp_path / "third", "loss") != column(tmp_path / "first", "loss")


def test_a_set_whose_clips_share_captions_is_pointed_out(table, tmp_path):
    train(
        table, tmp_path, f"--max-steps 1 --val-data own={table} few={table}::caption-column=label"
    )
    log = (tmp_path / "out.log").read_text()
    assert "few: its 48 clips share 3 captions" in log and "own: its" not in log


def test_pretrained_brings_weights_and_settings(table, tmp_path):
    train(table, tmp_path / "first")
    arguments = (
        f"--pretrained {tmp_path / 'first'} --train-data {table} --output {tmp_path / 'next'}"
    )
    pretrain(parse_settings(f"{arguments} --lr 0 --epochs 2 --batch-size 20 --workers 0".split()))
    assert column(tmp_path / "next", "step") == [4]
    assert_identical(weights(tmp_path / "next"), weights(tmp_path / "first"))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--train-data absent.csv", "absent.csv: no such file"),
        ("--val-data absent.csv", "absent.csv: no such file"),
        ("--config absent.yaml", "absent.yaml is neither a file"),
        ("--pretrained absent.pt", "absent.pt: no such file"),
        ("--nonsense 1", "unknown flag --nonsense"),
        ("--global-batch-size 64", "64 is more than the 48 training clips"),
        ("--global-batch-size 1", "batch size of 1"),
        ("--amodel RN50", "HTSAT-tiny"),
        ("--device cuda:99", "cuda:99 is not available"),
        ("--dist-backend nccl", "nccl needs a GPU"),
    ],
)
def test_a_mistake_gives_one_line_and_exit_code_2(table, tmp_path, extra, message):
    result = spawn(flags(table, tmp_path / "run", extra), status=2)
    *progress, line = result.stderr.splitlines()
    assert all(text.startswith(("Loading PyTorch", "Opening", "Building")) for text in progress)
    assert line.startswith("error: ") and message in line
    assert not result.stdout and not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["main", "zero_shot"])
def test_a_command_says_that_it_has_started_before_it_imports_torch(
    model_folder, tmp_path, command
):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch is imported now')")
    arguments, env = ["--pretrained", model_folder], {"PYTHONPATH": str(tmp_path)}
    result = launch(arguments, module=f"training.{command}", env=env, status=1)
    assert result.stderr == "Loading PyTorch, and finding the weights\ntorch is imported now\n"


@pytest.mark.parametrize(
    "command", [*(f"open_clap {name}" for name in COMMANDS), "training.main", "training.lp_main"]
)
def test_help_needs_no_torch_and_writes_nothing(tmp_path, command):
    env = {"PYTHONPROFILEIMPORTTIME": "1", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    module, *arguments = command.split()
    result = launch([*arguments, "--help"], module=module, cwd=tmp_path, env=env)
    assert result.stdout.startswith("usage: ") and "None" not in result.stdout
    assert re.search(r"\| +argparse$", result.stderr, re.M)
    assert not re.search(r"\| +(torch|numpy)$", result.stderr, re.M) and not [*tmp_path.iterdir()]


def test_a_terminal_gets_a_bar_with_the_time_left(table, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [sys.executable, "-m", "training.main", *flags(table, tmp_path)]
    shown = b""
    with subprocess.Popen(command, cwd=ROOT, stderr=terminal), suppress(OSError):
        os.close(terminal)
        while chunk := os.read(screen, 4096):
            shown += chunk
    assert re.search(rb"6/6 \[\d\d:\d\d<00:00.*loss", shown)


def test_a_few_bad_clips_are_named_and_too_many_stop_the_run(tmp_path):
    table = write_sounds(tmp_path, clips=24)
    (tmp_path / "0.wav").write_text("not audio")
    train(table, tmp_path / "few", "--max-steps 20 --workers 1 --save-frequency 0")
    assert (tmp_path / "few" / "out.log").read_text().count("/0.wav") == 1
    assert sum(column(tmp_path / "few", "bad_clips")) >= 10

    for index in range(12):
        (tmp_path / f"{index}.wav").write_text("not audio")
    with pytest.raises(InputError, match="--max-bad-fraction"):
        train(table, tmp_path / "many", "--max-steps 20 --save-frequency 0")

    for index in range(24):
        (tmp_path / f"{index}.wav").write_text("not audio")
    with pytest.raises(InputError, match=r"^100 training clips in a row"):
        train(table, tmp_path / "all", "--workers 1")
    with pytest.raises(InputError, match="no clip of the validation set sounds is usable"):
        train(table, tmp_path / "all", f"--val-data {table}")


@pytest.mark.parametrize(("lr", "message"), [(1e30, "last 50 steps"), (1e39, "overflowed")])
def test_a_run_that_has_diverged_stops_and_writes_no_model(table, tmp_path, lr, message):
    with pytest.raises(DivergedError, match=message):
        train(table, tmp_path, f"--lr {lr} --max-steps 80")
    assert records(tmp_path)[-1]["loss"] is None and not (tmp_path / "model").exists()
