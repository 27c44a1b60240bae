"""The metrics of sound event detection, from each frame's scores and the true events.

`psds1` is the polyphonic sound detection score (Bilen et al., 2020) in DCASE's first scenario, over
every threshold (Ebbers et al., 2022). The F1 scores are those of Mesaros et al. (2016).
"""

import math
from collections import defaultdict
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
    by_label = [defaultdict[str, list[Event]](list) for _ in timelines]
    for lists, timeline in zip(by_label, timelines, strict=True):
        for event in merge_events(timeline.events):
            lists[event.label].append(event)
    hours = sum(one.edges[-1] for one in timelines) / 3600
    by_class, curves = {}, []
    for column, name in enumerate(classes):
        tracks = []
        for (edges, scores, _), lists in zip(timelines, by_label, strict=True):
            active = active_frames(lists[name], [name], edges)[:, 0]
            truth = np.array([event[:2] for event in lists[name]], dtype=float).reshape(-1, 2)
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
    # Only the detections that begin near an event can match it.
    reach = truth[:, :1] + [-2 * COLLAR_SECONDS, 2 * COLLAR_SECONDS]
    events, near = _pairs(*np.searchsorted(detected[:, 0], reach).T)
    fits = ((abs(detected[near] - truth[events]) - collars[events]).round(DECIMALS) <= 0).all(1)
    graph = csr_array((fits[fits], (near[fits], events[fits])), (len(detected), len(truth)))
    hits = (maximum_bipartite_matching(graph) >= 0).sum() if fits.any() else 0
    return hits, len(detected), len(truth)


def _pairs(firsts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each index `n` with every number from `firsts[n]` up to `ends[n]`, as two arrays."""
    counts = ends - firsts
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) + (ends - counts.cumsum())[indices]


def _detection_curve(tracks: Sequence[_Track], hours: float) -> tuple[np.ndarray, np.ndarray]:
    """Return false alarms an hour, rising from 0, and the best share of events found at each."""
    changes = np.concatenate([part for track in tracks for part in _changes(track)])
    changes = changes[np.argsort(-changes[:, 0], kind="stable")]
    is_last_of_score = np.diff(changes[:, 0], append=-np.inf) != 0
    alarms, found = np.concatenate([[[0, 0]], changes[:, 1:].cumsum(0)[is_last_of_score]]).T
    order = np.argsort(alarms, kind="stable")
    events = sum(len(track.truth) for track in tracks)
    order = order[alarms[order] / hours <= MOST_FALSE_ALARMS_AN_HOUR]
    return alarms[order] / hours, np.maximum.accumulate(found[order]) / events


def _psds(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """Integrate the classes' mean share of events found, less its standard deviation."""
    rates = np.unique(np.concatenate([alarms for alarms, _ in curves]))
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
    (onsets, offsets), spans = track.truth.T, track.edges[frames]
    # The seconds of true events up to each onset and each offset, and so within any span.
    so_far = np.diff(track.truth, prepend=track.truth[:, :1]).cumsum()
    overlaps = np.diff(np.interp(spans, track.truth.ravel(), so_far))
    is_true = _is_enough(overlaps, np.diff(spans))[:, 0]
    yield rows(born[~is_true], 1, 0)
    yield rows(joined[~is_true], -1, 0)

    # A true detection alone finds the events that lie within it.
    born, joined, (starts, ends) = born[is_true], joined[is_true], spans[is_true].T
    first, end = np.searchsorted(onsets, starts), np.searchsorted(offsets, ends, "right")
    yield rows(born, 0, np.maximum(end - first, 0))
    yield rows(joined, 0, -np.maximum(end - first, 0))

    # It may share the event that holds its start, and another that holds its end, with others.
    runs, events = np.tile(np.arange(len(starts)), 2), np.r_[first - 1, np.maximum(end, first)]
    exists = (events >= 0) & (events < len(onsets))
    runs, events = runs[exists], events[exists]
    seconds = np.minimum(ends[runs], offsets[events]) - np.maximum(starts[runs], onsets[events])
    runs, events, seconds = (one[seconds > 0] for one in (runs, events, seconds))
    scores, events = np.r_[born[runs], joined[runs]], np.tile(events, 2)
    # Each event's changes add up to 0, so one running sum serves them all.
    order = np.lexsort((-scores, events))
    covered = np.r_[seconds, -seconds][order].cumsum()
    is_found = _is_enough(covered, (offsets - onsets)[events[order]]) & (covered.round(9) > 0)
    yield rows(scores[order], 0, np.diff(is_found.astype(int), prepend=0))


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


def _is_enough(overlap: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    return np.round(overlap, DECIMALS) >= np.round(LEAST_OVERLAP * seconds, DECIMALS)
