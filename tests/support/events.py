"""Recordings with known events, and seeded cases for the detection metrics."""

import numpy as np

from open_clap.events import Event, active_frames, frame_edges, merge_events
from tests.support.sounds import PITCHES, tone, write_wav
from training.evaluation.event_metrics import Timeline

RATE = 16000
CLASSES = ["dog", "rain", "siren"]


def with_tones(seconds, events, rate=RATE, seed=0):
    """Faint noise, with the tone of each event's label."""
    samples = np.random.RandomState(seed).normal(0, 0.003, round(seconds * rate)).astype("f")
    for onset, offset, label in events:
        sound, at = tone(PITCHES[label], offset - onset, rate), round(onset * rate)
        samples[at : at + len(sound)] += sound / 2
    return samples


def write_events(folder, files=9):
    """Recordings of 0.7 to 4 s, the last with no event, and their table in DESED's format."""
    random, rows = np.random.RandomState(0), ["filename\tonset\toffset\tevent_label"]
    folder.mkdir(exist_ok=True)
    for number in range(files):
        seconds, events = round(random.uniform(0.7, 4), 2), []
        for label in [*PITCHES][number % 3 :][:2] * (number < files - 1):
            onset = round(random.uniform(0, seconds - 0.4), 2)
            events.append((onset, min(round(onset + random.uniform(0.3, 1), 2), seconds), label))
        write_wav(folder / f"{number}.wav", with_tones(seconds, events, seed=number), RATE)
        rows += ["\t".join(map(str, [f"{number}.wav", *one])) for one in events or [[""] * 3]]
    (table := folder / "events.tsv").write_text("\n".join(rows) + "\n")
    return table


def random_case(seed):
    """Noisy scores around true events. Odd seeds have many ties, and events on the frames' grid."""
    random, timelines = np.random.RandomState(seed), []
    for _ in range(12):
        edges, events = frame_edges(round(random.uniform(5, 60), 2)), []
        for _ in range(random.randint(8)):
            onset = round(random.uniform(0, edges[-1] - 1), 1 if seed % 2 else 3)
            offset = min(round(onset + random.uniform(0.15, 4), 1 if seed % 2 else 3), edges[-1])
            events.append(Event(onset, offset, CLASSES[random.randint(3)]))
        noise = random.rand(len(edges) + 1, 3)
        scores = 0.3 * active_frames(events, CLASSES, edges) + (noise[2:] + noise[:-2]) / 3.6
        timelines.append(Timeline(edges, scores.round(1 if seed % 2 else 6), events))
    return timelines


def for_the_peer(timelines, classes, threshold):
    files = {
        str(number): {
            "edges": edges.tolist(),
            "scores": scores.tolist(),
            "events": [event[:3] for event in merge_events(events)],
        }
        for number, (edges, scores, events) in enumerate(timelines)
    }
    return {"classes": classes, "threshold": threshold, "files": files}
