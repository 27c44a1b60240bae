"""The metrics of sound event detection, from each frame's scores and the true events.

`psds1` is the polyphonic sound detection score (Bilen et al., 2020) in DCASE's first scenario, over
every threshold (Ebbers et al., 2022). The F1 scores are those of Mesaros et al. (2016).
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from open_clap.events import Event, active_frames, merge_events, runs_of

METRICS = ("frame_map", "frame_auroc", "segment_f1", "event_f1", "psds1")
SEGMENT_SECONDS = 1
COLLAR_SECONDS, OFFSET_COLLAR_SHARE = 0.2, 0.2
# The share of a detection that must be true, and the share of an event that must be detected.
LEAST_OVERLAP = 0.7
MOST_FALSE_ALARMS_AN_HOUR = 100
# Times are compared to this many places, so that rounding cannot decide a tie.
DECIMALS = 6


class Timeline(NamedTuple):
    """One recording's scores and true events."""

    edges: np.ndarray
    """(frames + 1,): when each frame begins, and the recording's end, in seconds."""
    scores: np.ndarray
    """(frames, classes)."""
    events: Sequence[Event]


class _Track(NamedTuple):
    """One class in one recording."""

    edges: np.ndarray
    scores: np.ndarray
    """(frames,)."""
    active: np.ndarray
    """(frames,)."""
    truth: np.ndarray
    """(events, 2): their onsets and offsets, in order and apart."""


