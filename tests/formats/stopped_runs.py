"""Write runs that stopped half-way, one for each kind of data, for later releases to resume.

Run `python -m tests.formats.stopped_runs FOLDER` in a checkout of a release. It uses only the
released interface, so that it runs there and here alike.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import evaluations
from tests.support.runs import column, records, unfinish
from tests.support.sounds import tone, write_wav
from training import Trainer

SETTINGS = {"sample_rate": 8000, "clip_seconds": 0.3, "fft_samples": 256, "hop_samples": 128}
SETTINGS |= {"fmax": 4000, "mels": 16, "embed_dim": 4}
SETTINGS |= {"amodel": "spectrogram-transformer", "tmodel": "text-transformer"}
SETTINGS |= {f"{side}_width": 4 for side in ("audio", "text")}
SETTINGS |= {f"{side}_{what}": 1 for side in ("audio", "text") for what in ("depth", "heads")}
SETTINGS |= {"global_batch_size": 4, "max_steps": 6, "save_every": 3, "log_every": 1, "warmup": 2}
SETTINGS |= {"lr": 0.02, "optimizer": "sgd", "momentum": 0, "examples": False}
SETTINGS |= {"device": "cpu", "precision": "fp32", "workers": 0}


def by_speaker(pairs, config):
    weights = pairs.embeddings.audio.new_tensor([*map(len, pairs.columns["speaker"])])
    return (weights * pairs.embeddings.audio[:, 0])[pairs.own]


by_speaker.columns = ["speaker"]


def rows():
    return [{"audio": f"clips/{n % 6}.wav", "caption": f"tone {n}", "id": n % 6} for n in range(8)]


RUNS = {
    "frozen": {"train_data": "tones.csv", "val_data": "tones.csv", "cache_frozen": True}
    | {"freeze_audio": True, "freeze_text": True, "cache_views": 2, "gain_db": 3},
    "columns": {"train_data": "tones.csv", "dataset_proportion": 0.9}
    | {"losses": ["infonce", "tests.formats.stopped_runs:by_speaker"]},
    "events": {"train_data": "events.csv", "losses": ["infonce", "frames"]},
    "folder": {"train_data": "clips", "group_by_length": True},
    "packed": {"train_data": "shards"},
    "list": {"train_data": rows},
    "iterable": {"train_data": lambda: iter(rows())},
    # With the release's default warm-up, caption length, and centres of long clips.
    "defaults": {"train_data": "long.csv", "val_data": "long.csv", "warmup": None, "lr": 100}
    | {"val_every": 1, "clip_seconds": 0.2},
}


# The release read remote shards in an order of its own, so this goes on with other numbers.
STREAMED = {"streamed": {"train_data": "pipe:cat shards/"}}


def train(name):
    own = {key: one() if callable(one) else one for key, one in (RUNS | STREAMED)[name].items()}
    given = {key: one for key, one in (SETTINGS | own).items() if one is not None}
    Trainer(**given, output=name).fit()
    scores = records(Path(name), "results") if name == "defaults" else []
    return column(Path(name), "loss") + [one["long/loss"] for one in scores]


def _write_data():
    Path("clips").mkdir()
    tones, events = ["audio,caption,speaker"], ["audio,onset,offset,event_label"]
    for clip in range(6):
        write_wav(f"clips/{clip}.wav", tone(300 + 500 * clip, 0.1 + 0.05 * clip, 8000), 8000)
        Path(f"clips/{clip}.json").write_text(json.dumps({"text": f"tone {clip}", "take": clip}))
        tones.append(f"clips/{clip}.wav,tone {clip},{'x' * clip}")
        events.append(f"clips/{clip}.wav,0.05,0.1,{'low' if clip < 3 else 'high'}")
    Path("tones.csv").write_text("\n".join([*tones, "clips/1.wav,again,other"]))
    Path("events.csv").write_text("\n".join([*events[:-1], "clips/5.wav,,,", "clips/0.wav,0,0,b"]))
    long = [f"clips/{clip}.wav,{clip} {'and then another tone ' * clip}" for clip in range(6)]
    Path("long.csv").write_text("\n".join(["audio,caption", *long]))
    evaluations.run("pack", "tones.csv --output shards")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _write_data()
        Path("expected.json").write_text(json.dumps({name: train(name) for name in RUNS}) + "\n")
        train("streamed")
        for name in RUNS | STREAMED:
            unfinish(Path(name), keep_step=3)
        unwanted = "*.html", "*.log", "struct.txt", ".lock", ".0*", "tensorboard"
        shutil.copytree(".", target, ignore=shutil.ignore_patterns(*unwanted))
