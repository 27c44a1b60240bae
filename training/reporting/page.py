"""Write `report.html`, with its charts."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from open_clap.errors import flag
from open_clap.io.claims import REPORT, replacing
from training.checkpoint.folder import RunFolder
from training.evaluation import event_metrics
from training.evaluation.reports.tables import HEADLINES
from training.reporting.findings import History, Points, findings

# ---- Lay out line charts, for the page to draw as SVG.

LEFT, RIGHT, TOP, BOTTOM = 52, 388, 8, 178
"""The edges of the plot, in a picture of 400 by 200."""
MAX_POINTS, MAX_DOTS = 400, 40


class Series(NamedTuple):
    label: str
    points: Points
    colour: int
    dashed: bool = False


class Line(NamedTuple):
    series: Series
    places: Points
    dots: list[tuple[float, float, str]]
    """Each with its text, where there are few points."""


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def lay_out_chart(title: str, series: Sequence[Series], from_zero: bool = False) -> Chart | None:
    """Place a chart's lines and ticks. Return None if there is nothing to draw."""
    thinned = [one._replace(points=_thinned(one.points)) for one in series if one.points]
    if not thinned:
        return None
    steps, values = zip(*(point for one in thinned for point in one.points), strict=True)
    x_axis = _Axis([0, *steps], LEFT, RIGHT, whole=True)
    y_axis = _Axis([*values, *[0] * from_zero], BOTTOM, TOP)
    lines = []
    for one in thinned:
        places = [(x_axis.place(step), y_axis.place(value)) for step, value in one.points]
        texts = (f"{one.label}, step {step:,.0f}: {value:.4g}" for step, value in one.points)
        few = len(places) <= MAX_DOTS and not (one.dashed and len(places) > 1)
        lines.append(Line(one, places, [(*place, next(texts)) for place in places] if few else []))
    return Chart(title, lines, x_axis.ticks(), y_axis.ticks())


