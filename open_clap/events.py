"""Sound events, and how scores over time become them."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from open_clap.errors import InputError

FRAMES_PER_SECOND = 10
"""Of a frame head. Frame `n` lasts from `n / 10` to `(n + 1) / 10` seconds."""
THRESHOLD = 0.5


class Event(NamedTuple):
    """A sound, and when it is heard. Times are in seconds from the recording's start."""

    onset: float
    offset: float
    label: str
    score: float = 1.0
    """Of a detected event, the highest of its frames."""


def merge_events(events: Iterable[Event]) -> list[Event]:
    """Join the events of a label that overlap or touch, and sort all by their onsets."""
    merged: list[Event] = []
    latest: dict[str, int] = {}
    for event in sorted(events):
        at = latest.get(event.label)
        if at is not None and event.onset <= merged[at].offset:
            merged[at] = merged[at]._replace(offset=max(merged[at].offset, event.offset))
        else:
            latest[event.label] = len(merged)
            merged.append(event)
    return merged


class EventArray(Sequence[Event]):
    """A long recording's true events, in a form that is small and quick for `within` to search."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.times = np.array([one[:2] for one in events], dtype=float).reshape(-1, 2)
        self._labels = [sys.intern(one.label) for one in events]

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: Any) -> Any:
        onset, offset = self.times[index].tolist()
        return Event(onset, offset, self._labels[index])


def within(events: Iterable[Event], start: float, seconds: float) -> list[Event]:
    """Cut events to the `seconds` from `start` on, and count their times from there."""
    if isinstance(events, EventArray):
        onsets, offsets = events.times.T
        events = [
            events[at] for at in np.flatnonzero((onsets - start < seconds) & (offsets > start))
        ]
    moved = (
        one._replace(onset=max(one.onset - start, 0), offset=min(one.offset - start, seconds))
        for one in events
    )
    return [one for one in moved if one.onset < one.offset]


def frame_edges(seconds: float) -> np.ndarray:
    """Return the times (frames + 1,) at which a recording's frames begin, and its end."""
    frames = max(1, math.ceil(round(seconds * FRAMES_PER_SECOND, 6)))
    return np.minimum(np.arange(frames + 1) / FRAMES_PER_SECOND, seconds)


def frame_centres(edges: np.ndarray) -> np.ndarray:
    return (edges[:-1] + edges[1:]) / 2


def active_frames(events: Iterable[Event], labels: Sequence[str], edges: np.ndarray) -> np.ndarray:
    """Mark (frames, labels) where a frame's centre lies in an event.

    An event that is too brief to hold any centre has the frame of its own middle.
    """
    centres, columns = frame_centres(edges), {label: at for at, label in enumerate(labels)}
    active = np.zeros((len(centres), len(labels)), dtype=bool)
    for onset, offset, label, _ in events:
        if label in columns and onset < edges[-1]:
            first, end = np.searchsorted(centres, [onset, offset]).tolist()
            if first == end:
                first = int(np.searchsorted(edges[1:-1], (onset + offset) / 2, "right"))
                end = first + 1
            active[first:end, columns[label]] = True
    return active


def smoothed(scores: np.ndarray) -> np.ndarray:
    """Take the median of every three of (frames, labels). That removes flickers and keeps edges."""
    padded = np.pad(scores, ((1, 1), (0, 0)), mode="edge")
    before, after = padded[:-2], padded[2:]
    return np.clip(scores, np.minimum(before, after), np.maximum(before, after))


def runs_of(active: np.ndarray) -> np.ndarray:
    """Return the first frame and the end (runs, 2) of each run of True in (frames,)."""
    return np.flatnonzero(np.diff(active, prepend=False, append=False)).reshape(-1, 2)


def events_above(
    threshold: float, scores: np.ndarray, labels: Sequence[str], edges: np.ndarray
) -> list[Event]:
    """Make an event of each run of frames whose scores (frames, labels) are above the threshold."""
    return sorted(
        Event(float(edges[first]), float(edges[end]), label, float(column[first:end].max()))
        for label, column in zip(labels, scores.T, strict=True)
        for first, end in runs_of(column > threshold)
    )


def peaks(logits: np.ndarray, edges: np.ndarray, most: int) -> list[tuple[float, float, float]]:
    """Find the `most` best moments in one phrase's logits (frames,), with no threshold.

    A moment lasts while the score stays above half of its peak. A lower peak that reaches a higher
    one in that way is part of it.

    Returns:
        The onset, offset and logit of each, best first.
    """
    logits = smoothed(logits[:, None])[:, 0]
    log_scores, found = -np.logaddexp(0, -logits), list[tuple[float, float, float]]()
    is_taken = np.zeros(len(logits), dtype=bool)
    for frame in np.argsort(-logits, kind="stable"):
        if len(found) == most:
            break
        if not is_taken[frame]:
            runs = runs_of(log_scores >= log_scores[frame] - math.log(2))
            first, end = runs[np.searchsorted(runs[:, 1], frame, "right")]
            if not is_taken[first:end].any():
                found.append((float(edges[first]), float(edges[end]), float(logits[frame])))
            is_taken[first:end] = True
    return found


def require_threshold(threshold: float) -> None:
    if not 0 <= threshold < 1:
        raise InputError(f"--threshold must be at least 0 and below 1, got {threshold}")


def clock(seconds: float) -> str:
    """Spell a time as a player shows it: `1:02:03.4`."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"
