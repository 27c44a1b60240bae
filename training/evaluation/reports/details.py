"""Write an evaluation's files: its result and how it was made, its tables and its confusions."""

import csv
import hashlib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from open_clap.audio.excerpt import Excerpt
from open_clap.config import DEFAULT_PROMPT, ModelConfig
from open_clap.events import events_above
from open_clap.huggingface import commit_of
from open_clap.io.atomic import writing_to
from open_clap.io.claims import CONFUSION, RESULT, RESULT_TABLE, Kind, claim, replacing
from open_clap.io.formats import strict_json
from open_clap.io.urls import without_secrets
from open_clap.messages import not_a_formula, printable
from open_clap.model import CLAP
from training.data.source import Source
from training.evaluation.event_metrics import METRICS
from training.evaluation.outcome import Classified, Detected, Outcome, Retrieved
from training.evaluation.validation_set import ValidationSet
from training.settings.installation import versions

# ---- The record of how a result was made: all that it takes to get the number again.


def provenance(
    weights: dict[str, Any],
    model: ModelConfig,
    precision: str,
    sets: Sequence[ValidationSet],
    texts: bool = False,
) -> dict[str, Any]:
    """Record how a result was made. `texts` adds each class's, which zero-shot scores rest on."""
    heard = {"whole": "the mean of windows that cover it", "centre": "the centre crop"}
    long_clips = heard[sets[0].embedder.loading.long_clips]
    return {
        "weights": weights,
        "preprocessing": {
            **asdict(model.front_end),
            "long_clips": "an overview and three central crops" if model.fusion else long_clips,
            "resampler": "soxr HQ",
            "text_max_length": model.text_max_length,
            "precision": precision,
        },
        "sets": {
            data.name: {
                **without_secrets({"source": str(data.spec.absolute())}),
                "where": list(data.where),
                "fingerprint": data.source.fingerprint,
                "prompts": list(data.prompts or [DEFAULT_PROMPT]),
                **({"class_texts": data.class_texts} if texts else {}),
            }
            for data in sets
        },
        "bootstrap": sets[0].resamples,
        **versions(),
    }


