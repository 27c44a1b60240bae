"""Files embedded per second, beside transformers' ClapModel with its processor.

Both decode with our reader. Prints a JSON object.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import ClapModel, ClapProcessor

import open_clap
from benchmarks.clips import RATE, write_clips
from benchmarks.contender import DEVICE, PRECISION
from open_clap.audio.decode import read_audio
from open_clap.inference import CLIPS_ON_CPU, CLIPS_ON_GPU

Embed = Callable[[Sequence[Path]], Tensor]


def with_transformers(name: str) -> Embed:
    model, processor = ClapModel.from_pretrained(name), ClapProcessor.from_pretrained(name)
    torch.nn.Module.to(model, DEVICE)
    size = CLIPS_ON_GPU if DEVICE == "cuda" else CLIPS_ON_CPU

    @torch.inference_mode()
    def embed(paths: Sequence[Path]) -> Tensor:
        rows = []
        for start in range(0, len(paths), size):
            audio = [read_audio(path, RATE) for path in paths[start : start + size]]
            inputs = processor(audio=audio, sampling_rate=RATE, return_tensors="pt").to(DEVICE)
            rows.append(model.get_audio_features(**inputs).pooler_output)
        return torch.cat(rows)

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="laion/clap-htsat-fused")
    parser.add_argument("--files", type=int, default=256 if DEVICE == "cuda" else 24)
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, after one to warm up")
    flags = parser.parse_args()

    load = partial(open_clap.load, flags.pretrained, device=DEVICE)
    embedders: dict[str, Embed] = {
        "transformers": with_transformers(flags.pretrained),
        "open_clap": load().embed_audio,
        "open_clap --kernels": load(kernels=True).embed_audio,
    }
    precisions = dict.fromkeys(["fp32", PRECISION])
    rates: dict[str, list[float]] = {}
    with TemporaryDirectory() as folder:
        paths = write_clips(Path(folder, "clips"), flags.files)
        for _, precision, name in product(range(1 + flags.rounds), precisions, embedders):
            started, key = time.perf_counter(), f"{name} {precision}"
            with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"):
                embedders[name](paths).cpu()
            rates.setdefault(key, []).append(round(len(paths) / (time.perf_counter() - started), 2))
    result: dict[str, Any] = {}
    for key, (_, *timed) in rates.items():
        speedup = median(timed) / median(rates["transformers fp32"][1:])
        result[key] = {"median": median(timed), "speedup": round(speedup, 2), "rounds": timed}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
