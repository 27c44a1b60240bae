"""Measure what fine-tuning learns, and what it forgets.

    python -m benchmarks.forgetting DATA --output results.jsonl

DATA has `fsdd/`, `esc10/` and `sfx/`, as docs/architecture.md describes. Each recipe is run by the
real trainer. All scores are accuracies, with the new labels and ESC-50's 50 competing; `alone` is
the new task among its own labels, and `esc10_alone` ESC-10 among its ten. The same command goes on
with a stopped benchmark.
"""

import argparse
import csv
import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import process_time

import torch
from sklearn.linear_model import LogisticRegression

import open_clap
from open_clap.config import fill_prompts
from open_clap.files import audio_under, embed_files
from open_clap.inference import inferring
from open_clap.model import CLAP
from open_clap.outputs import TowerOutputs
from open_clap.weights.loading import interpolate
from training.cli.main import call

PUBLISHED = "laion/clap-htsat-fused"
FEWEST_TEST_CLIPS = 3
UNANCHORED = ["--anchor=0", "--general-negatives=0", "--no-freeze-text-side"]
# The former one is the first release's `finetune-frozen`.
RECIPES = {
    "former": [*UNANCHORED, "--epochs=60", "--lr=1e-3"],
    "finetune-frozen": [],
}

Clips = list[tuple[str, str]]
"""Each a path and a label."""


def read(table: Path) -> Clips:
    with table.open() as file:
        return [(str(table.parent / row["audio"]), row["label"]) for row in csv.DictReader(file)]


def clips_of(task: str, data: Path) -> tuple[Clips, Clips | None]:
    """Return the clips to draw from, and the test clips unless those are what is not drawn."""
    if task == "sfx":
        paths = map(Path, audio_under(str(data / "sfx")))
        folders = {path: path.relative_to(data / "sfx").parts[0] for path in paths}
        # All footsteps share a folder, and their names say what is walked on.
        return [
            (str(path), re.sub(r"[_\d]+$", "", path.stem) if folder == "plmove" else folder)
            for path, folder in folders.items()
        ], None
    train, test = read(data / "fsdd/train.csv"), read(data / "fsdd/test.csv")
    train = [one for one in train if int(Path(one[0]).stem.split("_")[2]) < 22]
    if task == "speakers":
        train, test = ([(p, Path(p).stem.split("_")[1]) for p, _ in some] for some in (train, test))
    return train, test


def draw(task: str, data: Path, shots: int, seed: int) -> tuple[Clips, Clips]:
    """Draw training clips from each class that has enough. Also return the test clips."""
    (pool, test), by_label = clips_of(task, data), defaultdict(list)
    for clip in random.Random(seed).sample(pool, len(pool)):
        by_label[clip[1]].append(clip)
    classes = [
        some for some in by_label.values() if len(some) >= shots + FEWEST_TEST_CLIPS * (not test)
    ]
    if len(classes) < 2:
        return [], []
    rest = [clip for some in classes for clip in some[shots:]]
    return [clip for some in classes for clip in some[:shots]], test or rest


def embed(model: CLAP, clips: Clips, outputs: TowerOutputs) -> torch.Tensor:
    paths = [path for path, _ in clips]
    return torch.stack([row for _, row in embed_files(model, paths, None, [], outputs)])


def scores(model: CLAP, test: Clips, data: Path, outputs: TowerOutputs) -> dict[str, float]:
    general = read(data / "esc10/all.csv")
    old = [*json.loads((data / "esc10/esc50_classes.json").read_text())]
    labels = [*dict.fromkeys([*(label for _, label in test), *old])]
    with inferring(model, gradients=False), outputs:
        texts = outputs.embed_text(model, [fill_prompts((), label)[0] for label in labels])
    found = {}
    for together, alone, clips in (("new", "alone", test), ("esc10", "esc10_alone", general)):
        cosines = embed(model, clips, outputs) @ texts.T
        truth = torch.tensor([labels.index(label) for _, label in clips])
        is_own = torch.isin(torch.arange(len(labels)), truth)
        for name, some in ((together, cosines), (alone, cosines.masked_fill(~is_own, -1))):
            found[name] = (some.argmax(1) == truth).double().mean().item()
    return found


def measure(
    train: Clips, test: Clips, data: Path, seed: int, start: CLAP, outputs: TowerOutputs
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each method's scores. All have the towers of `start`, whose outputs are stored."""
    yield "published", scores(start, test, data, outputs)
    labels = [[label for _, label in some] for some in (train, test)]
    probe = LogisticRegression(C=100, max_iter=1000).fit(embed(start, train, outputs), labels[0])
    yield "probe", {"alone": probe.score(embed(start, test, outputs), labels[1])}
    for name, flags in RECIPES.items():
        with TemporaryDirectory() as folder:
            with Path(folder, "train.csv").open("w") as file:
                csv.writer(file).writerows([("audio", "label"), *train])
            given = ["--train-data", f"{folder}/train.csv", "--output", f"{folder}/run"]
            given += ["--seed", str(seed), "--batch-size", str(min(32, len(train)))]
            began = process_time()
            call("train", ["--config", "finetune-frozen", *given, *flags], "train")
            seconds, model = process_time() - began, open_clap.load(f"{folder}/run")
            yield name, scores(model, test, data, outputs) | {"seconds": seconds}
            if name == "former":
                interpolate(model, start, 0.5)
                yield "former, blended", scores(model, test, data, outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=["digits", "sfx", "speakers"])
    parser.add_argument("--shots", nargs="+", type=int, default=[5, 20, 100])
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    flags.output.touch()
    records = [*map(json.loads, flags.output.read_text().splitlines())]
    data, start, outputs = flags.data.absolute(), open_clap.load(PUBLISHED), TowerOutputs()
    for seed in range(flags.seeds):
        for case in ([task, shots] for task in flags.tasks for shots in flags.shots):
            train, test = draw(case[0], data, case[1], seed)
            if train and not any((one["case"], one["seed"]) == (case, seed) for one in records):
                found = dict(measure(train, test, data, seed, start, outputs))
                records.append({"case": case, "seed": seed, "methods": found})
                flags.output.write_text("".join(json.dumps(one) + "\n" for one in records))
    for task, shots in sorted({tuple(one["case"]) for one in records}):
        runs = [one["methods"] for one in records if one["case"] == [task, shots]]
        print(f"{task}, {shots} clips a class, mean of {len(runs)} seeds")
        for method, names in runs[0].items():
            means = (f"{name} {fmean(run[method][name] for run in runs):.3f}" for name in names)
            print(f"  {method:<16} {'  '.join(means)}")


if __name__ == "__main__":
    main()
