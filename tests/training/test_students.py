import json
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import soxr
import torch
from torch.nn import functional as F

import open_clap
from open_clap import InputError, Library
from open_clap.config import TrainingNotes
from tests.support.gradients_of_methods import first_gradient
from tests.support.models import TINY_FLAGS, tiny_model
from tests.support.ranks import spawn
from tests.support.runs import (
    QUICK,
    assert_identical,
    column,
    flags,
    prepare,
    pretrain,
    train,
    unfinish,
    weights,
)
from tests.support.sounds import PITCHES, tone, write_sounds
from tests.support.sources import write_tar
from training import evaluate_model
from training.cli.main import call
from training.settings.flags import parse_settings

AUDIO = "--config distill --audio-width 32 --clip-seconds 0.8 --sample-rate 8000 --fmax 4000"
AUDIO += " --fft-samples 256 --hop-samples 160 --mels 32 --min-views 60"
TEXT = "--config distill-text --tmodel text-transformer --text-width 16 --text-depth 1"
GERMAN = {"low hum": "tiefes Brummen", "middle tone": "mittlerer Ton", "high whistle": "Pfeifen"}


@pytest.fixture(scope="module")
def teacher(table, tmp_path_factory):
    """It has learned to tell the three kinds of tone apart."""
    rows = (line.split(",") for line in table.read_text().splitlines())
    (labels := table.with_name("labels.csv")).write_text("".join(f"{a},{b}\n" for a, _, b in rows))
    extra = "--max-steps 60 --lr 0.01 --prompt {} --time-masks 0 --mel-masks 0 --gain-db 8"
    extra += " --projection linear --optimizer muon --loss multi-positive --save-frequency 0"
    train(labels, folder := tmp_path_factory.mktemp("teacher") / "run", f"{extra} --log-every 50")
    return folder


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    write_sounds(folder := tmp_path_factory.mktemp("unlabelled"), clips=42).unlink()
    return folder


def arguments(kind, teacher, data, output, extra=""):
    fixed = f"--teacher {teacher} --train-data {data} --output {output} --device cpu"
    return f"{kind} {QUICK} --precision fp32 --report-to= {fixed} {extra}".split()


def distil(*given):
    return pretrain(parse_settings(arguments(*given)))


@pytest.fixture(scope="module")
def student(teacher, unlabelled, tmp_path_factory):
    folder = tmp_path_factory.mktemp("student") / "run"
    extra = "--max-steps 40 --val-frequency 0 --save-frequency 0 --log-every 50 --mel-masks 0"
    extra += " --audio-width 64"
    return folder, distil(AUDIO, teacher, unlabelled, folder, extra)


def side(folder, name):
    return {key: one for key, one in weights(folder).items() if key.startswith(name)}


def test_a_student_of_unlabelled_audio_is_a_whole_model(student, teacher, table):
    folder, result = student
    assert_identical(side(folder, ("text_", "logit")), side(teacher, ("text_", "logit")))
    assert evaluate_model(folder, table, bootstrap=0)["sounds/zero_shot_acc"] > 0.9
    assert result["held-out/num_samples"] == 2 and result["held-out/teacher_audio_cosine"] > 0.8
    for name, run in (("student", folder), ("teacher", teacher)):
        assert result[f"{name}/parameters"] == sum(x.numel() for x in side(run, "audio_").values())
        assert result[f"{name}/per_second"] > 0


def test_agreement_is_with_the_teachers_embeddings(teacher, unlabelled, table, tmp_path):
    few = write_sounds(tmp_path / "few", clips=7).parent
    (few / "sounds.csv").unlink()
    result = distil(AUDIO, teacher, unlabelled, tmp_path / "run", f"--val-data {few} {table}")
    paths = sorted(few.glob("*.wav"))
    own, taught = (open_clap.load(one).embed_audio(paths) for one in (tmp_path / "run", teacher))
    cosine, best = F.cosine_similarity(own, taught).mean(), (own @ taught.T).argmax(1)
    assert result["few/teacher_audio_cosine"] == pytest.approx(cosine.item(), abs=1e-5)
    assert result["few/teacher_audio_R@1"] == pytest.approx(np.mean(best.numpy() == range(7)))
    assert {"sounds/zero_shot_acc", "sounds/teacher_audio_cosine"} <= result.keys()