class _Axis:
    def __init__(self, values: Sequence[float], start: int, end: int, whole: bool = False) -> None:
        from matplotlib.ticker import MaxNLocator

        locator = MaxNLocator(4, steps=[1, 2, 5, 10], integer=whole)
        self._marks = [
            float(mark)
            for mark in locator.tick_values(*locator.nonsingular(min(values), max(values)))
        ]
        self._low: float = 0 if whole else self._marks[0]
        self._high: float = max(*values, 1) if whole else self._marks[-1]
        self._start, self._end, self._format = start, end, ",.0f" if whole else ".5g"

    def place(self, value: float) -> float:
        share = (value - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        marks = (mark for mark in self._marks if self._low <= mark <= self._high)
        return [(self.place(mark), format(mark + 0, self._format)) for mark in marks]


def _thinned(points: Points) -> Points:
    """Thin the points of a long run, each to the mean of several."""
    size = math.ceil(len(points) / MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


# ---- `report.html`: one run, or several on the same plots, in a file that needs no other.

# Each chart's title, its keys with the ones that they head, and whether its axis starts at 0.
TRAINING = [
    ("Loss", ("loss",), False),
    ("Loss terms", ("term/",), False),
    ("Learning rate", ("lr/",), True),
    ("Logit scale", ("logit_scale", "logit_scale_t"), False),
    ("Gradient norm", ("grad_norm",), True),
    ("Clips per second", ("samples_per_second",), True),
    ("Share of time waiting for data", ("data_wait",), True),
]
OF_A_SET = [
    ("Text to audio", [f"text_to_audio_{name}" for name in ("R@1", "R@5", "R@10", "mAP@10")], True),
    ("Audio to text", [f"audio_to_text_{name}" for name in ("R@1", "R@5", "R@10", "mAP@10")], True),
    ("Classification", ["zero_shot_acc", "zero_shot_map", "acc", "map", "mauc"], True),
    ("Detection", event_metrics.METRICS, True),
    ("Loss", ["loss"], False),
]


def write_report(folders: Sequence[RunFolder], output: Path) -> dict[str, dict[str, float]]:
    """Write the page. Return each run's latest headline scores, by `<set>/<metric>`."""
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    runs = [History.read(folder, name) for folder, name in zip(folders, names, strict=True)]
    sets = list({name: None for run in runs for name in run.sets()})
    page = template("report.html").render(
        runs=runs,
        edges={"LEFT": LEFT, "RIGHT": RIGHT, "BOTTOM": BOTTOM},
        findings=[(run.name, text) for run in runs for text in findings(run)],
        scores=(scores := _scores(runs, sets)),
        training=[*filter(None, _training_charts(runs))],
        sets={name: [*filter(None, _set_charts(runs, name))] for name in sets},
        settings=_settings(runs),
    )
    # A file's name need not be valid Unicode.
    with replacing(output, REPORT) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    latest: dict[str, dict[str, float]] = {name: {} for name in names}
    for run, name, metrics in scores["rows"]:
        latest[run] |= {f"{name}/{metric}": value for metric, value in metrics.items()}
    return latest


@cache
def template(name: str) -> Any:
    """Load one of the pages beside this file. All that is put into it is escaped."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader(__package__, ".")
    return Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template(name)


def _training_charts(runs: Sequence[History]) -> Iterator[Chart | None]:
    known = list({key: None for run in runs for record in run.train for key in record})
    for title, heads, from_zero in TRAINING:
        keys = [k for k in known for h in heads if k == h or k.startswith(h.rstrip("/") + "/")]
        # A single term is the loss itself.
        if title == "Loss terms" and len(keys) < 2:
            continue
        series = _series(runs, {key: key for key in (keys if len(runs) == 1 else keys[:1])})
        if title == "Loss":
            chance = _series(runs, {"chance": "chance_loss"})
            distinct = {one.points[0][1]: one for one in chance}.values()
            series += [one._replace(label="chance", dashed=True) for one in distinct]
        yield lay_out_chart(title, series, from_zero)


def _set_charts(runs: Sequence[History], name: str) -> Iterator[Chart | None]:
    """Chart a validation set's metrics.

    Several runs need the colours, so each of the main metrics then has a chart of its own.
    """
    if len(runs) > 1:
        for metric in (*HEADLINES, "loss"):
            yield lay_out_chart(
                metric, _series(runs, {metric: f"{name}/{metric}"}), metric != "loss"
            )
        return
    for title, metrics, from_zero in OF_A_SET:
        keys = {
            one.removeprefix(title.lower().replace(" ", "_") + "_"): f"{name}/{one}"
            for one in metrics
        }
        yield lay_out_chart(title, _series(runs, keys), from_zero)


def _series(runs: Sequence[History], keys: dict[str, str]) -> list[Series]:
    """Make a line for each of several runs, or else for each of the labelled keys."""
    if len(runs) > 1:
        lines = [(run.name, run.points(key)) for key in keys.values() for run in runs]
    else:
        lines = [(label, found) for label, key in keys.items() if (found := runs[0].points(key))]
    return [Series(*line, colour) for colour, line in enumerate(lines) if line[1]]


def _scores(runs: Sequence[History], sets: Sequence[str]) -> dict[str, Any]:
    """The latest headline metrics: a row for each set of each run."""
    rows = [
        (run.name, name, {m: some[-1] for m in HEADLINES if (some := run.values(f"{name}/{m}"))})
        for name in sets
        for run in runs
        if name in run.sets()
    ]
    return {"metrics": [m for m in HEADLINES if any(m in row[2] for row in rows)], "rows": rows}


def _settings(runs: Sequence[History]) -> list[tuple[str, list[str]]]:
    """List the settings that differ between several runs, or all of one run's."""
    rows = []
    for name in {name: None for run in runs for name in run.settings}:
        values = [run.settings.get(name) for run in runs]
        texts = [
            one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in values
        ]
        private = name == "prompt" and not all(run.settings.get("examples", True) for run in runs)
        if (len(runs) == 1 or len(set(texts)) > 1) and name != "output" and not private:
            rows.append((flag(name), texts))
    return rows
