import json
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.runs import column, flags, launch, records


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracked")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    launch(flags(table, folder, f"--report-to all --val-data {table}"), processes=2, env=offline)
    return folder


def wandb_history(path):
    """Read W&B's log: a 7-byte header, then chunks that never cross a 32 KiB block."""
    data, offset, pending = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if (room := -offset % 32768) < 7:
            offset += room
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        pending += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # a whole record, or its last chunk
            items, pending = Record.FromString(pending).history.item, b""
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_tensorboard_has_one_file_with_the_logged_values(run):
    (file,) = (run / "tensorboard").iterdir()
    events = EventAccumulator(str(file)).Reload()
    assert [event.step for event in events.Scalars("loss")] == column(run, "step")
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(run, "loss"))
    (accuracy,) = events.Scalars("sounds/zero_shot_acc")[-1:]
    assert accuracy.value == pytest.approx(records(run, "results")[-1]["sounds/zero_shot_acc"])


def test_wandb_has_one_offline_run_with_the_logged_values(run):
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    history = list(wandb_history(file))
    logged = [(row["step"], row["loss"]) for row in history if "loss" in row]
    assert logged == list(zip(column(run, "step"), column(run, "loss"), strict=True))
    assert [row["step"] for row in history if "sounds/zero_shot_acc" in row] == [4, 6]
