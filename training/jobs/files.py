"""The commands that use a trained model in one process: classify, distance and export."""

import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from open_clap.devices import working_device
from open_clap.errors import InputError
from open_clap.export.formats import export_model
from open_clap.files import embed_files, find_audio, open_files, require_some_usable
from open_clap.inference import embed_labels, score_labels
from open_clap.io.atomic import require_new
from open_clap.io.claims import EMBEDDINGS
from open_clap.messages import printable
from open_clap.scores import fad, is_too_small_for_fad, kad, median_distance
from open_clap.weights import loading
from open_clap.weights.history import attach, history_of, with_scores
from open_clap.weights.loading import load
from open_clap.weights.probe_folder import find_probe, load_probe
from training.evaluation.reports.embedding_file import embedding_space, read_embeddings

LABELS_SHOWN = 3


def classify(
    pretrained: str,
    device: str,
    batch_size: int | None,
    files: list[str],
    labels: list[str] | None,
    prompt: list[str],
    cosines: bool,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Score labels, or a probe's classes, for each file."""
    paths = find_audio(files)
    skipped: list[str] = []
    if labels:
        model = load(pretrained, device=working_device(device), trust_code=trust_code)
        classes = embed_labels(model, labels, prompt)
        embedded = embed_files(model, paths, batch_size, skipped)
        scored: Iterator[tuple[str, dict[str, float]]] = (
            (path, score_labels(model, row[None].to(model.device), classes, cosines)[0])
            for path, row in embedded
        )
    else:
        require_probe(pretrained, prompt, cosines)
        probe = load_probe(pretrained, device=working_device(device), trust_code=trust_code)
        scored = probe.score(open_files(probe.model, paths, skipped), batch_size)
    results = []
    for path, scores in scored:
        results.append({"path": path, "label": next(iter(scores)), "scores": scores})
        best = (f"{printable(label)} {scores[label]:.3f}" for label in islice(scores, LABELS_SHOWN))
        tqdm.write(f"{printable(path)}: {', '.join(best)}", file=sys.stderr)
    require_some_usable(paths, skipped)
    return {"results": results, "skipped": skipped}


def require_probe(pretrained: str, prompt: list[str], cosines: bool) -> None:
    """Check that `classify` can do without --labels."""
    if prompt or cosines or not find_probe(pretrained):
        raise InputError("give --labels: only a probe has its own, and it takes no prompt")


def distance(
    pretrained: str | None,
    device: str,
    batch_size: int | None,
    reference: str,
    generated: str,
    bandwidth: float | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Measure FAD and KAD between two folders, or files of embeddings."""
    places, skipped = {"reference": reference, "generated": generated}, list[str]()
    stored = {
        x: read_embeddings(Path(x))
        for x in places.values()
        if x.lower().endswith(EMBEDDINGS.suffixes)
    }
    files = {place: find_audio([place]) for place in places.values() if place not in stored}
    spaces = {place: one.space for place, one in stored.items() if one.space}
    rows = {place: one.rows for place, one in stored.items()}
    if files:
        if not pretrained:
            raise InputError(f"give --pretrained: the model that is to embed {min(files)}")
        model = load(pretrained, device=working_device(device), trust_code=trust_code)
        spaces[pretrained] = embedding_space(model)
    if len({*spaces.values()}) > 1:
        raise InputError(
            f"the embeddings of {' and '.join(spaces)} are from different models, so their "
            "distance would mean nothing: embed both sets with one"
        )
    for place, paths in files.items():
        bad: list[str] = []
        found = [row for _, row in embed_files(model, paths, batch_size, bad)]
        require_some_usable(paths, bad)
        rows[place], skipped = torch.stack(found).numpy(), skipped + bad
    sets: list[np.ndarray] = [rows[place] for place in places.values()]
    return {
        "fad": fad(*sets),
        "kad": kad(sets[0], sets[1], bandwidth),
        "kad_bandwidth": bandwidth or median_distance(sets[0]),
        "too_small_for_fad": is_too_small_for_fad(*sets),
        **{f"num_{name}": len(rows[place]) for name, place in places.items()},
        "skipped": skipped,
    }


def export(
    pretrained: str,
    format: str,
    output: str,
    ema: bool = False,
    interpolate: float | None = None,
    start: str | None = None,
    trust_code: bool = False,
    val_data: list[str] | None = None,
    license: str | None = None,
    drop_head: bool = False,
    int8: bool = False,
    labels: Sequence[str] = (),
) -> dict[str, Any]:
    """Write a model in another format."""
    if interpolate is not None and not start:
        raise InputError("--interpolate and --start go together")
    if start and interpolate is None and not val_data:
        raise InputError("--start has no effect without --interpolate or --val-data")
    require_new(folder := Path(output).expanduser())
    model = load(pretrained, ema=ema, trust_code=trust_code)
    first = load(start, trust_code=trust_code) if start else None
    if first and interpolate is not None:
        loading.interpolate(model, first, interpolate)
    if val_data:
        from training.jobs.evaluate import evaluate_model

        scores = evaluate_model(model, val_data, bootstrap=0)
        start_scores = evaluate_model(first, val_data, bootstrap=0) if first else None
        attach(model, with_scores(history_of(model), scores, start_scores))
    options: dict[str, Any] = {"drop_head": drop_head, "int8": int8, "labels": labels}
    export_model(model, output, format, pretrained, license=license, **options)
    files = sorted(path.name for path in folder.iterdir())
    return {"output": output, "format": format, "files": files}
