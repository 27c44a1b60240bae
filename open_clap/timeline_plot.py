"""Draw scores and events over time."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from open_clap.events import Event
from open_clap.messages import printable

INCHES_PER_LABEL, MOST_INCHES, LABEL_CHARACTERS = 0.4, 12, 40
# About a pixel each. A longer recording shows the highest score of several frames.
MOST_POINTS = 1500
LANE = 0.7
"""The share of a label's row that a score of 1 fills."""


class Panel(NamedTuple):
    """One recording."""

    title: str
    edges: np.ndarray
    """(frames + 1,), in seconds."""
    scores: np.ndarray
    """(frames, labels)."""
    labels: Sequence[str]
    events: Sequence[Event]
    """Drawn as bars under the scores."""


def plot_timelines(
    panels: Sequence[Panel], threshold: float, format: str = "png", inches: float = 12
) -> bytes:
    """Draw each label's scores in a row of its own, with a dotted line at the threshold."""
    from matplotlib.figure import Figure

    heights = [min(INCHES_PER_LABEL * len(one.labels), MOST_INCHES) + 0.8 for one in panels]
    figure = Figure(figsize=(inches, sum(heights)), layout="constrained")
    every_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, panel in zip(every_axes, panels, strict=True):
        _draw(axes, panel, threshold)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(file := io.BytesIO(), format=format, dpi=120)
    return file.getvalue()


def _draw(axes: Any, panel: Panel, threshold: float) -> None:
    firsts = np.arange(0, len(panel.scores), -(-len(panel.scores) // MOST_POINTS))
    edges = np.append(panel.edges[firsts], panel.edges[-1])
    for row, scores in enumerate(np.maximum.reduceat(panel.scores, firsts).T):
        colour = f"C{row % 10}"
        axes.stairs(LANE * scores - row, edges, baseline=-row, fill=True, color=colour, alpha=0.6)
        axes.axhline(LANE * threshold - row, color="0.6", linewidth=0.6, linestyle=":")
        own = (one for one in panel.events if one.label == panel.labels[row])
        bars = [(one.onset, one.offset - one.onset) for one in own]
        axes.broken_barh(bars, (-row - 0.17, 0.12), color="0.15", linewidth=0.5)
    names = [printable(label)[:LABEL_CHARACTERS] for label in panel.labels]
    axes.set_yticks(LANE / 2 - np.arange(len(names)), names, parse_math=False)
    axes.set(xlim=(0, edges[-1]), ylim=(0.75 - len(names), LANE + 0.05), xlabel="seconds")
    axes.set_title(printable(panel.title), loc="left", fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
