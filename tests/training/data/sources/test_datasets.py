"""Each kind of data set from Python against the table or the shards that hold the same clips."""

import csv
import pickle
import random
import wave

import numpy as np
import pytest
import torch
import webdataset

from open_clap import InputError
from tests.support import evaluations
from tests.support.runs import column, keywords, records, train
from training import Trainer, evaluate_model
from training.data.source import Needs
from training.data.sources.datasets import open_dataset
from training.data.sources.sidecars import TextChoice


@pytest.fixture(scope="module")
def rows(table):
    with table.open() as file:
        return [row | {"audio": str(table.parent / row["audio"])} for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def curve(table, tmp_path_factory):
    train(table, run := tmp_path_factory.mktemp("run"))
    return column(run, "loss")


@pytest.fixture(scope="module")
def scores(table, model_folder):
    return figures(model_folder, {"val": table})


def figures(model, data):
    return evaluations.figures(evaluate_model(model, data, bootstrap=0, device="cpu", workers=0))


class Waveforms(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        with wave.open(self.rows[index]["audio"]) as file:
            samples = np.frombuffer(file.readframes(-1), "<i2").reshape(-1, file.getnchannels())
            audio = torch.from_numpy(samples.T / 32768)
            return self.rows[index] | {"audio": audio, "sample_rate": file.getframerate()}


def hugging_face(rows):
    import datasets

    found = datasets.Dataset.from_list(
        [row | {"audio": {"path": row["audio"], "bytes": None}} for row in rows]
    )
    return found.class_encode_column("label").cast_column("audio", datasets.Audio())


def data_frame(rows):
    import pandas as pd

    return pd.DataFrame(rows)


@pytest.mark.parametrize("make", [list, Waveforms, hugging_face, data_frame])
def test_an_indexed_set_trains_and_scores_as_its_table_does(
    rows, make, curve, scores, model_folder, tmp_path
):
    Trainer(**keywords(make(rows), tmp_path, workers=1)).fit()
    assert column(tmp_path, "loss") == pytest.approx(curve, abs=1e-4)
    assert figures(model_folder, make(rows)) == pytest.approx(scores, abs=1e-4)


def test_a_pipeline_trains_alike_however_it_shuffles(rows, scores, model_folder, tmp_path):
    with webdataset.TarWriter(shard := str(tmp_path / "0.tar")) as writer:
        for number, row in enumerate(rows):
            with open(row["audio"], "rb") as file:  # noqa: PTH123
                texts = {"text": row["caption"], "tag": row["label"]}
                writer.write({"__key__": f"{number}", "wav": file.read(), "json": texts})
    plain = webdataset.WebDataset(shard, shardshuffle=False)
    pipelines = {"plain": plain, "shuffled": plain.shuffle(20).decode(only="json")}
    for name, pipeline in pipelines.items():
        Trainer(**keywords(pipeline, tmp_path / name)).fit()
        assert figures(model_folder, pipeline) == pytest.approx(scores, abs=1e-4)
    assert column(tmp_path / "plain", "loss") == column(tmp_path / "shuffled", "loss")
    with pytest.raises(InputError, match="the data in --train-data has changed"):
        Trainer(
            **keywords(plain.select(lambda one: one["__key__"] != "7"), tmp_path / "plain")
        ).fit()


def test_other_iterables_score_as_their_table_does(rows, scores, model_folder):
    for data in (iter(Waveforms(rows)), hugging_face(rows).to_iterable_dataset()):
        assert figures(model_folder, data) == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("make", [list, iter])
def test_a_spawned_worker_can_be_sent_the_source(rows, make):
    source = open_dataset(
        "mine", make(rows), TextChoice(needs=Needs(columns=("label",))), [], False
    )
    item = pickle.loads(pickle.dumps(source)).item(3)
    assert item == source.item(3) and item.audio.content()[:4] == b"RIFF"
    assert item.columns == {"label": item.annotations.labels[0]}


def test_sets_mix_with_files_and_a_bad_row_is_replaced_and_named(rows, table, tmp_path):
    faulty = [*rows[:11], {"audio": np.full(999, np.nan), "sample_rate": 8000, "caption": "a"}]
    validation = {"mine": rows[:6], "theirs": table}
    given = keywords([table, faulty], tmp_path, val_data=validation, max_steps=5, examples=True)
    result = Trainer(**given, max_bad_fraction=0.5).fit()
    assert (result["mine/num_samples"], result["theirs/num_samples"]) == (6, 48)
    assert {"share/sounds", "share/train-2"} < records(tmp_path)[0].keys()
    assert "train-2, row 11: an array has non-finite" in (tmp_path / "out.log").read_text()


def test_a_set_that_draws_its_captions_is_still_the_same_set(rows, tmp_path):
    class Drawn(Waveforms):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"caption": f"take {random.random()}"}

    results = [Trainer(**keywords(Drawn(rows), tmp_path, max_steps=1)).fit() for _ in range(2)]
    assert results == [{}, {}]
    with pytest.raises(InputError, match="the data in --train-data has changed"):
        Trainer(**keywords(Drawn(rows[1:]), tmp_path, max_steps=1)).fit()
    with pytest.raises(InputError, match="python:train was a data set in Python"):
        evaluations.run("main", f"--config {tmp_path / 'config.yaml'}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.utils.data.TensorDataset(torch.zeros(20, 9)), "must be a dict .* got a tuple"),
        ([{"audio": np.zeros(999), "caption": "a"}], "needs their rate in Hz as sample_rate"),
        ([{"sound": "a.wav", "caption": "a"}], "needs a column named audio"),
        ([{"audio": "a.wav", "label": torch.eye(3)[1]}], "label of train is a one-hot vector"),
        ([{"audio": "a.wav", "labels": np.eye(99)[1]}], "labels of train is a one-hot vector"),
        (iter([]), "no usable clip: it is empty"),
        (7, "is a int, not a path or a data set"),
    ],
)
def test_a_set_of_another_form_is_refused(data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Trainer(**keywords(data, tmp_path)).fit()


@pytest.mark.parametrize("make", [list, Waveforms, iter])
def test_rows_with_the_same_audio_are_one_clip_as_in_a_table(rows, make, model_folder, tmp_path):
    twice = [*rows[:9], *(row | {"caption": f"again {n}"} for n, row in enumerate(rows[:9]))]
    with (tmp_path / "val.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(twice)
    found = figures(model_folder, make(twice))
    assert found["val/num_samples"] == 9
    expected = figures(model_folder, tmp_path / "val.csv")
    # The others depend on the order of a clip's captions, which an iterable does not keep.
    for key in (key for key in expected if "R@" in key):
        assert found[key] == pytest.approx(expected[key], abs=1e-4)


def test_a_generator_serves_each_fit_and_only_training_is_cut_short(rows, tmp_path):
    given = keywords(
        iter(rows), tmp_path, val_data=iter(rows), train_num_samples=12, max_steps=1, examples=True
    )
    trainer = Trainer(**given)
    assert trainer.fit()["val/num_samples"] == trainer.fit()["val/num_samples"] == 48
    assert "12 training clips" in (tmp_path / "out.log").read_text()