def test_a_student_queries_its_teachers_library(student, teacher, unlabelled, tmp_path, table):
    call("index", [f"--pretrained={teacher}", str(unlabelled), f"--output={tmp_path}/all"], "")
    own, taught = (Library(tmp_path / "all", model) for model in (student[0], teacher))
    assert own.search("low hum") == taught.search("low hum")
    example = tone(PITCHES["high_whistle"], 0.7, 16000) + np.random.RandomState(0).randn(11200) / 50
    hits = own.search(example.astype("f"), top=5, sample_rate=16000)
    assert {int(hit.path.rpartition("/")[2][:-4]) % 3 for hit in hits} == {2}
    train(table, tmp_path / "tuned", f"--pretrained {teacher} --freeze-text-side --max-steps 1")
    with pytest.raises(InputError, match="was made by other weights"):
        Library(tmp_path / "all", tmp_path / "tuned").search("low hum")


def test_the_teacher_hears_the_students_audio_at_its_own_rate(teacher, unlabelled):
    extra = (
        "--no-cache-frozen --data-filling pad --reverb-folder {0} --lowpass-hz 3000 --gain-db 20"
    )
    batch = next(prepare(arguments(AUDIO, teacher, unlabelled, "x", extra.format(unlabelled)))[1])
    (taught,) = batch.teachers
    assert len({*batch.lengths.tolist()}) > 6
    for own, length, theirs, more in zip(
        batch.audio, batch.lengths, taught.audio, taught.lengths, strict=True
    ):
        expected = torch.from_numpy(soxr.resample(theirs[:more].numpy(), 16000, 8000))
        torch.testing.assert_close(own[:length], expected[:length])


@torch.no_grad()
def test_stored_targets_are_those_of_the_views_in_each_epoch(teacher, unlabelled, tmp_path):
    state, live, data = prepare(arguments(AUDIO, teacher, unlabelled, "unused", "--max-steps 10"))
    model, heard = open_clap.load(teacher), [one.teachers[0] for one in live]
    expected = [model.pool_clips(one.audio, one.lengths, None) for one in heard]
    state.task.cache_frozen(state.task.model, tmp_path)
    stored = [one.teachers[0].audio_pooled for one in state.task.batches(range(10))]
    torch.testing.assert_close(stored, expected, atol=1e-4, rtol=1e-4)
    assert data.order.clips == len(torch.cat(stored).unique(dim=0)) == 60


def test_a_student_resumes_exactly_and_views_are_made_once(
    teacher, unlabelled, tmp_path, clips_run
):
    run = partial(distil, AUDIO, teacher, unlabelled)
    run(tmp_path / "run", "--save-every 3 --no-eval")
    whole, timed = weights(tmp_path / "run"), clips_run["clips"] - 60
    unfinish(tmp_path / "run", keep_step=3)
    run(tmp_path / "run", "--save-every 3 --no-eval")
    assert_identical(weights(tmp_path / "run"), whole)
    assert clips_run["clips"] == 60 + 2 * timed


def test_remote_shards_with_no_captions_teach_as_they_stream(teacher, unlabelled, server, tmp_path):
    clips = [(path.name, path.read_bytes()) for path in sorted(unlabelled.glob("*.wav"))]
    for number in range(3):
        write_tar(tmp_path / f"{number}.tar", clips[number::3])
    extra = "--no-cache-frozen --min-views none --train-num-samples 42 --max-steps 3"
    distil(AUDIO, teacher, f"{server.url}/{{0..2}}.tar", tmp_path / "run", extra)
    assert sum(column(tmp_path / "run", "bad_clips")) == 0 < column(tmp_path / "run", "loss")[-1]


