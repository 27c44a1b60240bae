"""The same rows in each kind of source give each job the same result."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from open_clap import InputError
from open_clap.audio.decode import read_audio
from open_clap.audio.encode import encode_losslessly
from open_clap.events import Event
from tests.support.evaluations import figures, read_csv, run
from tests.support.events import write_events
from tests.support.runs import column, keywords
from tests.support.sounds import tone, write_wav
from tests.support.sources import catalog, items, open_source, write_files, write_tar
from training import Trainer, evaluate_model
from training.data.source import Needs
from training.data.sources.spec import Spec

CLIPS, RATE = 16, 16000
FILES = ["csv", "jsonl", "parquet", "folder", "shards", "packed"]
IN_PYTHON = ["DataFrame", "list", "arrays", "Dataset"]
READING = {"caption_column": "description"}


def by_speaker(pairs, config):
    return pairs.embeddings.audio.new_tensor([*map(float, pairs.columns["speaker"])])[pairs.own]


by_speaker.columns = ["speaker"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Half-second stretches of four recordings, with ids, labels and a column of the user's."""
    folder, rows, members = tmp_path_factory.mktemp("rows"), [], {}
    for n in range(CLIPS):
        if not n % 4:
            tones = [tone(200 + 150 * (n + more), 0.5, RATE) for more in range(4)]
            samples = read_audio(
                path := write_wav(folder / f"{n}.wav", np.concatenate(tones), RATE), RATE
            )
        about = {
            "id": f"u{n:02}",
            "description": f"tone {n}",
            "label": "ab"[n % 2],
            "speaker": n % 3,
        }
        rows.append({"audio": str(path), "start": n % 4 / 2, "end": n % 4 / 2 + 0.5, **about})
        members[f"u{n:02}.flac"] = encode_losslessly(samples.reshape(4, -1, 1)[n % 4], RATE)[1]
        members[f"u{n:02}.json"] = json.dumps(about)
    frame = pd.DataFrame(rows)
    frame.to_csv(folder / "t.csv", index=False)
    frame.to_json(folder / "t.jsonl", orient="records", lines=True)
    frame.to_parquet(folder / "t.parquet")
    run("pack", f"{folder}/t.csv --output {folder}/packed --caption-column description")
    (folder / "dropped.txt").write_text("u00\nu05\nu10\nu15\n")
    return {
        **{kind: folder / f"t.{kind}" for kind in FILES[:3]},
        "folder": write_files(folder / "folder", members),
        "shards": write_tar(folder / "shards" / "0.tar", members.items()),
        "packed": folder / "packed",
        "DataFrame": frame,
        "list": rows,
        "arrays": [x | {"audio": read_audio(x["audio"], RATE), "sample_rate": RATE} for x in rows],
        "Dataset": datasets.Dataset.from_list(rows),
        "exclude": folder / "dropped.txt",
    }


def training(source, model, output, **extra):
    given = keywords(source, output, pretrained=model, global_batch_size=4, max_steps=3, **READING)
    Trainer(**given, losses=["infonce", by_speaker], **extra).fit()
    return [*column(output, "loss"), *column(output, "term/by_speaker")]


def excluding(source, model, output, exclude):
    losses = training(source, model, output, exclude=exclude)
    assert "12 training clips" in (output / "out.log").read_text()
    return losses


def selecting(source, model, output):
    losses = training(source, model, output, train_where="speaker!=1", class_balanced=True)
    assert "11 training clips" in (output / "out.log").read_text()
    return losses


def evaluating(source, model, _):
    return figures(evaluate_model(model, {"set": source}, workers=0, bootstrap=0, **READING))


def line(source, output, suffix):
    return [source, "--caption-column=description", f"--output={output}{suffix}"]


def scoring(source, model, output):
    run("score", [*line(source, output, ".csv"), f"--pretrained={model}"])
    rows = read_csv(output.with_suffix(".csv"))
    return {f"{x['id']} {x['caption']} {x['speaker']}": float(x["clap_score"]) for x in rows}


