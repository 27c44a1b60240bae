"""Lay out line charts, for the page to draw as SVG."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from training.reporting.history import Points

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
