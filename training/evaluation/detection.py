"""Score a model's detection on a set with events. Recordings are heard whole, however long."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from open_clap.audio.decode import resample
from open_clap.audio.recording import Recording, read_ahead
from open_clap.detection import FrameScorer
from open_clap.errors import AudioError
from open_clap.events import smoothed, within
from open_clap.inference import batched
from open_clap.messages import bar
from open_clap.model import CLAP
from training.data.augment.events import is_late
from training.data.source import Item, Samples
from training.evaluation import classification
from training.evaluation.event_metrics import Timeline, detection_metrics
from training.evaluation.outcome import Detected, Outcome, can_be_ranked
from training.evaluation.validation_set import ValidationSet


def detect_in_set(model: CLAP, data: ValidationSet) -> Outcome:
    """Score the frames of each clip that has times. Called on every rank."""
    config, embedder, classes = data.detection, data.embedder, data.classes
    batch_size, rate = embedder.clips_at_once, model.config.front_end.sample_rate
    scorer = FrameScorer.create(model, config.detection_window, config.detection_hop, batch_size)
    texts = [*data.phrase_texts.values()]
    rows = embedder.texts(model, [text for some in texts for text in some])
    columns = scorer.columns(classification.class_means(rows, [*map(len, texts)]))
    timed = [clip for clip, about in enumerate(data.annotations) if about.events is not None]

    def usable(clips: Sequence[int], problems: list[str]) -> Iterator[tuple[int, Recording]]:
        # Sources are not thread-safe, so only the decoding runs ahead.
        items = map(data.source.item, clips)
        opened = partial(recording_of, rate=rate, fmax=model.config.front_end.fmax)
        reads = read_ahead(opened, items, model.device)
        for clip, read in zip(clips, reads, strict=True):
            try:
                yield clip, read()
            except AudioError as error:
                problems.append(str(error))

    def timeline(clip: int, edges: np.ndarray, scores: np.ndarray) -> Timeline:
        events = [
            event._replace(label=classes.names[number])
            for event in within(data.annotations[clip].events or (), 0, edges[-1])
            for number in classes.numbers([event.label])
        ]
        return Timeline(edges, smoothed(scores), events)

    world, problems = embedder.world, list[str]()
    turns = [*batched(timed, batch_size)][world.rank :: world.size]
    # The work itself lies within `in_step`, so that a request to stop can break off a recording.
    scored = (
        (clip, timeline(clip, edges, scores))
        for turn in bar(turns, "batch", None if world.is_main else False)
        for clip, edges, scores in scorer.scores(usable(turn, problems), columns)
    )
    gathered = world.gather_objects((dict(embedder.in_step(scored)), problems))
    timelines = dict(sorted(pair for some, _ in gathered for pair in some.items()))
    problems = sorted(one for _, some in gathered for one in some)

    outcome = Outcome(data.counts(len(timelines), problems))
    if late := sum(
        is_late(event, one.edges[-1].item())
        for clip, one in timelines.items()
        for event in data.annotations[clip].events or ()
    ):
        outcome.metrics["num_events_beyond_end"] = late
    every_score = (torch.from_numpy(one.scores) for one in timelines.values())
    if timelines and can_be_ranked(data.name, *every_score):
        threshold = config.detection_threshold
        metrics, by_class = world.unless_stopped(
            partial(detection_metrics, [*timelines.values()], classes.names, threshold)
        )
        if by_class:
            count = sum(one["events"] for one in by_class.values())
            outcome.metrics |= {"num_events": count, **metrics, "threshold": threshold}
            outcome.detected = Detected(timelines, classes.names, by_class, threshold)
    return outcome


def recording_of(item: Item, rate: int, seconds: float = 0, fmax: float = np.inf) -> Recording:
    """Open a clip. If just its first `seconds` are needed, no more of a file is decoded."""
    audio = item.audio
    if isinstance(audio, Samples):
        return Recording.in_memory(resample(*audio, rate))
    if seconds:
        audio = replace(audio, end=min(audio.start + seconds, audio.end or np.inf))
    return Recording.open(audio, rate, fmax=fmax)