def describe_weights(model: CLAP, source: str | None) -> dict[str, Any]:
    """The checksum is of the tensors, and so the same whichever format they came in."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    config = model.config
    towers = {"amodel": config.amodel, "tmodel": config.tmodel, "fusion": config.fusion}
    origin = {"commit": commit} if source and (commit := commit_of(source)) else {}
    return {
        **without_secrets({"source": source}),
        **origin,
        "sha256": digest.hexdigest(),
        **towers,
        **({"truncate_dim": config.embed_dim} if model.is_truncated else {}),
    }


# ---- Write CSV files that a spreadsheet opens safely.


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], kind: Kind = RESULT_TABLE
) -> None:
    # Excel needs the byte order mark to read UTF-8. A file's name need not be Unicode.
    options: dict = {"encoding": "utf-8-sig", "errors": "backslashreplace", "newline": ""}
    with replacing(path, kind) as partial, partial.open("w", **options) as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else round(value, 6)
    return not_a_formula(value) if isinstance(value, str) else value


# ---- A picture of a confusion matrix.

MAX_NAMED, MAX_COUNTED = 120, 25
NAME_CHARACTERS = 32
INCHES_PER_CLASS = 0.22


def draw_confusion(path: Path, counts: Tensor, names: Sequence[str], title: str) -> None:
    """Draw a confusion matrix to a PNG file.

    `counts` is (true classes, predicted classes). Each row is shaded by its own shares.
    """
    from matplotlib.figure import Figure

    named = len(names) <= MAX_NAMED
    side = max(6, 3 + INCHES_PER_CLASS * len(names)) if named else 12
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.add_subplot()
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    image = axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(image, shrink=0.6, label="share of the true class")
    # Or dollar signs in a user's text would be read as mathematics.
    axes.set_title(printable(title), parse_math=False)
    axes.set(xlabel="predicted class", ylabel="true class")
    if named:
        ticks, labels = range(len(names)), [printable(name)[:NAME_CHARACTERS] for name in names]
        axes.set_xticks(ticks, labels, rotation=90, fontsize=9, parse_math=False)
        axes.set_yticks(ticks, labels, fontsize=9, parse_math=False)
    for row, column in counts.nonzero().tolist() if len(names) <= MAX_COUNTED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        text = f"{round(counts[row, column].item(), 1):g}"
        axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    with warnings.catch_warnings(), replacing(path, CONFUSION) as partial:
        # The table of classes has the names that the font cannot draw.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(partial, format="png", dpi=110)


# ---- The files behind an evaluation's metrics: predictions, classes and their confusion.

GUESSES = 5
CLASS_COLUMNS = ("class", "clips", "predicted", "recall", "precision", "average_precision", "auc")


def write_details(
    folder: Path,
    command: str,
    result: Mapping[str, Any],
    sets: Sequence[ValidationSet],
    outcomes: Mapping[str, Outcome],
) -> None:
    """Write `<command>-<set>-*` for each set, and last of all `<command>.json`."""
    with writing_to(folder):
        for data in sets:
            outcome, stem = outcomes[data.name], f"{command}-{data.name}"
            predictions = folder / f"{stem}-predictions.csv"
            if retrieved := outcome.retrieved:
                header: Sequence[str] = (
                    "direction",
                    "audio",
                    "caption",
                    "rank",
                    "first",
                    "first_cosine",
                )
                write_csv(predictions, header, _retrievals(retrieved, data.source))
            if classified := outcome.classified:
                write_csv(predictions, *_predictions(classified, data.source))
                write_csv(folder / f"{stem}-classes.csv", CLASS_COLUMNS, class_rows(classified))
                counts, names = classified.classification.confusion(), classified.classes.names
                draw_confusion(folder / f"{stem}-confusion.png", counts, names, data.name)
            if detected := outcome.detected:
                header = ("filename", "onset", "offset", "event_label", "score")
                write_csv(predictions, header, _events(detected, data.source))
                rows = ([name, *one.values()] for name, one in detected.by_class.items())
                write_csv(folder / f"{stem}-classes.csv", ("class", "events", *METRICS), rows)
        write_result(folder, command, result)


def write_result(folder: Path, command: str, result: Mapping[str, Any]) -> None:
    with replacing(result_file(folder, command), RESULT) as partial:
        partial.write_text(strict_json(result, indent=2) + "\n")


def claim_details(folder: Path, command: str, sets: Sequence[ValidationSet]) -> None:
    """Refuse a folder in which an evaluation would replace a file that is not its own."""
    claim(result_file(folder, command), RESULT)
    claim(folder / f"{command}-checkpoints.csv", RESULT_TABLE)
    for stem in (f"{command}-{data.name}" for data in sets):
        claim(folder / f"{stem}-predictions.csv", RESULT_TABLE)
        claim(folder / f"{stem}-classes.csv", RESULT_TABLE)
        claim(folder / f"{stem}-confusion.png", CONFUSION)


def result_file(folder: Path, command: str) -> Path:
    return folder / f"{command}.json"


def class_rows(classified: Classified) -> list[tuple[Any, ...]]:
    """Make a row of results for each class, in the order of `CLASS_COLUMNS`.

    Recall and precision are of the class that comes first.
    """
    found = classified.classification
    predicted = found.first_places.sum(0)
    clips, right = found.truth.sum(0), (found.first_places * found.truth).sum(0)
    columns = [clips, predicted, right / clips, right / predicted]
    columns += [found.average_precisions, found.areas_under_roc]
    return list(zip(classified.classes.names, *(one.tolist() for one in columns), strict=True))


def _predictions(classified: Classified, source: Source) -> tuple[list[str], Iterator[list[Any]]]:
    found, names = classified.classification, classified.classes.names
    scores, guesses = (x[:, :GUESSES] for x in found.scores.sort(descending=True, stable=True))
    chances = classified.probabilities.gather(1, guesses).tolist()
    header, hits = ["audio", "labels", "correct"], found.hits(1).tolist()
    for place in range(1, guesses.shape[1] + 1):
        header += [f"{column}_{place}" for column in ("class", "probability", "score")]

    def rows() -> Iterator[list[Any]]:
        for row, clip in enumerate(classified.clips):
            labels = "; ".join(names[number] for number in found.truth[row].nonzero()[:, 0])
            some = zip(guesses[row].tolist(), chances[row], scores[row].tolist(), strict=True)
            cells = [cell for guess, *values in some for cell in (names[guess], *values)]
            yield [clip_name(source, clip), labels, hits[row], *cells]

    return header, rows()


def _retrievals(retrieved: Retrieved, source: Source) -> Iterator[list[Any]]:
    clips, captions = [clip_name(source, clip) for clip in retrieved.clips], retrieved.captions
    clip_of = retrieved.retrieval.clip_of.tolist()
    for way, figures in retrieved.retrieval.queries.items():
        columns = (figures[name].tolist() for name in ("rank", "best", "best_score"))
        for query, (rank, best, cosine) in enumerate(zip(*columns, strict=True)):
            if way == "text_to_audio":
                yield [way, clips[clip_of[query]], captions[query], rank, clips[best], cosine]
            else:
                yield [way, clips[query], "", rank, captions[best], cosine]


def _events(detected: Detected, source: Source) -> Iterator[list[Any]]:
    for clip, (edges, scores, _) in detected.timelines.items():
        events, name = (
            events_above(detected.threshold, scores, detected.classes, edges),
            clip_name(source, clip),
        )
        yield from ([name, *event] for event in events)
        if not events:
            yield [name, "", "", "", ""]


def clip_name(source: Source, clip: int) -> str:
    item = source.item(clip)
    return item.audio.name if isinstance(item.audio, Excerpt) else item.id
