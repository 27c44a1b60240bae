"""Write the task of `time_to_quality`: scenes in which two to four real sounds follow each other.

A caption tells them in order, as in "dog, then seven, then rain". No two test scenes share one.
"""

import csv
import io
import tarfile
from pathlib import Path

import numpy as np

from open_clap.audio.decode import read_audio
from open_clap.audio.encode import encode_losslessly, to_16_bits

RATE, BLOCK = 16000, 800
SCENES = {"train": 6400, "dev": 1000, "test": 2000}
SHARD_SIZE = 400
SOUND_SECONDS, PAUSE_SECONDS, LEVEL_DB, NOISE_DB = (0.4, 0.9), (0.02, 0.1), (-6, 6), (-40, -15)

Sounds = dict[str, list[np.ndarray]]
"""The clips of each label."""


def write_task(data: Path, folder: Path) -> None:
    """Write each set's shards to a folder of its name. No source recording is in two sets."""
    sounds: dict[str, Sounds] = {name: {} for name in SCENES}
    for corpus in ("esc10", "fsdd"):
        for label, recordings in _recordings(data / corpus / "train.csv").items():
            sounds["train"][label] = [clip for some in recordings for clip in some]
        for label, recordings in _recordings(data / corpus / "test.csv").items():
            for turn, name in enumerate(["test", "dev"]):
                sounds[name][label] = [clip for some in recordings[turn::2] for clip in some]
    for seed, (name, count) in enumerate(SCENES.items()):
        random, labels = np.random.RandomState(seed), sorted(sounds[name])
        sequences: list[tuple[str, ...]] = []
        while len(sequences) < count:
            drawn = tuple(random.choice(labels, random.randint(2, 5), replace=False))
            sequences += [drawn] * (name == "train" or drawn not in sequences)
        (folder / name).mkdir(parents=True)
        for first in range(0, count, SHARD_SIZE):
            with tarfile.open(folder / name / f"{first // SHARD_SIZE:02}.tar", "w") as shard:
                for number, sequence in enumerate(sequences[first : first + SHARD_SIZE], first):
                    samples = to_16_bits(_scene(sequence, sounds[name], random))[:, None]
                    _add(shard, f"{number:05}.flac", encode_losslessly(samples, RATE)[1])
                    _add(shard, f"{number:05}.txt", ", then ".join(sequence).encode())


def _recordings(table: Path) -> dict[str, list[list[np.ndarray]]]:
    """Group each label's clips by source. ESC-10's names are fold, recording and take."""
    found: dict[str, dict[str, list[np.ndarray]]] = {}
    with table.open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            of_label = found.setdefault(row["label"].replace("_", " "), {})
            clips = of_label.setdefault(row["audio"].rsplit("-", 1)[0], [])
            clips.append(read_audio(table.parent / row["audio"], RATE))
    return {label: [*recordings.values()] for label, recordings in found.items()}


def _scene(sequence: tuple[str, ...], sounds: Sounds, random: np.random.RandomState) -> np.ndarray:
    parts = []
    for label in sequence:
        sound = _cut(sounds[label][random.randint(len(sounds[label]))], random)
        parts.append(sound / sound.std() * 10 ** (random.uniform(*LEVEL_DB) / 20))
        parts.append(np.zeros(int(random.uniform(*PAUSE_SECONDS) * RATE)))
    scene = np.concatenate(parts)
    scene += random.randn(len(scene)) * 10 ** (random.uniform(*NOISE_DB) / 20)
    return (scene * random.uniform(0.1, 0.9) / np.abs(scene).max()).astype(np.float32)


def _cut(clip: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Keep a short clip whole. Of a long one, take a stretch around a loud moment."""
    if len(clip) <= SOUND_SECONDS[1] * RATE:
        return clip
    size = int(random.uniform(*SOUND_SECONDS) * RATE)
    power = np.square(clip[: len(clip) // BLOCK * BLOCK], dtype=float).reshape(-1, BLOCK).sum(1)
    moment = BLOCK * random.choice(len(power), p=power / power.sum())
    start = int(np.clip(moment - size // 3, 0, len(clip) - size))
    fade = np.minimum(1, np.arange(size) / (0.005 * RATE))
    return clip[start : start + size] * fade * fade[::-1]


def _add(shard: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    shard.addfile(member, io.BytesIO(content))
