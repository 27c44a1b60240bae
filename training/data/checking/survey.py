"""Decode every clip of a source, and note what it is."""

import hashlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from open_clap.audio.decode import mix_down, require_in_range, stream_channels
from open_clap.audio.stored import read_log_mel
from open_clap.errors import AudioError
from training.data.deadline import Deadline
from training.data.source import LOG_MEL_SUFFIX, Annotations, Item, Samples, Source
from training.data.workers import in_workers
from training.settings.data import DataConfig, usable_cores

CLIPS_AT_ONCE = 32


class Finding(NamedTuple):
    name: str
    digest: bytes
    """Of the decoded samples, so that it is the same in any lossless format."""
    seconds: float | None
    """Unknown for log-mels, like the rate and the channels."""
    rate: int | None
    channels: int | None
    silent: bool
    annotations: Annotations


def survey(source: Source, config: DataConfig) -> Iterator[Finding | str]:
    """Yield a finding for each usable clip, and a reason for each other."""
    starts = range(0, len(source), CLIPS_AT_ONCE)
    look = partial(_some_findings, source, Deadline(config.read_timeout))
    with tqdm(desc=source.name, total=len(source), unit="clip", disable=None, leave=False) as bar:
        workers = config.workers_or(usable_cores()) if len(starts) > 1 else 0
        for some in in_workers(look, starts, workers):
            yield from some
            bar.update(len(some))


def _some_findings(source: Source, deadline: Deadline, start: int) -> list[Finding | str]:
    found: list[Finding | str] = []
    for item in map(source.item, range(start, min(start + CLIPS_AT_ONCE, len(source)))):
        name = item.id if isinstance(item.audio, Samples) else item.audio.name
        try:
            found.append(deadline.run(partial(_finding, item, name), name))
        except AudioError as error:
            found.append(str(error))
    return found


def _finding(item: Item, name: str) -> Finding:
    audio, digest = item.audio, hashlib.blake2b(digest_size=16)
    if isinstance(audio, Samples):
        chunks = iter([(audio.rate, audio.waveform[:, None])])
    elif item.suffix == LOG_MEL_SUFFIX:
        digest.update(read_log_mel(audio, None).numpy().tobytes())
        digest.update(f"{audio.start} {audio.end}".encode())
        return Finding(name, digest.digest(), None, None, None, False, item.annotations)
    else:
        chunks = stream_channels(audio)
    seconds, silent = 0.0, True
    for rate, chunk in chunks:
        require_in_range(chunk, f"{name}:")
        mix_down(chunk, name)  # which warns of channels that cancel
        digest.update(chunk.tobytes())
        seconds, silent = seconds + len(chunk) / rate, silent and not chunk.any()
    if not seconds:
        raise AudioError(f"{name}: has no samples")
    return Finding(name, digest.digest(), seconds, rate, chunk.shape[1], silent, item.annotations)
