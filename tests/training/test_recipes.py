"""The shipped configs, on real audio."""

import json
import math
from dataclasses import replace

import pytest

from tests.support.ranks import spawn
from tests.support.runs import column, pretrain, records
from tests.support.sounds import tone, write_wav
from tests.support.sources import write_files
from training.settings.flags import parse_settings


def data(folder):
    return ["--train-data", folder / "train.csv", "--val-data", folder / "test.csv"]


def test_fast_learns_spoken_digits_on_two_processes(recordings, tmp_path):
    arguments = ["--config=fast", *data(recordings / "fsdd"), "--val-every=0", "--workers=0"]
    result = spawn([*arguments, "--output", tmp_path], 2)
    metrics = json.loads(result.stdout)
    assert metrics["test/num_samples"] == 300 and metrics["test/zero_shot_acc"] >= 0.95


def test_small_tuned_is_small_with_muon():
    plain = parse_settings(["--config=small"])
    assert plain.optim.optimizer == "adamw"
    tuned = replace(plain, optim=replace(plain.optim, optimizer="muon"))
    assert parse_settings(["--config=small-tuned"]) == tuned


@pytest.mark.big
def test_htsat_tiny_roberta_takes_steps(recordings, published, tmp_path):
    published("roberta-base")
    arguments = "--config htsat-tiny-roberta --batch-size 2 --max-steps 2 --log-every 1 --workers 1"
    table = recordings / "esc10" / "train.csv"
    spawn([*arguments.split(), "--train-data", table, "--output", tmp_path])
    assert column(tmp_path, "loss") == pytest.approx([math.log(2)] * 2, abs=0.3)
    assert min(column(tmp_path, "grad_norm")) > 0


def test_wavcaps_leaves_out_the_test_clips_of_a_miniature(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = {
        "AudioSet_SL": "as",
        "BBC_Sound_Effects": "bbc",
        "FreeSound": "fsd",
        "SoundBible": "sb",
    }
    tables, clips = {}, []
    for part, short in parts.items():
        stems = [f"Yv{n}" if short == "as" else f"{short}{n}" for n in range(3)]
        rows = [{"id": stem + ".wav" * (short == "as"), "caption": stem} for stem in stems]
        rows = [{**row, "audio": "wav_path", "duration": 1} for row in rows]
        tables[f"WavCaps/json_files/{part}/{short}_final.json"] = json.dumps({"data": rows})
        clips += [f"WavCaps/audio/{part}/deep/{stem}.wav" for stem in stems]
    lists = {"test_ac": {"AudioSet": ["Yv0.wav"]}, "ub8k_esc50_vggsound": {"FreeSound": ["fsd1"]}}
    for name, listed in lists.items():
        tables[f"WavCaps/json_files/blacklist/blacklist_exclude_{name}.json"] = json.dumps(listed)
    for split, videos in {"train": ["v7", "v8"], "test": ["v0", "v9"]}.items():
        rows = "".join(f"1,{video},30,a {video}\n" for video in videos)
        tables[f"audiocaps/{split}.csv"] = f"audiocap_id,youtube_id,start_time,caption\n{rows}"
        clips += [f"audiocaps/{split}/{video}.wav" for video in videos]
    for split in ("development", "evaluation"):
        rows = "".join(f"{split}{n}.wav,a{n},b{n}\n" for n in range(2))
        tables[f"clotho_captions_{split}.csv"] = f"file_name,caption_1,caption_2\n{rows}"
        clips += [f"{split}/{split}{n}.wav" for n in range(2)]
    write_files(tmp_path, tables)
    for number, clip in enumerate(clips):
        (tmp_path / clip).parent.mkdir(parents=True, exist_ok=True)
        write_wav(tmp_path / clip, tone(200 + 50 * number, 0.3, 8000), 8000)

    small = f"--pretrained-audio {model_folder} --tmodel text-transformer --global-batch-size 14"
    pretrain(
        parse_settings(f"--config wavcaps {small} --epochs 2 --workers 0 --output run".split())
    )
    shares = {
        key: 14 * value for key, value in records(tmp_path / "run")[0].items() if "share/" in key
    }
    counts = {
        "audioset-sl": 2,
        "bbc": 3,
        "freesound": 2,
        "soundbible": 3,
        "audiocaps": 2,
        "clotho": 2,
    }
    assert shares == pytest.approx({f"share/{name}": count for name, count in counts.items()})
    assert records(tmp_path / "run", "results")[-1]["clotho-ema/num_captions"] == 4
