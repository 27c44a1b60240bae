"""`open-clap embed`."""

from functools import partial
from typing import Any

import numpy as np
import torch

from open_clap.atomic import new_file, writable_file
from open_clap.devices import working_device
from open_clap.files import each_usable, embed_files, find_audio, require_some_usable
from open_clap.weights.loading import load


def run(
    pretrained: str,
    device: str,
    batch_size: int | None,
    files: list[str],
    output: str,
    window: float | None,
    hop: float | None,
    precision: str = "fp32",
    kernels: bool = False,
    trust_code: bool = False,
    truncate_dim: int | None = None,
) -> dict[str, Any]:
    paths, target = find_audio(files), writable_file(output, "--output", (".npz",))
    model = load(pretrained, device=working_device(device), kernels=kernels, trust_code=trust_code)
    model.truncate(truncate_dim)
    skipped: list[str] = []
    arrays: dict[str, Any] = {}
    with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bf16"):
        if window is None and hop is None:
            embedded = embed_files(model, paths, batch_size, skipped)
            found = [(path, row[None].cpu()) for path, row in embedded]
        else:
            over_time = partial(
                model.embed_windows, window_seconds=window, hop_seconds=hop, batch_size=batch_size
            )
            windows = list(each_usable(paths, (partial(over_time, p) for p in paths), skipped))
            found = [(path, some.embeddings.cpu()) for path, some in windows]
            arrays["starts"] = np.array([at for _, some in windows for at in some.starts.tolist()])
    require_some_usable(paths, skipped)

    arrays["embeddings"] = torch.cat([rows for _, rows in found]).numpy()
    arrays["paths"] = np.array([path for path, rows in found for _ in rows])
    with new_file(target) as path, path.open("wb") as file:
        np.savez(file, **arrays)
    count, dim = arrays["embeddings"].shape
    return {"output": output, "num_embeddings": count, "dim": dim, "skipped": skipped}