@pytest.fixture(scope="module")
def translations(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "translations.csv"
    rows = [f"{n},{en},{de},44100" for n in range(14) for en, de in GERMAN.items()]
    path.write_text("\n".join(["id,English,de,sr", *rows]))
    return path


def test_a_text_student_learns_translations(teacher, translations, table, tmp_path):
    extra = "--no-freeze-text --max-steps 100 --val-frequency 0 --save-frequency 0 --lr 0.01"
    extra += f" --optimizer muon --log-every 50 --val-data {table} {translations}"
    result = distil(TEXT, teacher, translations, tmp_path / "run", extra)
    assert_identical(side(tmp_path / "run", "audio_"), side(teacher, "audio_"))
    assert result["translations/teacher_text_R@1"] == 1 and "sounds/zero_shot_acc" in result
    clips = [table.with_name(f"{number}.wav") for number in range(3)]
    scores = open_clap.load(tmp_path / "run").classify(clips, [*GERMAN.values()])
    assert [next(iter(one)) for one in scores] == [*GERMAN.values()]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.txt",
            '\ufeffa dog, "Rex"\r\n\r\nrain\tRegen\r\n',
            [['a dog, "Rex"'], ["rain", "Regen"]],
        ),
        ("a.txt", "dog\n\tWind\n---\nrain\n", [["dog"], ["rain"]]),
        ("a.csv", "caption,note\ndog,x\nrain,y", [["dog"], ["rain"]]),
        ("a.csv", "German;en\nHund;dog\n;rain\nWind;", [["dog", "Hund"], ["rain"]]),
        ("a.tsv", "english\tnon_english\ndog\t狗\nrain\t雨", [["dog", "狗"], ["rain", "雨"]]),
        (
            "a.jsonl",
            '{"translation": {"de": "Hund", "en": "dog"}}\n{"translation": {"en": "rain"}}',
            [["dog", "Hund"], ["rain"]],
        ),
    ],
)
def test_files_of_sentences(teacher, tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    extra = "--global-batch-size 2 --max-bad-fraction 0.5"
    _, batches, data = prepare(arguments(TEXT, teacher, tmp_path / name, "unused", extra))
    assert [data.sources[0].annotations(row).captions for row in range(2)] == expected
    read = {bytes(row[1:-1]).decode() for one in batches for row in _rows(one.teachers[0])}
    assert read == {first for first, *_ in expected}


def test_the_commonest_words_are_taught_as_labels(translations, tmp_path):
    (model := tiny_model()).notes = TrainingNotes(prompts=("I hear {}.",))
    open_clap.save(model, tmp_path / "teacher")
    data = prepare(arguments(TEXT, tmp_path / "teacher", translations, "unused", "--no-eval"))[2]
    taught = {tuple(data.sources[1].annotations(row).captions) for row in range(8)}
    words = [*" ".join(GERMAN).split(), "middle tone", "high whistle"]
    assert taught == {(f"I hear {one}.", one) for one in words}


def _rows(batch):
    return [row[kept].tolist() for row, kept in zip(batch.ids, batch.mask, strict=True)]


def test_a_frozen_encoder_with_stored_outputs_learns_as_one_that_runs(
    teacher, translations, tmp_path
):
    for name, extra in (("stored", ""), ("run", "--no-cache-frozen")):
        result = distil(TEXT, teacher, translations, tmp_path / name, extra)
    curves = [column(tmp_path / name, "loss") for name in ("stored", "run")]
    assert curves[0] == pytest.approx(curves[1], abs=1e-5) and curves[0][-1] < curves[0][0]
    assert result["held-out/num_samples"] == 2


def test_several_teachers_give_the_mean_of_their_similarities(teacher, table, tmp_path):
    open_clap.save(tiny_model(embed_dim=8, sample_rate=22050), other := tmp_path / "other")
    extra = f"--teacher {teacher} {other} --teacher-weight 1 --time-masks 0 --mel-masks 0"
    state, batches, _ = prepare(flags(table, "unused", extra))
    batch, models = next(batches), [open_clap.load(teacher), open_clap.load(other)]

    def cosines(model, own):
        return model.encode_audio(own.audio, own.lengths) @ model.encode_text(own.ids, own.mask).T

    mean = sum(map(cosines, models, batch.teachers)) / 2
    targets = mean * sum(one.logit_scale_a.exp() for one in models) / 2
    logits = cosines(state.task.model, batch) * state.task.model.logit_scale_a.exp()
    ways = (
        F.cross_entropy(logits, targets.softmax(1)),
        F.cross_entropy(logits.T, targets.T.softmax(1)),
    )
    loss = state.task.global_terms(state.task.forward(state.parallel, batch, True), batch)
    torch.testing.assert_close(loss["teacher"].mean(), sum(ways) / 2)


@pytest.mark.parametrize("extra", ["--micro-batch-size 4", "--parallel fsdp"])
def test_two_ranks_give_the_gradient_of_one(teacher, model_folder, table, tmp_path, extra):
    (all_terms := tmp_path / "all.yaml").write_text(
        "losses: [infonce, teacher, teacher-audio, {name: teacher-text, weight: 2}]"
    )
    methods = [
        f"{AUDIO} --no-cache-frozen",
        f"{TEXT} --no-freeze-text --no-cache-frozen",
        f"--config {all_terms} {' '.join(TINY_FLAGS)} --teacher {model_folder} --gain-db 6 --mixup",
    ]
    given, env = arguments("", teacher, table, tmp_path / "seen"), {"METHODS": "|".join(methods)}
    spawn([*given, *extra.split()], 2, "tests.support.gradients_of_methods", env=env)
    expected = {method: first_gradient([*given, *method.split()]) for method in methods}
    torch.testing.assert_close(torch.load(tmp_path / "seen"), expected, atol=1e-5, rtol=1e-4)


def test_the_audio_tower_of_trained_weights_can_be_swapped(table, tmp_path):
    start, run = tmp_path / "start", tmp_path / "run"
    open_clap.save(tiny_model(frame_head=True), start / "model")
    given = f"--pretrained {start} --amodel small-cnn --audio-width 8 --freeze-text-side"
    given += f" {QUICK} --max-steps 1 --clip-seconds 1 --train-data {table} --output {run}"
    pretrain(parse_settings(given.split()))
    model = open_clap.load(run)
    assert model.config.front_end.sample_rate == 48000 and not model.frame_head
    assert_identical(side(run, "text_"), side(start, "text_"))


@pytest.mark.parametrize(
    ("kind", "extra", "message"),
    [
        (AUDIO, "--teacher {other}", "each teacher has a space of its own"),
        (AUDIO, "--pretrained {other}", "text side is not the teacher's"),
        (AUDIO, "--embed-dim 8", "do not fit the model"),
        (TEXT, "--gain-db 3", "--gain-db has no effect on a text student"),
        (TEXT, "", "have no captions or labels"),
    ],
)
def test_refusals(teacher, model_folder, unlabelled, tmp_path, kind, extra, message):
    with pytest.raises(InputError, match=message):
        distil(kind, teacher, unlabelled, tmp_path / "run", extra.format(other=model_folder))


def test_an_int8_export_with_labels_is_small_and_is_scored(student, table, tmp_path):
    labels, folder = [*PITCHES], tmp_path / "edge"
    given = ["--format=onnx", "--int8", f"--output={folder}", "--labels", *labels]
    call("export", [f"--pretrained={student[0]}", *given], "")
    tensors = onnx.load(folder / "audio.onnx").graph.initializer
    in_8_bits = sum(np.prod(one.dims) for one in tensors if one.data_type == onnx.TensorProto.INT8)
    assert in_8_bits > 0.8 * student[1]["student/parameters"]
    assert not (folder / "text.onnx").exists()

    model, known = open_clap.load(student[0]), json.loads((folder / "labels.json").read_text())
    clip = tone(700, 0.8, 8000) + np.random.RandomState(0).randn(6400).astype("f") / 50
    (row,) = onnxruntime.InferenceSession(folder / "audio.onnx").run(None, {"waveform": clip[None]})
    logits = torch.tensor(known["logit_scale"] * row[0] @ np.array(known["embeddings"]).T)
    chances = dict(zip(known["labels"], logits.softmax(0).tolist(), strict=True))
    assert chances == pytest.approx(model.classify(clip, labels, sample_rate=8000), abs=0.02)

    def scored(name, *more):
        return call("zero-shot", [f"--pretrained={name}", f"--val-data={table}", *more], "")

    found, expected = (scored(one)["sounds/zero_shot_acc"] for one in (folder, student[0]))
    assert found == pytest.approx(expected, abs=0.03)
    with pytest.raises(InputError, match="knows only the texts of its --labels"):
        scored(folder, "--prompt=a {}")
    with pytest.raises(InputError, match="has no weights to start from"):
        train(table, tmp_path / "run", f"--pretrained {folder}")
