"""Pictures of a detector's scores over time, for `detect` and for the report."""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from open_clap.errors import AudioError
from open_clap.events import FRAMES_PER_SECOND, Event, within
from open_clap.io.claims import PICTURE_MARK
from open_clap.messages import printable
from training.evaluation.detection import recording_of
from training.evaluation.outcome import Detected
from training.evaluation.reports.details import clip_name
from training.evaluation.validation_set import ValidationSet
from training.reporting.examples import MP3_RATE, as_mp3, as_text

# ---- Draw scores and events over time.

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
        figure.savefig(
            file := io.BytesIO(), format=format, dpi=120, metadata={"Creator": PICTURE_MARK}
        )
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


# ---- A few of an evaluation's recordings for the report: their scores and true events, and audio.

RECORDINGS, SECONDS, LABELS, INCHES = 4, 30, 6, 6


def timelines_of(data: ValidationSet, detected: Detected) -> list[dict[str, Any]]:
    """Show the start of the same recordings each time, with their classes and the best others."""
    clips, shown = [clip for clip, one in detected.timelines.items() if one.events], []
    for clip in clips[:: -(-len(clips) // RECORDINGS)]:
        edges, scores, events = detected.timelines[clip]
        edges, scores = (
            edges[: SECONDS * FRAMES_PER_SECOND + 1],
            scores[: SECONDS * FRAMES_PER_SECOND],
        )
        events = within(events, 0, edges[-1])
        is_heard = np.isin(detected.classes, [event.label for event in events])
        columns = np.argsort(-(scores.max(0) + is_heard), kind="stable")[:LABELS]
        panel = Panel(
            "", edges, scores[:, columns], [detected.classes[at] for at in columns], events
        )
        with suppress(AudioError):
            recording = recording_of(data.source.item(clip), MP3_RATE, SECONDS)
            (samples,) = recording.spans([(0, SECONDS * MP3_RATE)])
            picture = plot_timelines([panel], detected.threshold, inches=INCHES)
            shown.append(
                {
                    "file": clip_name(data.source, clip),
                    "picture": as_text(picture),
                    "waveform": as_text(as_mp3(samples.clamp(-1, 1), MP3_RATE)),
                }
            )
    return shown
