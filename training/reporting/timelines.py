"""A few of an evaluation's recordings for the report: their scores and true events, and audio."""

from contextlib import suppress
from typing import Any

import numpy as np

from open_clap.errors import AudioError
from open_clap.events import FRAMES_PER_SECOND
from open_clap.timeline_plot import Panel, plot_timelines
from training.data.timing import within
from training.evaluation.detection import recording_of
from training.evaluation.outcome import Detected
from training.evaluation.reports.details import clip_name
from training.evaluation.validation_set import ValidationSet
from training.reporting.media import MP3_RATE, as_mp3, as_text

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
            recording = recording_of(data.source.item(clip), MP3_RATE)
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
