"""Time a served query among a million vectors, and an update of 100,000 unchanged files.

Each is timed in turn with its yardstick. Linux only. Prints a JSON object.
"""

import argparse
import io
import json
import re
import subprocess
import sys
import time
import wave
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pyarrow as pa

import open_clap
from open_clap.search.library import COLUMN, audio_weights
from open_clap.search.manifest import Manifest
from training.jobs.index import PLACE

MODEL, COMMAND = "laion/clap-htsat-fused", [sys.executable, "-m", "open_clap"]
LISTING = """
import os, sys
paths = (os.path.join(folder, name) for folder, _, names in os.walk(sys.argv[1]) for name in names)
print(sum(map(os.path.getsize, paths)))
"""


def in_turn(actions: dict[str, Callable[[int], object]], rounds: int) -> dict[str, float]:
    """Return each action's median seconds."""
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for number in range(rounds):
        for name, action in actions.items():
            started = time.perf_counter()
            action(number)
            seconds[name].append(time.perf_counter() - started)
    return {name: round(median(some), 3) for name, some in seconds.items()}


def write_library(folder: Path, model: open_clap.CLAP, vectors: np.ndarray) -> None:
    count = len(vectors)
    given: dict[str, list[Any]] = {"file": [f"/sounds/{n // 1000}/{n}.wav" for n in range(count)]}
    same = {"start": 0.0, "seconds": 5.0, "windows": 1}
    columns = [given.get(name) or [same.get(name)] * count for name in PLACE.names]
    sites = pa.array([[f"site{n % 10}"] for n in range(count)], pa.large_list(pa.large_string()))
    clips = pa.table(columns, schema=PLACE).append_column(COLUMN + "site", sites)
    manifest = Manifest(
        edition="0" * 16,
        source="made up",
        model=MODEL,
        truncate_dim=None,
        audio_weights=audio_weights(model),
        front_end=asdict(model.config.front_end),
    )
    of_clips, of_vectors = manifest.files(folder)
    with of_vectors.open("wb") as opened:
        np.save(opened, vectors.astype(np.float16))
    with pa.ipc.new_file(of_clips, clips.schema) as file:
        file.write_table(clips)
    manifest.publish(folder)


def serving(folder: Path, count: int = 1_000_000) -> dict[str, Any]:
    """Serve random vectors with the published model. The yardstick has them in float32."""
    model, get = open_clap.load(MODEL), build_opener(ProxyHandler({})).open
    vectors = np.random.default_rng(0).standard_normal((count, model.config.embed_dim), np.float32)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    write_library(folder, model, vectors)
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "serve", str(folder), "--port=0"], **pipes) as server:
        try:
            url = next(m[0] for line in server.stderr or () if (m := re.search(r"http:\S+", line)))

            def megabytes(name: str) -> int:
                status = Path(f"/proc/{server.pid}/status").read_text()
                return round(int(re.findall(rf"{name}:\s+(\d+)", status)[0]) * 1024 / 1e6)

            def served(number: int, more: str = "") -> list[dict[str, Any]]:
                return json.load(get(f"{url}api/search?q=dog+{number}+barks{more}"))["results"]

            def product(number: int) -> np.ndarray:
                return vectors @ model.embed_text(f"dog {number} barks")[0].numpy()

            before, recall = megabytes("VmRSS"), []
            for number in range(10):
                found = [int(Path(hit["path"]).stem) for hit in served(number)]
                recall.append(np.isin(np.argpartition(-product(number), 10)[:10], found).mean())
                mark = {"key": served(number)[0]["key"], "label": "dog", "right": number < 5}
                get(f"{url}api/marks", json.dumps(mark).encode())
            actions: dict[str, Callable[[int], object]] = {
                "numpy_and_text": product,
                "served": served,
                "with_where": lambda number: served(number, "&where=site=site3"),
                "with_marks": lambda number: served(number, "&label=dog"),
            }
            seconds = in_turn(actions, 15)
            memory = {"float32": vectors.nbytes // 10**6, "before_a_query": before}
            memory["peak"] = megabytes("VmHWM")
        finally:
            server.terminate()
    return {"seconds": seconds, "megabytes": memory, "recall_at_10": np.mean(recall)}


def updating(folder: Path, count: int = 100_000) -> dict[str, Any]:
    """Index very short files with a tiny model. Each time is that of a whole program."""
    sizes = {f"{x}_{y}": n for x in ("audio", "text") for y, n in (("width", 32), ("depth", 1))}
    towers = {"amodel": "spectrogram-transformer", "tmodel": "text-transformer", **sizes}
    config = open_clap.model_config(**towers, sample_rate=16000, fmax=8000, clip_seconds=0.2)
    open_clap.save(open_clap.create_model(config), folder / "model")
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.random.RandomState(0).randint(-999, 999, 1600, np.int16).tobytes())

    def add(number: int) -> None:
        (path := folder / f"sounds/{number // 1000}/{number}.wav").parent.mkdir(0o777, True, True)
        path.write_bytes(content.getvalue())

    def index(_: int) -> dict[str, Any]:
        given = ["index", "sounds", "--pretrained=model", "--output=library"]
        return json.loads(subprocess.check_output([*COMMAND, *given], cwd=folder))

    # All files have this one's sound, so the store spares the first pass its embedding.
    add(0)
    index(0)
    for number in range(1, count):
        add(number)
    index(0)
    listing = [sys.executable, "-c", LISTING, str(folder / "sounds")]
    seconds = in_turn(
        {"listing": lambda _: subprocess.check_output(listing), "unchanged": index}, 7
    )
    embedded = count - index(0)["num_cached"]
    add(count)
    return {"seconds": seconds | in_turn({"one_more_file": index}, 1), "embedded": embedded}


def main() -> None:
    parts = {one.__name__: one for one in (serving, updating)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    results = {}
    for name in parser.parse_args().parts:
        with TemporaryDirectory() as folder:
            results[name] = parts[name](Path(folder))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