def embedding(source, model, output):
    run("embed", [*line(source, output, ".npz"), f"--pretrained={model}"])
    found = np.load(output.with_suffix(".npz"))
    return dict(zip(found["ids"], found["embeddings"][:, 0], strict=True))


def packing(source, _, output):
    run("pack", line(source, output, ""))
    packed = catalog().open(Spec.parse(str(output)), needs=Needs(columns=("speaker",)))
    return {
        repr([x.id, x.annotations, x.columns]): read_audio(x.audio, RATE)[99] for x in items(packed)
    }


JOBS = [
    *((job, kind) for job in (training, excluding, selecting, evaluating) for kind in IN_PYTHON),
    *(
        (job, kind)
        for job in (training, excluding, selecting, evaluating, scoring, embedding, packing)
        for kind in FILES[1:]
    ),
]
_expected = {}


@pytest.mark.parametrize(("job", "kind"), JOBS)
def test_each_kind_of_source_gives_each_job_the_result_of_a_csv(
    sources, model_folder, tmp_path, job, kind
):
    more = [sources["exclude"]] * (job is excluding)
    if job not in _expected:
        _expected[job] = job(sources["csv"], model_folder, tmp_path / "csv", *more)
    found = job(sources[kind], model_folder, tmp_path / "other", *more)
    assert found and found == pytest.approx(_expected[job], abs=1e-5)


def test_a_job_needs_only_what_it_reads(sources, model_folder, tmp_path):
    sounds = [f"{sources['folder']}/u0{n}.flac" for n in range(3)]
    write_files(tmp_path, {"a.csv": "\n".join(["audio", *sounds]), "c.csv": "caption\nrain\nwind"})
    given = f"--pretrained {model_folder} --output {tmp_path}/out.npz"
    assert run("embed", f"{tmp_path}/a.csv {given}")["num_embeddings"] == 3
    run("embed", f"{tmp_path}/c.csv --captions {given}")
    assert np.load(tmp_path / "out.npz")["texts"].tolist() == ["rain", "wind"]
    for table, lacking in {"a.csv": "caption or label", "c.csv": "named audio"}.items():
        with pytest.raises(InputError, match=lacking):
            open_source(tmp_path / table)


def test_events_are_the_same_in_a_table_a_pack_and_a_data_set(tmp_path):
    table = write_events(tmp_path / "events")
    run("pack", f"{table} --output {tmp_path}/packed")
    frame = pd.read_csv(table, sep="\t")
    opener = catalog("--audio-root", table.parent)
    opener.datasets["python:frame"] = frame
    for needs in (Needs(events=True), Needs()):
        expected, *others = (
            [item.annotations for item in items(opener.open(Spec.parse(str(one)), needs=needs))]
            for one in (table, tmp_path / "packed", "python:frame")
        )
        assert len(expected) == 8 + needs.events
        assert others == [expected] * 2
        assert not needs.events or isinstance(expected[0].events[0], Event)


def test_another_programs_events_cost_no_label(tmp_path):
    write_files(tmp_path, {"a.wav": "a", "a.json": json.dumps({"tags": ["dog"], "events": []})})
    about = catalog().open(Spec.parse(str(tmp_path)), needs=Needs(events=True)).annotations(0)
    assert (about.labels, about.events) == (["dog"], None)


def test_a_users_column_keeps_its_type_or_else_becomes_text(tmp_path, monkeypatch):
    monkeypatch.setattr("training.data.table.ROWS_AT_ONCE", 2)
    write_files(tmp_path, [f"{n}.json" for n in range(4)] + [f"{n}.wav" for n in range(4)])
    for n, (size, mixed) in enumerate([(1, 1), (2, 2), (2.5, "three"), (None, True)]):
        Path(tmp_path, f"{n}.json").write_text(
            json.dumps({"text": "a", "size": size, "mixed": mixed})
        )
    source = open_source(tmp_path)
    assert [[*source.source_rows(n)[0].cells.values()] for n in range(4)] == [
        [1.0, "1"],
        [2.0, "2"],
        [2.5, "three"],
        [None, "true"],
    ]
