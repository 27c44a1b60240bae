"""Results laid out for a terminal."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from open_clap.config import Stage
from open_clap.messages import printable
from open_clap.weights.history import AGREEMENT, MOVED, OF_FRAMES
from training.evaluation.event_metrics import METRICS
from training.evaluation.outcome import Classified
from training.evaluation.reports.details import CLASS_COLUMNS, class_rows

HEADLINES = (
    *("text_to_audio_R@1", "audio_to_text_R@1", "text_to_audio_mAP@10", "audio_to_text_mAP@10"),
    *("zero_shot_acc", "zero_shot_map", "acc", "map", "mauc", "frame_map", "psds1"),
    *AGREEMENT,
)
OF_CLASSES = ("zero_shot_acc", "zero_shot_top5", "zero_shot_map", "acc", "map", "mauc")
CAVEATS = {
    "num_bad": "more left out",
    "num_shared": "also in the training data",
    "num_captions_cut": "captions cut short",
}
CLASSES_SHOWN = 12


def headlines(results: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in results.items() if key.rpartition("/")[2] in HEADLINES}


def results_table(results: Mapping[str, Any]) -> str:
    """Lay out an evaluation, with the score of a random guess beside text to audio."""
    lines = []
    for key, clips in results.items():
        if (name := key.removesuffix("/num_samples")) == key:
            continue
        own = {
            k.removeprefix(f"{name}/"): v for k, v in results.items() if k.startswith(f"{name}/")
        }
        rows = _retrieval_rows(own, clips) if "text_to_audio_R@1" in own else []
        rows += [
            [metric, _shown(own, metric)]
            for metric in (*OF_CLASSES, *METRICS, *AGREEMENT)
            if metric in own
        ]
        notes = "".join(f", {own[key]} {text}" for key, text in CAVEATS.items() if own.get(key))
        title = f"{printable(name)} ({clips} clips{notes})"
        lines += ["", title, *(f"  {row}" for row in aligned(rows))]
    if "student/parameters" in results:
        rows = [["", "parameters", "inputs a second"]]
        for name in ("student", "teacher"):
            size, rate = results[f"{name}/parameters"], results[f"{name}/per_second"]
            rows.append([name, f"{size:,.0f}", f"{rate:.1f}"])
        lines += ["", *aligned(rows)]
    return "".join(f"{line}\n" for line in lines)


def changes_table(run: Stage, sets: Sequence[str]) -> str:
    """Lay out each set's main scores before and after a run, and how far its embeddings moved."""
    rows, both = [["", "before", "after"]], run.scores.keys() & run.start_scores.keys()
    for name in sets:
        main = "zero_shot_acc" if f"{name}/zero_shot_acc" in both else "text_to_audio_mAP@10"
        for key in (f"{name}/{one}" for one in (main, *OF_FRAMES) if f"{name}/{one}" in both):
            rows.append([printable(key), f"{run.start_scores[key]:.3f}", f"{run.scores[key]:.3f}"])
    lines = aligned(rows) if rows[1:] else []
    lines += [f"{MOVED}: {run.facts[MOVED]}"] if MOVED in run.facts else []
    return "".join(f"{line}\n" for line in ["", *lines]) if lines else ""


def side_by_side(scores: Mapping[str, Mapping[str, float]]) -> str:
    """Lay out scores with a column for each run, and a row for each metric that any has."""
    rows = [["", *map(printable, scores)]]
    for key in {key: None for own in scores.values() for key in own}:
        cells = (f"{own[key]:.3f}" if key in own else "-" for own in scores.values())
        rows.append([printable(key), *cells])
    return "\n".join(aligned(rows)) if rows[1:] else "These runs have no scores yet."


def weakest_classes(classified: Classified) -> str:
    """List the classes that did worst.

    That is by recall or, where clips have several labels and only one can come first, by precision.
    """
    classes = (dict(zip(CLASS_COLUMNS, row, strict=True)) for row in class_rows(classified))
    several = bool((classified.classification.truth.sum(1) > 1).any())
    by = itemgetter("average_precision" if several else "recall")
    rows = [["weakest classes", "clips", "recall", "average precision"]]
    for one in sorted((one for one in classes if one["clips"]), key=by)[:CLASSES_SHOWN]:
        figures = (f"{one[name]:.3f}" for name in ("recall", "average_precision"))
        rows.append([printable(one["class"]), str(one["clips"]), *figures])
    return "".join(f"  {line}\n" for line in aligned(rows))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    columns = range(max(map(len, rows), default=0))
    widths = [max(len(row[at]) for row in rows if at < len(row)) for at in columns]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _retrieval_rows(own: Mapping[str, float], clips: int) -> list[list[str]]:
    names = ("R@1", "R@5", "R@10", "mAP@10")
    rows = [["", *names]]
    for way in ("audio_to_text", "text_to_audio"):
        rows.append([way.replace("_", " "), *(_shown(own, f"{way}_{name}") for name in names)])
    if "num_distinct_captions" in own:
        return rows
    return [*rows, ["text to audio by chance", *(f"{min(1, k / clips):.3f}" for k in (1, 5, 10))]]


def _shown(own: Mapping[str, float], key: str) -> str:
    """Spell a metric with its 95% interval, or its spread over folds."""
    if f"{key}_low" in own:
        return f"{own[key]:.3f} [{own[f'{key}_low']:.3f}, {own[f'{key}_high']:.3f}]"
    return f"{own[key]:.3f}" + (f" ± {own[f'{key}_std']:.3f}" if f"{key}_std" in own else "")
