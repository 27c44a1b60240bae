import json
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.ranks import spawn
from tests.support.runs import column, flags, records, train

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
NAMES = "--wandb-project mine --wandb-group pair --wandb-notes hello"


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    """Stopped at step 3, and resumed."""
    folder = tmp_path_factory.mktemp("tracked")
    arguments = flags(table, folder, f"--report-to all --examples --val-data {table} {NAMES}")
    for fault in ("SIGTERM@3", ""):
        spawn(arguments, 2, "tests.support.faulty_main", env=OFFLINE | {"FAULT": fault})
    return folder


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def wandb_records(path):
    """Read W&B's log: a 7-byte header, then chunks that never cross a 32 KiB block."""
    data, offset, pending = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if (room := -offset % 32768) < 7:
            offset += room
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        pending += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # a whole record, or its last chunk
            yield Record.FromString(pending)
            pending = b""


def test_tensorboard_has_the_logged_values_and_the_examples(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for key in records(run)[0].keys() - {"step"}:
        assert [event.step for event in events.Scalars(key)] == column(run, "step")
        assert [event.value for event in events.Scalars(key)] == pytest.approx(column(run, key))
    (accuracy,) = events.Scalars("sounds/zero_shot_acc")[-1:]
    assert accuracy.value == pytest.approx(records(run, "results")[-1]["sounds/zero_shot_acc"])
    shown = json.loads((run / "examples.json").read_text())["sounds"]["examples"][-1]
    text = events.Tensors("sounds/worst-3/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert f"    Caption: {shown['captions'][0]}\n" in text
    assert events.Audio("sounds/worst-3/audio")[-1].sample_rate == 16000
    assert events.Images("sounds/similarities") and events.Images("sounds/best-1/spectrogram")


def test_wandb_has_the_logged_values_in_one_run_across_a_resume(run):
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    found = [record for file in files for record in wandb_records(file)]
    starts = [record.run for record in found if record.HasField("run")]
    assert len(files) == 2 and len({one.run_id for one in starts}) == 1
    assert {(one.project, one.run_group, one.notes) for one in starts} == {
        ("mine", "pair", "hello")
    }
    history = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in found
    ]
    logged = [{key: row[key] for key in records(run)[0]} for row in history if "loss" in row]
    assert logged == records(run)
    assert [row["step"] for row in history if "sounds/zero_shot_acc" in row] == [4, 6]
    assert b"take " not in everything_in(run / "wandb") and not [*run.glob("wandb/**/*.mp3")]


@pytest.mark.parametrize("private", [False, True])
def test_examples_go_to_wandb_on_request_and_nowhere_if_private(table, tmp_path, private):
    extra = f"--report-to all --examples --val-data {table} --wandb-examples --max-steps 1"
    spawn(flags(table, tmp_path, extra + " --no-examples" * private), env=OFFLINE)
    assert (b" of a low hum" in everything_in(tmp_path)) != private
    assert (b"take " in everything_in(tmp_path / "wandb")) != private
    assert bool([*tmp_path.glob("wandb/**/*.mp3")]) != private
    assert (b"RIFF" in everything_in(tmp_path / "tensorboard")) != private
    assert (b"<audio" in (tmp_path / "report.html").read_bytes()) != private


def test_trackers_that_fail_do_not_end_training(table, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise ConnectionError("it broke")

    monkeypatch.setenv("WANDB_MODE", "no-such-mode")
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", fail)
    train(table, tmp_path, "--report-to all")
    messages = capsys.readouterr().err
    assert messages.count("tensorboard failed") == messages.count("wandb failed") == 1
    assert (tmp_path / "model").is_dir()


def test_wandb_id_names_the_run_to_continue(table, tmp_path):
    spawn(flags(table, tmp_path, "--report-to wandb --wandb-id older --max-steps 1"), env=OFFLINE)
    assert [path.name for path in tmp_path.glob("wandb/offline-*/*.wandb")] == ["run-older.wandb"]


@pytest.mark.parametrize("crashes", [False, True])
def test_wandb_shows_a_crashed_run_as_failed(table, tmp_path, crashes):
    code = f"class Mine:\n    def on_step(self, state, result):\n        assert not {crashes}\n"
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "c.yaml").write_text(f"callbacks:\n  - class: {tmp_path}/mine.py:Mine\n")
    extra = f"--report-to wandb --max-steps 1 --config {tmp_path}/c.yaml"
    result = spawn(flags(table, tmp_path / "run", extra), env=OFFLINE, status=None)
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    codes = [record.exit.exit_code for record in wandb_records(file) if record.HasField("exit")]
    assert codes == [int(crashes)] and bool(result.returncode) == crashes
