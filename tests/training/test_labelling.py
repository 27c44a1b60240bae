"""`classify --output`, and the scores of sets that have only labels."""

import json

import pytest
import torch
from torch.nn import functional as F

import open_clap
from open_clap import InputError
from open_clap.audio.recording import Recording
from tests.support.evaluations import read_csv
from tests.support.ranks import spawn
from tests.support.sources import items, open_source, write_files, write_tar
from training import evaluate_model
from training.cli.main import call
from training.evaluation.retrieval import Retrieval

LABELS = ["hum", "=tone, high", "rain"]


def classify(model, output, *given):
    return call("classify", [*map(str, (*given, "--pretrained", model, "--output", output))], "")


@pytest.mark.parametrize(
    ("kind", "output"),
    [(kind, "labels.csv") for kind in ("folder", "files", "table", "shards", "made")]
    + [("table", "labels.parquet")],
)
def test_the_table_is_a_source_with_each_clips_best_label(
    table, model_folder, tmp_path, kind, output
):
    clips = {f"f/{n}.wav": (table.parent / f"{n}.wav").read_bytes() for n in range(4)}
    write_files(tmp_path, clips | {"t.csv": "audio,start,end\nf/0.wav,0.05,0.15\nf/1.wav,0,0.1\n"})
    write_tar(tmp_path / "s.tar", clips.items())
    places = {"folder": ["f"], "files": [*clips][:2], "table": ["t.csv"], "shards": ["s.tar"]}
    if kind == "made":
        write_files(tmp_path, {"l.csv": "audio,label\nf/0.wav,a\nf/1.wav,b\n"})
    given = [tmp_path / one for one in places.get(kind, [])] or [f"scenes:{tmp_path}/l.csv"]
    for _ in range(2):
        result = classify(model_folder, tmp_path / output, *given, "--labels", *LABELS)
    source, model = open_source(tmp_path / output), open_clap.load(model_folder)
    assert len(source) == result["num_samples"] == {"folder": 4, "shards": 4}.get(kind, 2)
    for clip, item in enumerate(items(source)):
        samples = Recording.open(item.audio, 16000)
        samples = next(samples.spans([(0, samples.length)]))
        label, score = next(iter(model.classify(samples, LABELS, sample_rate=16000).items()))
        assert item.annotations.labels == [label]
        assert float(source.source_rows(clip)[0].cells["score"]) == pytest.approx(score, abs=1e-3)
    first = source.item(0).audio
    assert (first.start, first.end) == ((0.05, 0.15) if kind == "table" else (0, None))


def test_two_ranks_write_what_one_does_and_a_probe_gives_its_classes(table, model_folder, tmp_path):
    data = f"--train-data {table} --val-data {table} --lp-freeze --max-steps 30 --workers 0"
    call("probe", f"--pretrained {model_folder} {data} --output {tmp_path}/probe".split(), "")
    classify(tmp_path / "probe", tmp_path / "one.csv", table)
    given = [table, "--pretrained", tmp_path / "probe", "--output", tmp_path / "two.csv"]
    assert json.loads(spawn(given, 2, "training.classify").stdout)["num_samples"] == 48
    one, two = read_csv(tmp_path / "one.csv"), read_csv(tmp_path / "two.csv")
    assert one == two and [*one[0]] == ["audio", "label", "score"]
    found = open_clap.load_probe(tmp_path / "probe").classify([row["audio"] for row in one])
    assert [row["label"] for row in one] == [next(iter(scores)) for scores in found]


def test_no_table_of_the_users_is_replaced(table, model_folder, tmp_path):
    write_files(tmp_path, {"mine.csv": "audio,label,score\na.wav,dog,1\n"})
    with pytest.raises(InputError, match="exists and is not a table of predicted labels"):
        classify(model_folder, tmp_path / "mine.csv", table, "--labels", "a")
    classify(model_folder, ours := tmp_path / "ours.csv", table, "--labels", "a")
    with pytest.raises(InputError, match="is the source itself"):
        classify(model_folder, ours, ours, "--labels", "a")


@pytest.mark.parametrize("most", [500, 12])
def test_a_shared_text_is_right_for_each_of_its_clips(monkeypatch, most):
    monkeypatch.setattr("training.evaluation.retrieval.MOST_ANSWERS", most)
    classes, truth = F.normalize(torch.randn(4, 8)), torch.arange(80) % 4
    audio = F.normalize(classes[truth] + torch.randn(80, 8))
    found = Retrieval(audio, classes[truth], range(80), 1, truth.tolist()).metrics()
    cosines = audio @ classes.T
    hits = (truth[cosines.topk(10, dim=0).indices] == torch.arange(4)).double()
    precisions = hits * hits.cumsum(0) / torch.arange(1, 11)[:, None]
    assert found["audio_to_text_R@1"] == (cosines.argmax(1) == truth).double().mean()
    assert found["text_to_audio_R@1"] == pytest.approx(hits[0].mean().item())
    assert found["text_to_audio_mAP@10"] == pytest.approx(precisions.mean().item())


def test_a_label_only_set_has_no_capped_recall(table, model_folder):
    def scores(source, **given):
        return evaluate_model(model_folder, source, bootstrap=0, workers=0, **given)

    labelled = f"{table}::caption-column="
    found, capped = scores(labelled), scores(labelled, shared_captions="compete")
    assert found["sounds/audio_to_text_R@1"] == pytest.approx(found["sounds/zero_shot_acc"])
    assert capped["sounds/audio_to_text_R@1"] == pytest.approx(found["sounds/zero_shot_acc"] / 16)
    assert "sounds/num_distinct_captions" not in scores(str(table))
