"""Train `--config detect` on esc30, and set it beside its base model's sliding windows.

Also: zero-shot on ESC-10, the search for a rooster in an hour of other sounds, and the rate at
which scenes are mixed. Takes about 45 minutes on two cores, and prints a JSON object for each part.
"""

import argparse
import json
import subprocess
import sys
import wave
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import open_clap
from benchmarks.memory import in_new_process, peak_mb
from benchmarks.scenes import RATE, clips_in, write_scenes
from open_clap.audio.decode import read_audio
from open_clap.audio.recording import Recording
from open_clap.detection import FrameScorer
from open_clap.events import smoothed
from training import evaluate_model
from training.data.data import Data
from training.data.source import Needs
from training.data.sources.catalog import Catalog
from training.data.sources.spec import Spec
from training.distributed.world import World
from training.evaluation.event_metrics import Timeline, detection_metrics
from training.settings.data import DataConfig
from training.settings.flags import parse_settings

BASE, WINDOWS, HOP = "laion/clap-htsat-fused", (0.5, 1, 2), 0.5
SCENE_SECONDS, CLIP_SECONDS = 480, 5
PARTS = ("scenes", "zero-shot", "rooster", "mixer")


def train(data: Path, run: Path) -> dict[str, Any]:
    source, started = f"scenes:{data}/esc30/all.csv::where=split=train", perf_counter()
    command = ["-m", "training.main", "--config=detect", "--train-data", source, f"--output={run}"]
    subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
    return {"training_seconds": round(perf_counter() - started)}


