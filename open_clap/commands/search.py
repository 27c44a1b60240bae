"""`open-clap search`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from open_clap.commands.embedding_cache import open_cache
from open_clap.commands.files import embed_files, find_audio, has_audio_suffix, require_some_usable
from open_clap.devices import working_device
from open_clap.messages import printable
from open_clap.weights.loading import load


def run(
    pretrained: str,
    device: str,
    batch_size: int | None,
    folder: str,
    query: str,
    top: int,
    cache: str | None,
    trust_code: bool = False,
) -> dict[str, Any]:
    paths = find_audio([folder])
    model = load(pretrained, device=working_device(device), trust_code=trust_code)
    by_sound = has_audio_suffix(query)
    wanted = model.embed_audio(query) if by_sound else model.embed_text(query)

    skipped: list[str] = []
    with open_cache(model, Path(cache) if cache else None, paths) as stored:
        rows = {path: row for path in paths if (row := stored.get(path)) is not None}
        cached, new = len(rows), [path for path in paths if path not in rows]
        for path, embedding in embed_files(model, new, batch_size, skipped):
            rows[path] = embedding.cpu().numpy()
            stored.put(path, rows[path])
    require_some_usable(paths, skipped)

    usable = sorted(rows)
    found = torch.from_numpy(np.stack([rows[path] for path in usable])).to(wanted)
    matrix = found @ wanted.T if by_sound else model.similarities(found, wanted)
    scores = matrix[:, 0].numpy(force=True)
    best = [(usable[i], float(scores[i])) for i in np.argsort(-scores, kind="stable")[:top]]
    for path, score in best:
        print(f"{score:6.3f}  {printable(path)}", file=sys.stderr)
    results = [{"path": path, "score": score} for path, score in best]
    return {"results": results, "num_files": len(rows), "num_cached": cached, "skipped": skipped}