def detection_metrics(
    timelines: Sequence[Timeline], classes: Sequence[str], threshold: float
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Return the `METRICS`, and each class's own. A class with no true event is left out.

    Args:
        threshold: for the two F1 scores, which count the frames above it.
    """
    merged = [merge_events(one.events) for one in timelines]
    hours = sum(one.edges[-1] for one in timelines) / 3600
    by_class, curves = {}, []
    for column, name in enumerate(classes):
        tracks = []
        for (edges, scores, _), events in zip(timelines, merged, strict=True):
            own = [event for event in events if event.label == name]
            active = active_frames(own, [name], edges)[:, 0]
            truth = np.array([event[:2] for event in own], dtype=float).reshape(-1, 2)
            tracks.append(_Track(edges, scores[:, column].astype(float), active, truth))
        if any(track.active.any() for track in tracks):
            curves.append(_detection_curve(tracks, hours))
            by_class[name] = {
                "events": sum(len(track.truth) for track in tracks),
                **_frame_metrics(tracks),
                "segment_f1": _f1([_segment_counts(track, threshold) for track in tracks]),
                "event_f1": _f1([_event_counts(track, threshold) for track in tracks]),
                "psds1": _psds(curves[-1:]),
            }
    if not by_class:
        return {}, {}
    means = {
        metric: float(np.mean(known))
        for metric in METRICS
        if (known := [one[metric] for one in by_class.values() if not math.isnan(one[metric])])
    }
    return means | {"psds1": _psds(curves)}, by_class


def _frame_metrics(tracks: Sequence[_Track]) -> dict[str, float]:
    from sklearn.metrics import average_precision_score, roc_auc_score

    active = np.concatenate([track.active for track in tracks])
    scores = np.concatenate([track.scores for track in tracks])
    return {
        "frame_map": float(average_precision_score(active, scores)),
        "frame_auroc": math.nan if active.all() else float(roc_auc_score(active, scores)),
    }


def _f1(counts: Sequence[tuple[int, int, int]]) -> float:
    """Compute F1 from each recording's hits, detections and true items."""
    hits, detected, true = np.sum(counts, axis=0)
    return float(2 * hits / max(detected + true, 1))


def _detections(track: _Track, threshold: float) -> np.ndarray:
    return track.edges[runs_of(track.scores > threshold)]


def _segment_counts(track: _Track, threshold: float) -> tuple[int, int, int]:
    def segments(spans: np.ndarray) -> set[int]:
        bounds = (np.minimum(spans, track.edges[-1]) / SEGMENT_SECONDS).round(DECIMALS)
        return {one for start, end in bounds for one in range(math.floor(start), math.ceil(end))}

    detected, true = segments(_detections(track, threshold)), segments(track.truth)
    return len(detected & true), len(detected), len(true)


def _event_counts(track: _Track, threshold: float) -> tuple[int, int, int]:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    detected, truth = _detections(track, threshold), track.truth
    collars = np.maximum(COLLAR_SECONDS, np.diff(truth) * [0, OFFSET_COLLAR_SHARE])
    fits = ((abs(detected[:, None] - truth) - collars).round(DECIMALS) <= 0).all(2)
    hits = (maximum_bipartite_matching(csr_array(fits)) >= 0).sum() if fits.any() else 0
    return hits, len(detected), len(truth)


def _detection_curve(tracks: Sequence[_Track], hours: float) -> tuple[np.ndarray, np.ndarray]:
    """Return false alarms an hour, rising from 0, and the best share of events found at each."""
    changes = np.concatenate([part for track in tracks for part in _changes(track)])
    counts = _totals(changes[:, 0], changes[:, 1:])[1]
    alarms, found = np.concatenate([[[0, 0]], counts]).T
    order = np.argsort(alarms, kind="stable")
    events = sum(len(track.truth) for track in tracks)
    return alarms[order] / hours, np.maximum.accumulate(found[order]) / events


def _psds(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """Integrate the classes' mean share of events found, less its standard deviation."""
    rates = np.unique(np.concatenate([alarms for alarms, _ in curves]))
    rates = rates[rates <= MOST_FALSE_ALARMS_AN_HOUR]
    shares = np.stack([found[np.searchsorted(at, rates, "right") - 1] for at, found in curves])
    widths = np.diff(rates, append=MOST_FALSE_ALARMS_AN_HOUR) / MOST_FALSE_ALARMS_AN_HOUR
    return float(np.maximum(shares.mean(0) - shares.std(0), 0) @ widths)


def _changes(track: _Track) -> Iterator[np.ndarray]:
    """Yield rows of a score, and the false alarms and found events that a threshold gains there."""

    def rows(scores: np.ndarray, alarms: np.ndarray | int, found: np.ndarray | int) -> np.ndarray:
        return np.stack(np.broadcast_arrays(scores, alarms, found), 1)[np.isfinite(scores)]

    if not len(track.truth):
        # All are false here: a peak begins one, and a trough joins two.
        rises = np.diff(track.scores, prepend=-np.inf, append=-np.inf) > 0
        change = -np.diff(rises.astype(int))
        yield rows(track.scores[change != 0], change[change != 0], 0)
        return
    frames, born, joined = _all_detections(track.scores)
    starts, ends = track.edges[frames].T

    def overlaps(onset: float, offset: float) -> np.ndarray:
        return np.maximum(np.minimum(ends, offset) - np.maximum(starts, onset), 0)

    is_true = _is_enough(sum(overlaps(*event) for event in track.truth), ends - starts)
    yield rows(born[~is_true], 1, 0)
    yield rows(joined[~is_true], -1, 0)
    for onset, offset in track.truth:
        counted = is_true & ((seconds := overlaps(onset, offset)) > 0)
        scores, covered = _totals(
            np.concatenate([born[counted], joined[counted]]),
            np.concatenate([seconds[counted], -seconds[counted]]),
        )
        yield rows(scores, 0, np.diff(_is_enough(covered, offset - onset).astype(int), prepend=0))


def _all_detections(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List every run of frames that some threshold detects. There are no more than frames.

    Returns:
        Their first frames and ends (runs, 2); the score at which a falling threshold makes each;
        and that at which it becomes part of a longer one.
    """
    values, runs = [*scores.tolist(), -math.inf], []
    open_runs = [(0, -math.inf)]
    for frame, score in enumerate(values):
        first = frame
        while open_runs[-1][1] > score:
            first, lowest = open_runs.pop()
            runs.append((first, frame, lowest, max(score, open_runs[-1][1])))
        if open_runs[-1][1] < score:
            open_runs.append((first, score))
    table = np.array(runs)
    return table[:, :2].astype(int), table[:, 2], table[:, 3]


def _totals(scores: np.ndarray, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct scores, falling, and the sum of all the changes down to each."""
    order = np.argsort(-scores, kind="stable")
    falling = scores[order]
    is_last = np.append(falling[1:] != falling[:-1], True)[: len(scores)]
    return falling[is_last], changes[order].cumsum(0)[is_last]


def _is_enough(overlap: np.ndarray | float, seconds: np.ndarray | float) -> np.ndarray:
    return np.round(overlap, DECIMALS) >= np.round(LEAST_OVERLAP * seconds, DECIMALS)
