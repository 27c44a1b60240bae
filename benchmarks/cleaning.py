"""Swap a third of ESC-10's captions, and see what `training.score` finds, gains and costs.

Prints a JSON object. Finished training runs are kept.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import open_clap
from open_clap.audio.decode import read_audio, resample
from open_clap.audio.encode import encode_losslessly, to_16_bits
from open_clap.audio.recording import Recording
from open_clap.inference import batched
from open_clap.search.copies import RATE, Originals, fingerprint, sort_hashes
from training.reporting.examples import as_mp3

MODEL = "--pretrained=laion/clap-htsat-fused"
THRESHOLD = 0.2


def command(*words: object) -> dict[str, Any]:
    """Run a module, and add its `seconds` and its `peak_mb` to its result."""
    started, full = time.perf_counter(), [sys.executable, "-m", *map(str, words)]
    process = subprocess.Popen(full, stdout=subprocess.PIPE)
    assert process.stdout
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(full)} failed")
    costs = {"seconds": time.perf_counter() - started, "peak_mb": usage.ru_maxrss * 1024 / 1e6}
    return json.loads(printed) | costs


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def write(path: Path, rows: list[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_noisy(esc10: Path, path: Path) -> Path:
    rows, draw = read(esc10 / "all.csv"), random.Random(0)
    labels, swapped = sorted({row["label"] for row in rows}), draw.sample(rows, len(rows) // 3)
    noisy = []
    for row in rows:
        label = (
            draw.choice([x for x in labels if x != row["label"]])
            if row in swapped
            else row["label"]
        )
        noisy.append(
            {
                "audio": esc10.absolute() / row["audio"],
                "caption": f"This is a sound of {label.replace('_', ' ')}.",
                "fold": row["fold"],
                "swapped": int(row in swapped),
            }
        )
    return write(path, noisy)


def finding(esc10: Path, output: Path) -> dict[str, Any]:
    """Score the noisy table, and embed the same files. Both times include starting up."""
    noisy = write_noisy(esc10, output / "noisy.csv")
    scoring = command("training.score", noisy, MODEL, f"--output={output}/scored.csv")
    embedding = command("open_clap", "embed", esc10 / "audio", MODEL, f"--output={output}/all.npz")
    rows = read(output / "scored.csv")
    truth, scores = ([float(row[name]) for row in rows] for name in ("swapped", "clap_score"))
    return {
        "auroc": 1 - roc_auc_score(truth, scores),
        "seconds": {"score": scoring["seconds"], "embed": embedding["seconds"]},
    }


def training(esc10: Path, output: Path) -> dict[str, Any]:
    """Train `small` on folds 1 and 2 with and without the low scores, and compare on fold 3."""
    for name, more in {"noisy": "", "filtered": f"::where=clap_score>{THRESHOLD}"}.items():
        data = f"--train-data={output}/scored.csv::where=fold=1,2{more}"
        command("training.main", "--config=small", data, f"--output={output / name}")
    models = output / "noisy", output / "filtered"
    found = command("training.compare", "--pretrained", *models, f"--val-data={esc10}/test.csv")
    return {key: value for key, value in found.items() if "zero_shot_acc" in key}


def tiny_model(output: Path) -> Path:
    if not (model := output / "tiny").exists():
        sizes = {
            f"{side}_{x}": n for side in ("audio", "text") for x, n in (("width", 32), ("depth", 1))
        }
        config = open_clap.model_config(
            amodel="patch-transformer", tmodel="text-transformer", **sizes
        )
        open_clap.save(open_clap.create_model(config), model)
    return model


def copies(esc10: Path, output: Path) -> dict[str, Any]:
    """Count the altered copies that are found at their offsets, and the clips that are wrongly."""
    # A name is a fold, a recording and a take. One take of each recording is kept.
    takes = {path.name.rsplit("-", 1)[0]: path for path in sorted(esc10.glob("audio/*"))}
    files, rate = [path.absolute() for path in takes.values()], 48000
    rows: list[dict[str, Any]] = [
        {"audio": path, "label": "original", "of": "", "at": 0} for path in files
    ]
    for number, path in enumerate(files[::4]):
        clip, around = read_audio(path, rate), read_audio(files[4 * number + 1], rate)[::-1]
        changes: dict[str, tuple[Any, int | None, float]] = {
            "MP3 at 64 kbit/s": (as_mp3(torch.from_numpy(clip), rate), None, 0),
            "6 dB quieter": (clip / 2, rate, 0),
            "without its first 0.1 s": (clip[rate // 10 :], rate, 0.1),
            "resampled to 16 kHz": (resample(clip, rate, 16000), 16000, 0),
            "inside a longer one": (
                np.concatenate([around, clip, around]),
                rate,
                -len(around) / rate,
            ),
        }
        for kind, (changed, new_rate, at) in changes.items():
            suffix = ".mp3"
            if new_rate:
                suffix, changed = encode_losslessly(to_16_bits(changed)[:, None], new_rate)
            (copy := output.absolute() / f"copy{len(rows)}{suffix}").write_bytes(changed)
            rows.append({"audio": copy, "label": kind, "of": path, "at": at})
    counts, model = {}, f"--pretrained={tiny_model(output)}"
    # One kind at a time, so that no copy is found by way of another.
    for kind in dict.fromkeys(row["label"] for row in rows[len(files) :]):
        table = write(output / "copies.csv", [x for x in rows if not x["of"] or x["label"] == kind])
        command("training.score", table, model, "--duplicates", f"--output={output}/found.csv")
        found = read(output / "found.csv")
        right = sum(
            row["duplicate_of"] == row["of"]
            and abs(float(row["duplicate_offset"]) - float(row["at"])) < 0.01
            for row in found[len(files) :]
        )
        wrong = sum(row["duplicate_of"] not in ("", row["of"]) for row in found)
        counts[kind] = f"{right} of {len(found) - len(files)}, and {wrong} wrongly"
    return counts


TURN_CLIPS = 250


def searching(count: int) -> Iterator[None]:
    """Fingerprint and look up clips of one second of noise, pausing after each turn."""
    random, prints = np.random.default_rng(0), []
    for some in batched(range(count), TURN_CLIPS):
        clips = (random.standard_normal(RATE, np.float32) for _ in some)
        prints += [fingerprint(Recording.in_memory(clip)) for clip in clips]
        yield
    starts = np.cumsum([0, *(len(one.grain) for one in prints)])
    keys = sort_hashes((one.peaks for one in prints), sum(len(x.peaks) for x in prints), starts)
    originals = Originals(prints.__getitem__, starts, keys)
    for some in batched(range(count), TURN_CLIPS):
        assert not any(originals.find(prints[at], at) for at in some)
        yield


def growth(*_: Path) -> dict[str, Any]:
    """Time one large set and ten small ones. They take turns, as the machine's speed drifts."""
    # The first call imports SciPy.
    fingerprint(Recording.in_memory(torch.zeros(1)))
    jobs = {1000: chain(*map(searching, [1000] * 10)), 10_000: searching(10_000)}
    seconds = dict.fromkeys(jobs, 0.0)
    for count in [*jobs] * (2 * 10_000 // TURN_CLIPS):
        started = time.process_time()
        next(jobs[count])
        seconds[count] += time.process_time() - started
    return {"seconds_by_clips": {"1000": seconds[1000] / 10, "10000": seconds[10_000]}}


def memory(_: Path, output: Path) -> dict[str, Any]:
    """Score tables of very short stretches, each with its own caption, with a small model."""
    model = tiny_model(output)
    suffix, content = encode_losslessly(np.random.RandomState(0).rand(48000, 1).astype("f"), 48000)
    (audio := output / f"noise{suffix}").write_bytes(content)
    peaks = {}
    for count in (4000, 40000):
        rows = [{"audio": audio.name, "caption": n, "end": 0.03 + n / 1e7} for n in range(count)]
        given = write(output / "long.csv", rows), f"--pretrained={model}", "--eval-batch-size=64"
        peaks[str(count)] = command("training.score", *given, f"--output={output}/o.csv")["peak_mb"]
    return {"peak_mb_by_rows": peaks}


def main() -> None:
    # A child's peak memory starts at its parent's, so the parts that grow this one come last.
    parts = {one.__name__: one for one in (finding, training, memory, copies, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("esc10", type=Path, help="has all.csv, test.csv and audio/")
    parser.add_argument("--output", type=Path, default=Path("logs/cleaning"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    flags = parser.parse_args()
    flags.output.mkdir(parents=True, exist_ok=True)
    print(json.dumps({name: parts[name](flags.esc10, flags.output) for name in flags.parts}))


if __name__ == "__main__":
    main()
