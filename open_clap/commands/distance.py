"""`open-clap distance`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from open_clap.devices import working_device
from open_clap.embedding_file import SUFFIXES, read_embeddings
from open_clap.errors import InputError
from open_clap.files import embed_files, find_audio, require_some_usable
from open_clap.scores import fad, is_too_small_for_fad, kad, median_distance
from open_clap.weights.loading import load


def run(
    pretrained: str | None,
    device: str,
    batch_size: int | None,
    reference: str,
    generated: str,
    bandwidth: float | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    places, skipped = {"reference": reference, "generated": generated}, list[str]()
    stored = {x: read_embeddings(Path(x)) for x in places.values() if x.lower().endswith(SUFFIXES)}
    files = {place: find_audio([place]) for place in places.values() if place not in stored}
    if files:
        if not pretrained:
            raise InputError(f"give --pretrained: the model that is to embed {min(files)}")
        model = load(pretrained, device=working_device(device), trust_code=trust_code)
        for place, paths in files.items():
            bad: list[str] = []
            rows = [row.cpu() for _, row in embed_files(model, paths, batch_size, bad)]
            require_some_usable(paths, bad)
            stored[place], skipped = torch.stack(rows).numpy(), skipped + bad
    sets: list[np.ndarray] = [stored[place] for place in places.values()]
    return {
        "fad": fad(*sets),
        "kad": kad(sets[0], sets[1], bandwidth),
        "kad_bandwidth": bandwidth or median_distance(sets[0]),
        "too_small_for_fad": is_too_small_for_fad(*sets),
        **{f"num_{name}": len(stored[place]) for name, place in places.items()},
        "skipped": skipped,
    }
