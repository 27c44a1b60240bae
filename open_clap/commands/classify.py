"""`open-clap classify`."""

import sys
from itertools import islice
from typing import Any

from tqdm import tqdm

from open_clap.commands.files import embed_files, find_audio, printable, require_some_usable
from open_clap.devices import choose_device
from open_clap.inference import embed_labels, score_labels
from open_clap.weights.loading import load

LABELS_SHOWN = 3


def run(
    pretrained: str,
    device: str,
    batch_size: int | None,
    files: list[str],
    labels: list[str],
    prompt: list[str],
    cosines: bool,
) -> dict[str, Any]:
    paths = find_audio(files)
    model = load(pretrained, device=choose_device(device))
    classes = embed_labels(model, labels, prompt)
    skipped: list[str] = []
    results = []
    for path, embedding in embed_files(model, paths, batch_size, skipped):
        (scores,) = score_labels(model, embedding[None], classes, cosines)
        results.append({"path": path, "label": next(iter(scores)), "scores": scores})
        best = (f"{printable(label)} {scores[label]:.3f}" for label in islice(scores, LABELS_SHOWN))
        tqdm.write(f"{printable(path)}: {', '.join(best)}", file=sys.stderr)
    require_some_usable(paths, skipped)
    return {"results": results, "skipped": skipped}
