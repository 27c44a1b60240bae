"""A crop's labels are checked against the tones in its audio, and times against their files."""

import json

import pytest
import torch

from open_clap import InputError
from open_clap.audio.logmel import LogMel
from tests.support.evaluations import run
from tests.support.events import RATE, with_tones
from tests.support.runs import assert_identical, column, flags, keywords, prepare, train
from tests.support.sounds import PITCHES, tone, write_wav
from tests.support.sources import reader
from training import Trainer
from training.tasks.probe import ProbeTask

EVENTS = [(1, 1.4, "low_hum"), (14, 17, "middle_tone"), (27, 27.3, "high_whistle")]
HEADER = "filename,onset,offset,event_label"
FILES = range(12)


def write_table(path, events=lambda _: EVENTS):
    rows = (",".join(map(str, [f"{file}.wav", *one])) for file in FILES for one in events(file))
    path.write_text("\n".join([HEADER, *rows]))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Recordings of 28 s whose events are far apart, described in several forms."""
    folder = tmp_path_factory.mktemp("long")
    for file in FILES:
        write_wav(folder / f"{file}.wav", with_tones(28, EVENTS, seed=file), RATE)
        (folder / f"{file}.txt").write_text("".join(f"{a}\t{b}\t{c}\n" for a, b, c in EVENTS))
    table = write_table(folder / "events.csv")
    write_table(folder / "ms.csv", lambda _: [(1000 * a, 1000 * b, c) for a, b, c in EVENTS])
    write_table(folder / "ms_from_0.csv", lambda _: [(0, 1400, "low_hum")])
    write_table(folder / "few.csv", lambda file: EVENTS + [(29, 30, "low_hum")] * (file == 3))
    phrases = [{"phrase": label, "segments": [[a, b]]} for a, b, label in EVENTS]
    rows = (json.dumps({"audio": f"{file}.wav", "phrases": phrases}) for file in FILES)
    (folder / "phrases.jsonl").write_text("\n".join(rows))
    run("pack", f"{table} --output {folder}/packed/audio")
    front_end = "--sample-rate 16000 --fft-samples 512 --fmax 8000"
    run("pack", f"{table} --features {front_end} --output {folder}/packed/mels")
    return folder


def tones_in(audio, speed=1.0):
    """Name the tones in a waveform or in log-mels, by the loudest frame of each one's band."""
    log_mel = LogMel(reader().front_end)
    frames = audio.float() if audio.ndim == 2 else log_mel(audio[None])[0]
    pure = (torch.from_numpy(tone(speed * hertz, 0.1, RATE)) for hertz in PITCHES.values())
    levels = (log_mel(one[None])[0].mean(0).max(0) for one in pure)
    pairs = zip(PITCHES, levels, strict=True)
    return {name for name, (top, band) in pairs if frames[:, band].max() > top - 12}


def captions_of(batch):
    return [bytes(token for token in row if token < 256).decode() for row in batch.ids.tolist()]


def batches(source, extra=""):
    return [*prepare(flags(source, "unused", f"--prompt {{}} --max-steps 3 {extra}"))[1]]


@pytest.mark.parametrize(
    ("source", "extra", "speed"),
    [
        *((one, "", 1) for one in ("*.txt", "phrases.jsonl", "packed/audio", "packed/mels")),
        ("events.csv", "--enable-fusion --amodel PANN-nano", 1),
        ("events.csv", "--speed-factor 0.5", 0.5),
        ("events.csv", "--loss frames --speed-factor 0.5", 0.5),
    ],
)
def test_a_crop_has_the_labels_and_the_caption_of_what_sounds_in_it(folder, source, extra, speed):
    heard = set()
    for batch in batches(folder / source, extra):
        for audio, labels, caption in zip(
            batch.audio, batch.labels, captions_of(batch), strict=True
        ):
            assert {*labels} == tones_in(audio, speed)
            assert caption == (labels[0].replace("_", " ") if labels else "background noise")
            heard.add((*labels,))
    assert () in heard if "frames" in extra else heard == {(one,) for one in PITCHES}


def test_so_has_a_crop_from_a_stream(folder, server, tmp_path):
    (tmp_path / "shards").symlink_to(folder / "packed/audio")
    for batch in batches(f"{server.url}/shards/"):
        assert [*map(set, batch.labels)] == [*map(tones_in, batch.audio)]


def test_a_label_with_no_times_holds_throughout(folder):
    table = write_table(folder / "partly.csv", lambda _: [*EVENTS, ("", "", "forest")])
    for batch in batches(table):
        assert [*map(set, batch.labels)] == [tones_in(one) | {"forest"} for one in batch.audio]


def test_a_mixture_has_the_captions_of_both_crops(folder):
    for batch in batches(folder / "events.csv", "--mixup"):
        for row, audio in enumerate(batch.audio):
            both = {*batch.labels[row], *batch.labels[row + batch.partner_offsets[row]]}
            assert set() < tones_in(audio) <= both and len(both) <= 2


