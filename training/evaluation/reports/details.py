"""The files behind an evaluation's metrics: predictions, classes and their confusion."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from open_clap.atomic import write_text, writing_to
from open_clap.audio.excerpt import Excerpt
from open_clap.events import events_above
from open_clap.messages import strict_json
from training.data.source import Source
from training.evaluation.event_metrics import METRICS
from training.evaluation.outcome import Classified, Detected, Outcome, Retrieved
from training.evaluation.reports.confusion import draw_confusion
from training.evaluation.reports.spreadsheet import write_csv
from training.evaluation.validation_set import ValidationSet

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
        write_text(result_file(folder, command), strict_json(result, indent=2) + "\n")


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
