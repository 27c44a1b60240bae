"""Settings that no test of their own subject gives as flags."""

import torch

from tests.support.runs import flags, prepare, records, train
from tests.support.sources import contents, items, open_source, write_files


def hyperparameters(table, extra):
    optimizers = prepare(flags(table, "unused", extra))[0].optimizers
    return {name: one.param_groups[0] for name, one in optimizers.items()}


def test_each_optimizer_gets_its_own_settings(table):
    assert hyperparameters(table, "--beta1=0.5 --beta2=0.6")["all"]["betas"] == (0.5, 0.6)
    split = "--split-opt --beta1-pretrained=0.5 --eps-pretrained=0.1 --beta2-new=0.6"
    found = {
        name: (*one["betas"], one["eps"]) for name, one in hyperparameters(table, split).items()
    }
    assert found == {"new": (0.9, 0.6, 1e-8), "pretrained": (0.5, 0.999, 0.1)}
    groups = hyperparameters(table, "--split-opt --optimizer sgd --momentum-new=0.1")
    assert (groups["new"]["momentum"], groups["pretrained"]["momentum"]) == (0.1, 0.9)
    assert (
        hyperparameters(table, "--optimizer muon --muon-momentum=0.1")["all/muon"]["momentum"]
        == 0.1
    )


def test_stripes_are_as_wide_as_their_settings_allow(table):
    batches = prepare(flags(table, "unused", "--time-mask-frames=5 --mel-mask-bands=3"))[1]
    stripes = torch.cat([batch.stripes for batch in batches])
    sizes = stripes[..., 1::2] - stripes[..., ::2]
    assert (sizes[:, :2, 0].max(), sizes[:, 2:, 1].max()) == (5, 3)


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
    state, _, data = prepare(flags(table, "unused", extra))
    assert data.order.clips == 24 and "a fridge" in state.task.validation[0].class_texts["low_hum"]


def test_the_starting_weights_can_be_evaluated(table, tmp_path):
    train(table, tmp_path, f"--val-data {table} --val-at-start --max-steps 1")
    assert [record["step"] for record in records(tmp_path, "results")] == [0, 1]