@pytest.mark.parametrize("loss", ["ce", "bce"])
def test_a_probes_targets_are_the_crops(folder, model_folder, tmp_path, monkeypatch, loss):
    """The whistle is no class, so some crops have none."""
    seen, real = [], ProbeTask.global_terms
    monkeypatch.setattr(ProbeTask, "global_terms", lambda *a: seen.append(a[2]) or real(*a))
    (tmp_path / "classes.txt").write_text("\n".join(classes := ["low_hum", "middle_tone"]))
    data = f"--train-data {folder}/events.csv --val-data {folder}/events.csv --lp-loss {loss}"
    extra = f"--class-label-path {tmp_path}/classes.txt --max-steps 2 --global-batch-size 12"
    run("linear_probe", f"--pretrained {model_folder} {data} {extra} --output {tmp_path}/run")
    expected = [[one in tones_in(x) for one in classes] for batch in seen for x in batch.audio]
    assert torch.cat([batch.targets for batch in seen]).tolist() == expected
    assert [False, False] in expected


def test_stored_views_and_captions_are_those_of_the_crops(folder, model_folder, tmp_path):
    extra = f"--pretrained {model_folder} --freeze-audio --freeze-text --cache-views 2"
    extra += " --time-masks 0 --mel-masks 0 --max-steps 3 --cache-frozen"
    # The same files with other times must not get the first table's views from the store.
    for name, events in (("first", EVENTS[:2]), ("second", EVENTS[1:])):
        table = write_table(folder / f"{name}.csv", lambda _, events=events: events)
        train(table, tmp_path / name, extra)
        state, _, data = prepare(flags(table, "unused", extra))
        state.task.model.eval()
        batch = next(data.training_batches(state.task.model, range(1)))
        assert [*map(set, batch.labels)] == [*map(tones_in, batch.audio)]
        outputs = state.task.forward(state.task.model, batch, False)
        loss = state.task.weighted_sum(state.task.global_terms(outputs, batch)).mean()
        assert column(tmp_path / name, "loss")[0] == pytest.approx(loss.item(), rel=1e-4)


def test_scenes_find_events_that_are_far_apart(folder):
    assert all(all(batch.labels) for batch in batches(f"scenes:{folder}/events.csv"))


def test_ignored_times_leave_a_clip_all_its_labels(folder, tmp_path):
    for batch in batches(folder / "ms.csv", "--label-times ignore"):
        assert all(labels == [*PITCHES] for labels in batch.labels)
    run("pack", f"{folder}/ms.csv --label-times ignore --output {tmp_path}")
    assert all(batch.labels == ([*PITCHES],) * 12 for batch in batches(tmp_path))


JOBS = {
    "contrastive": lambda table, *_: batches(table),
    "frames": lambda table, *_: batches(table, "--loss frames"),
    "scenes": lambda table, *_: batches(f"scenes:{table}"),
    "validation": lambda table, *_: batches(
        table.with_name("events.csv"), f"--loss frames --val-data {table}"
    ),
    "detection": lambda table, model, _: run(
        "detection", f"--pretrained {model} --val-data {table} --detection-hop 1"
    ),
    "pack": lambda table, _, output: run("pack", f"{table} --output {output}"),
}


@pytest.mark.parametrize("job", JOBS)
def test_late_events_are_refused_or_if_few_counted_and_named(
    folder, model_folder, tmp_path, caplog, capsys, job
):
    for name, count in (("ms", 36), ("ms_from_0", 12)):
        with pytest.raises(InputError, match=f"{count} of {count} events lie beyond the end"):
            JOBS[job](folder / f"{name}.csv", model_folder, tmp_path)
    assert not [*tmp_path.iterdir()]
    result = JOBS[job](folder / "few.csv", model_folder, tmp_path)
    said = caplog.text + capsys.readouterr().err
    assert "1 of 37 events lie beyond" in said
    assert "3.wav: has 'low_hum' from 29 to 30 s, but ends at 28 s" in said
    if job in ("detection", "pack"):
        assert 'num_events_beyond_end": 1' in json.dumps(result)


def test_a_data_set_in_milliseconds_is_refused_as_it_is_read(tmp_path):
    row = {"audio": (with_tones(2, []), RATE), "onset": 500, "offset": 900, "label": "low_hum"}
    with pytest.raises(InputError, match="but ends at 2 s, so its times are not in seconds"):
        Trainer(**keywords(torch.utils.data.Subset([row], [0] * 12), tmp_path)).fit()


@pytest.mark.parametrize(("kind", "extra"), [("", "--loss frames"), ("scenes:", "")])
def test_a_table_with_no_event_is_refused(folder, kind, extra):
    table = write_table(folder / "empty.csv", lambda _: [("", "", "")])
    with pytest.raises(InputError, match="has no event"):
        batches(f"{kind}{table}", extra)


def test_a_crowded_recording_gives_the_batches_that_a_list_of_its_events_does(folder, monkeypatch):
    events = [(at / 8, at / 8 + 0.4 * (1 + at % 2), f"c{at % 7}") for at in range(200)]
    source = f"scenes:{write_table(folder / 'crowded.csv', lambda _: events)}"
    ours = batches(source, "--loss frames --max-steps 1")[0]
    for module in ("source", "table"):
        monkeypatch.setattr(f"training.data.{module}.MANY_EVENTS", 1000)
    assert_identical(batches(source, "--loss frames --max-steps 1")[0].tensors(), ours.tensors())
