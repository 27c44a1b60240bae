"""`open-clap classify`."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tqdm import tqdm

from open_clap.devices import working_device
from open_clap.errors import InputError
from open_clap.files import embed_files, find_audio, open_files, require_some_usable
from open_clap.inference import embed_labels, score_labels
from open_clap.messages import printable
from open_clap.weights.loading import load
from open_clap.weights.probe_folder import find_probe, load_probe

LABELS_SHOWN = 3


def run(
    pretrained: str,
    device: str,
    batch_size: int | None,
    files: list[str],
    labels: list[str] | None,
    prompt: list[str],
    cosines: bool,
    trust_code: bool = False,
) -> dict[str, Any]:
    paths = find_audio(files)
    skipped: list[str] = []
    if labels:
        model = load(pretrained, device=working_device(device), trust_code=trust_code)
        classes = embed_labels(model, labels, prompt)
        embedded = embed_files(model, paths, batch_size, skipped)
        scored: Iterator[tuple[str, dict[str, float]]] = (
            (path, score_labels(model, row[None], classes, cosines)[0]) for path, row in embedded
        )
    elif prompt or cosines or not find_probe(pretrained):
        raise InputError("give --labels: only a probe has its own, and it takes no prompt")
    else:
        probe = load_probe(pretrained, device=working_device(device), trust_code=trust_code)
        scored = probe.score(open_files(probe.model, paths, skipped), batch_size)
    results = []
    for path, scores in scored:
        results.append({"path": path, "label": next(iter(scores)), "scores": scores})
        best = (f"{printable(label)} {scores[label]:.3f}" for label in islice(scores, LABELS_SHOWN))
        tqdm.write(f"{printable(path)}: {', '.join(best)}", file=sys.stderr)
    require_some_usable(paths, skipped)
    return {"results": results, "skipped": skipped}
