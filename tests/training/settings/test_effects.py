"""Settings that no test of their own subject gives as flags."""

import pytest

from tests.support.runs import column, flags, prepare, records, train
from tests.support.sources import contents, items, open_source, write_files

STEPS = "--max-steps 3 --lr 0.01"


@pytest.mark.parametrize(
    ("common", "changes"),
    [
        ("", "--beta1=0.5 --beta2=0.5 --time-mask-frames=1 --mel-mask-bands=1"),
        ("--split-opt", "--beta1-pretrained=0.5 --eps-pretrained=0.1 --beta2-new=0.5"),
        ("--split-opt --optimizer sgd", "--momentum-new=0.1"),
        ("--optimizer muon", "--muon-momentum=0.1"),
    ],
)
def test_each_changes_what_is_learned(table, tmp_path, common, changes):
    last_losses = []
    for number, change in enumerate(["", *changes.split()]):
        train(table, tmp_path / str(number), f"{STEPS} {common} {change}")
        last_losses.append(column(tmp_path / str(number), "loss")[-1])
    assert len(set(last_losses)) == len(last_losses)


def test_columns_of_any_name(tmp_path):
    write_files(tmp_path, {"a.wav": "A", "t.csv": "sound,key,von,bis,label\na.wav,a,1,2,x\n"})
    times = ["--start-column=von", "--end-column=bis"]
    for naming in ("--audio-column=sound", "--id-column=key"):
        source = open_source(tmp_path / "t.csv", naming, *times)
        assert contents(source) == [("A", [], ["x"])]
        assert [(item.audio.start, item.audio.end) for item in items(source)] == [(1, 2)]


def test_a_share_of_the_data_and_descriptions_of_its_classes(table, tmp_path):
    write_files(tmp_path, {"d.json": '{"low hum": "a fridge"}'})
    extra = f"--dataset-proportion 0.5 --val-data {table} --class-descriptions {tmp_path}/d.json"
    data = prepare(flags(table, "unused", extra))[2]
    assert data.order.clips == 24 and "a fridge" in data.validation[0].class_texts["low_hum"]


def test_the_starting_weights_can_be_evaluated(table, tmp_path):
    train(table, tmp_path, f"--val-data {table} --val-at-start --max-steps 1")
    assert [record["step"] for record in records(tmp_path, "results")] == [0, 1]
