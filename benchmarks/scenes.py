"""Write test scenes for detection, in other ways than the mixer that training uses.

They are 6 to 24 s long, lie over real ambiences or music, and cut their events by another rule.
"""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from open_clap.audio.decode import read_audio
from open_clap.audio.encode import encode_losslessly, to_16_bits

RATE, BLOCK = 48000, 2400
SCENE_SECONDS, EVENT_SECONDS, SECONDS_PER_EVENT = (6, 24), (1, 4), 3
ABOVE_BACKGROUND_DB = (3, 20)
# An event lasts while it is within this of its peak, and through shorter pauses than this.
RANGE_DB, PAUSE_BLOCKS = 20, 8


def clips_in(table: Path, column: str, *values: str) -> list[tuple[Path, str]]:
    """List the path and label of each row that has one of the values in the column."""
    with table.open() as file:
        rows = [row for row in csv.DictReader(file) if row[column] in values]
    return [(table.parent / row["audio"], row["label"]) for row in rows]


def write_scenes(
    folder: Path,
    clips: Sequence[tuple[Path, str]],
    backgrounds: Sequence[Path],
    seconds: float,
    seed: int,
) -> Path:
    """Write scenes that last `seconds` in all, and return their table in DESED's format."""
    random, rows = np.random.RandomState(seed), ["filename\tonset\toffset\tevent_label"]
    folder.mkdir(parents=True)
    turns: list[int] = []
    while seconds > 0:
        length = int(random.uniform(*SCENE_SECONDS) * RATE)
        ambience = read_audio(backgrounds[random.randint(len(backgrounds))], RATE)
        scene = _at_level(np.resize(np.trim_zeros(ambience), length), 0)
        name = f"{len(rows):04}.flac"
        for _ in range(max(1, random.poisson(length / RATE / SECONDS_PER_EVENT))):
            turns = turns or random.permutation(len(clips)).tolist()
            path, label = clips[turns.pop()]
            event = _event(read_audio(path, RATE), random.uniform(*EVENT_SECONDS))
            at = random.randint(length - len(event))
            scene[at : at + len(event)] += _at_level(event, random.uniform(*ABOVE_BACKGROUND_DB))
            rows.append(f"{name}\t{at / RATE:.3f}\t{(at + len(event)) / RATE:.3f}\t{label}")
        scene *= random.uniform(0.2, 0.9) / np.abs(scene).max()
        (folder / name).write_bytes(encode_losslessly(to_16_bits(scene)[:, None], RATE)[1])
        seconds -= length / RATE
    (table := folder / "events.tsv").write_text("\n".join(rows) + "\n")
    return table


def _event(clip: np.ndarray, most_seconds: float) -> np.ndarray:
    """Cut out the loudest stretch of a clip."""
    power = np.square(clip[: len(clip) // BLOCK * BLOCK]).reshape(-1, BLOCK).mean(1)
    (loud,) = np.nonzero(power > power.max() * 10 ** (-RANGE_DB / 10))
    stretches = np.split(loud, np.nonzero(np.diff(loud) > PAUSE_BLOCKS)[0] + 1)
    best = max(stretches, key=lambda blocks: power[blocks].sum())
    best = best[best < best[0] + most_seconds * RATE / BLOCK]
    event = clip[best[0] * BLOCK : (best[-1] + 1) * BLOCK]
    fade = np.minimum(1, np.arange(len(event), dtype=np.float32) / (0.005 * RATE))
    return event * fade * fade[::-1]


def _at_level(samples: np.ndarray, decibels: float) -> np.ndarray:
    return samples * np.float32(10 ** (decibels / 20) / samples.std())