def on_scenes(data: Path, run: Path, folder: Path) -> Iterator[dict[str, Any]]:
    """Each set's backgrounds come from the other's recordings, and from music."""
    esc10, esc30, music = (
        data / "esc10/all.csv",
        data / "esc30/all.csv",
        data / "formats/music.flac",
    )
    sets = {
        "esc10": (
            clips_in(esc10, "fold", "3"),
            clips_in(esc30, "label", "wind", "insects", "washing_machine", "train"),
        ),
        "esc30": (
            clips_in(esc30, "split", "test"),
            clips_in(esc10, "label", "rain", "sea waves", "crackling fire"),
        ),
    }
    ours, base = (open_clap.load(one, kernels=True) for one in (run, BASE))
    for name, (clips, ambiences) in sets.items():
        backgrounds = [path for path, _ in ambiences] + [music] * (len(ambiences) // 5)
        table = write_scenes(folder / name, clips, backgrounds, SCENE_SECONDS, seed=0)
        yield {"set": name, "method": "frame head", **_scored(ours, table)}
        for window in WINDOWS:
            found = _scored(base, table, window_seconds=window, hop_seconds=HOP)
            yield {"set": name, "method": f"windows of {window:g} s", **found}


def _scored(model: open_clap.CLAP, table: Path, **windows: Any) -> dict[str, Any]:
    """Windows are also scored by a softmax over the classes, which frame scores may not use."""
    source = Catalog.create(DataConfig()).open(Spec.parse(str(table)), needs=Needs(events=True))
    items, passes = [source.item(index) for index in range(len(source))], list[int]()
    classes = source.phrases()
    sounds = [read_audio(table.with_name(Path(item.file_name).name), RATE) for item in items]
    # One recording after another would embed the phrases, and the windows' rivals, each time.
    scorer = FrameScorer.create(model, **windows)
    tower: Any = model.audio_tower
    with (
        torch.no_grad(),
        tower.patch_norm.register_forward_hook(lambda *given: passes.append(len(given[-1]))),
    ):
        columns, started = scorer.phrases(classes), perf_counter()
        found = [*scorer.scores(enumerate(map(Recording.in_memory, sounds)), columns)]
        seconds = perf_counter() - started
    ways = {"": lambda scores: scores}
    if windows:
        ways["softmax_"] = lambda scores: torch.from_numpy(scores).logit(1e-7).softmax(1).numpy()
    result = {"seconds": round(seconds, 1), "tflop": round(sum(passes) * _flops(model) / 1e12, 2)}
    for prefix, way in ways.items():
        timelines = [
            Timeline(edges, smoothed(way(scores)), items[number].annotations.events or ())
            for number, edges, scores in found
        ]
        metrics = detection_metrics(timelines, classes, 0.5)[0]
        result |= {prefix + name: round(value, 3) for name, value in metrics.items()}
    return result


def _flops(model: open_clap.CLAP) -> int:
    """Count one pass over 10 s, on a copy without our kernels, which the counter cannot see."""
    plain = open_clap.create_model(
        replace(model.config, tmodel="text-transformer", text_pooling="auto")
    ).eval()
    audio, lengths = torch.zeros(1, 10 * RATE), torch.tensor([10 * RATE])
    attention = torch.nn.attention
    with (
        torch.no_grad(),
        attention.sdpa_kernel(attention.SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        (plain.encode_frames if plain.frame_head else plain.encode_audio)(audio, lengths)
    return counter.get_total_flops()


def rooster(data: Path, run: Path, folder: Path) -> dict[str, Any]:
    """Hide a rooster among all the other clips, which include hens and crows. Then try the rest."""
    tables = {
        data / "esc10/all.csv": ("fold", *"123"),
        data / "esc30/all.csv": ("split", "train", "test"),
    }
    clips = [clip for table, chosen in tables.items() for clip in clips_in(table, *chosen)]
    roosters = [path for path, label in clips if label == "rooster"]
    others, random = [path for path, label in clips if label != "rooster"], np.random.RandomState(0)
    hour = [others[at] for at in np.resize(random.permutation(len(others)), 3600 // CLIP_SECONDS)]
    slot, hidden = random.randint(len(hour)), roosters[random.randint(len(roosters))]
    _join(folder / "hour.wav", [*hour[:slot], hidden, *hour[slot + 1 :]])
    _join(folder / "minute.wav", hour[: 60 // CLIP_SECONDS])
    minute, found = (in_new_process(_search, run, folder / f"{n}.wav") for n in ("minute", "hour"))
    start, hits = CLIP_SECONDS * slot, found.pop("hits")
    rival = max(hit.score for hit in hits if not start - 1 < hit.onset < start + CLIP_SECONDS)

    model, first, in_time = open_clap.load(run), 0, 0
    for number, path in enumerate(roosters):
        _join(short := folder / f"{number}.wav", [hour[2 * number], path, hour[2 * number + 1]])
        (best,) = open_clap.SearchIndex(model, short, cache=folder).moments("a rooster", 1)
        wins = best.score > rival and best.offset > CLIP_SECONDS and best.onset < 2 * CLIP_SECONDS
        first += wins
        in_time += wins and abs(best.onset - CLIP_SECONDS - _onset(path)) <= 1
    result = {"true_onset": start + _onset(hidden), "first_hit": hits[0][1:], "best_other": rival}
    every = {"roosters": len(roosters), "would_be_first": first, "and_within_a_second": in_time}
    return result | found | {"peak_mb_on_a_minute": minute["peak_mb"]} | every


def _search(run: Path, path: Path) -> dict[str, Any]:
    index, seconds = open_clap.SearchIndex(open_clap.load(run), path, cache=path.parent), []
    for query in ("a siren", "a rooster"):
        started, hits = perf_counter(), index.moments(query)
        seconds.append(round(perf_counter() - started, 1))
    return {"hits": hits, "seconds_of_two_queries": seconds, "peak_mb": peak_mb()}


def _join(target: Path, clips: Iterable[Path]) -> None:
    with wave.open(str(target), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for path in clips:
            samples = np.resize(read_audio(path, RATE), CLIP_SECONDS * RATE).clip(-1, 1)
            file.writeframes((32767 * samples).astype("<i2").tobytes())


def _onset(path: Path) -> float:
    """When a clip first comes within 20 dB of its peak."""
    levels = np.abs(read_audio(path, RATE))
    return round(float(np.argmax(levels > levels.max() / 10)) / RATE, 2)


def mixer(data: Path) -> dict[str, Any]:
    """Clips a second from the loader with no workers, on one thread."""
    model = open_clap.create_model(open_clap.model_config(tmodel="text-transformer"))
    table, rates = f"{data}/esc30/all.csv::where=split=train,test", {}
    torch.set_num_threads(1)
    for name, source, cache in [
        ("clips", table, 0),
        ("scenes", f"scenes:{table}", 0),
        ("cached_clips", table, 1),
        ("cached_scenes", f"scenes:{table}", 1),
    ]:
        flags = f"--global-batch-size 24 --workers 0 --audio-cache-gb {cache}"
        settings = parse_settings(["--train-data", source, *flags.split()])
        reads = ["frames"] * name.endswith("scenes")
        loading = Data(settings, World(device=torch.device("cpu")), reads=reads)
        times = [perf_counter() for _ in loading.training_batches(model, range(21))]
        rates[name] = round(24 * 10 / (times[20] - times[10]))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with esc10/, esc30/ and formats/")
    parser.add_argument("--run", type=Path, help="a run folder to use, or to keep the new run in")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    data = given.data.absolute()

    def results(folder: Path) -> Iterator[dict[str, Any]]:
        if not ((run := given.run or folder / "run") / "model").exists():
            yield train(data, run)
        if "scenes" in given.parts:
            yield from on_scenes(data, run, folder)
        if "zero-shot" in given.parts:
            scores = evaluate_model(run, str(data / "esc10/all.csv"), bootstrap=0)
            yield {"esc10_right": round(scores["all/zero_shot_acc"] * scores["all/num_samples"])}
        if "rooster" in given.parts:
            yield rooster(data, run, folder)
        if "mixer" in given.parts:
            yield mixer(data)

    with TemporaryDirectory() as name:
        for result in results(Path(name)):
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
