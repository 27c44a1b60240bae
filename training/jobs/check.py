"""Decode every clip of a source, and sum it up in words and in figures."""

import hashlib
import math
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from open_clap.audio.decode import mix_down, require_in_range, stream_channels, warn_if_unheard
from open_clap.audio.stored import read_log_mel
from open_clap.config import FrontEndConfig
from open_clap.errors import AudioError, InputError
from open_clap.messages import printable
from training.data.source import (
    CHARACTERS_SHOWN,
    LABELS_SHOWN,
    LOG_MEL_SUFFIX,
    Annotations,
    Item,
    Samples,
    Source,
    count_labels,
    describe_reading,
    require_few_absent,
    similar_labels,
)
from training.data.sources.cache import IndexCache
from training.data.sources.catalog import Catalog
from training.data.sources.selection import Exclusions
from training.data.sources.spec import Spec, validation_specs
from training.data.table import TableSource
from training.data.workers import Deadline, in_workers
from training.settings.data import DataConfig, usable_cores

# ---- Decode every clip of a source, and note what it is.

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
        # These name channels that cancel, and sounds that are too high for the usual model.
        warn_if_unheard(mix_down(chunk, name), rate, FrontEndConfig.fmax, name)
        digest.update(chunk.tobytes())
        seconds, silent = seconds + len(chunk) / rate, silent and not chunk.any()
    if not seconds:
        raise AudioError(f"{name}: has no samples")
    return Finding(name, digest.digest(), seconds, rate, chunk.shape[1], silent, item.annotations)


# ---- Sum up a source: in words for its owner, and in figures for scripts.

CLIPS_SHOWN = TEXTS_SHOWN = 3


def check_source(text: str, config: DataConfig) -> dict[str, object]:
    workers = config.workers_or(usable_cores())
    # Absent files are listed, however many there are.
    lenient = replace(config, max_bad_fraction=math.nextafter(1, 0))
    catalog = Catalog(lenient, IndexCache.create(config, workers, refresh=True))
    source = catalog.open(spec := Spec.parse(text), config.train_where)
    source = Exclusions.read(config.exclude, catalog).apply(source, spec)
    others = [catalog.open(spec, config.val_where) for spec in validation_specs(config)]
    training = Tally(source, config)
    figures = training.figures()
    for other in others:
        tally = Tally(other, config)
        shared = [digest for digest in tally.names if digest in training.names]
        for digest in shared:
            _say(f"shared: {tally.names[digest]} is {training.names[digest]}")
        figures |= {f"{other.name}/{key}": value for key, value in tally.figures().items()}
        figures[f"{other.name}/num_shared"] = len(shared)
    width = max(map(len, figures))
    for key, value in figures.items():
        _say(f"{key:<{width}}  {_in_words(value)}")
    for one, prefix in [(source, ""), *((other, f"{other.name}/") for other in others)]:
        figures |= {prefix + key: value for key, value in _show_reading(one, config).items()}
    try:
        catalog.require_training_rows(source, spec)
        rows = source.table.source_rows if isinstance(source, TableSource) else len(source)
        require_few_absent(source, rows, replace(config, reading=spec.reading(config.reading)))
    except InputError as error:
        _say(f"Training would stop, since {error}")
    return figures


def _show_reading(source: Source, config: DataConfig) -> dict[str, object]:
    """Say how a source was read, and show some clips as a model gets them."""
    stored = source.stored()
    _say(f"How {source.name} was read:")
    for line in describe_reading(stored):
        _say(f"  {line}")
    # Spread over the source, which is often sorted.
    places = sorted({(len(source) - 1) * n // (CLIPS_SHOWN - 1) for n in range(CLIPS_SHOWN)})
    for index in places if len(source) else ():
        with suppress(AudioError):
            item = source.item(index)
            name = item.id if isinstance(item.audio, Samples) else item.audio.name
            texts, events = item.annotations.texts(config.prompt), item.annotations.events
            _say(f"  clip {index}: {name}")
            _say(f"    {_some(repr(text[:CHARACTERS_SHOWN]) for text in texts)}")
            if events:
                _say(
                    f"    {_some(f'{one.label} {one.onset:g}-{one.offset:g} s' for one in events)}"
                )
    labels = count_labels(stored)
    return {
        "columns": stored.reading.columns,
        "unused_columns": [*stored.reading.unused],
        "commonest_labels": dict(labels.most_common(2 * LABELS_SHOWN)),
        "similar_labels": similar_labels(labels),
    }


def _some(texts: Iterable[str]) -> str:
    rest = max(len(listed := [*texts]) - TEXTS_SHOWN, 0)
    return ", ".join([*listed[:TEXTS_SHOWN], *[f"and {rest} more"] * bool(rest)])


class Tally:
    """Goes through a source, and names each bad row and each duplicate on the way."""

    def __init__(self, source: Source, config: DataConfig) -> None:
        self.names: dict[bytes, str] = {}
        """The first clip with each digest."""
        self._omissions = source.omissions
        self._counts: Counter[str] = Counter()
        self._rates: Counter[int] = Counter()
        self._channels: Counter[int] = Counter()
        self._seconds, self._characters, self._words = array("d"), array("d"), array("d")
        self._captions: set[int] = set()
        self._labels: set[str] = set()
        for reason in [*source.omissions.absent, *source.omissions.bad]:
            _say(f"bad: {reason}")
        for found in survey(source, config):
            if isinstance(found, str):
                self._counts["unreadable"] += 1
                _say(f"bad: {found}")
            else:
                self._add(found)

    def figures(self) -> dict[str, object]:
        return {
            "num_samples": self._counts["usable"],
            "num_bad": self._counts["unreadable"] + self._omissions.dropped,
            "num_absent": len(self._omissions.absent),
            "num_missing": self._omissions.missing,
            "num_silent": self._counts["silent"],
            "num_duplicates": self._counts["usable"] - len(self.names),
            "hours": round(sum(self._seconds) / 3600, 6),
            "seconds": _spread(self._seconds),
            "sample_rates": dict(self._rates.most_common()),
            "channels": dict(self._channels.most_common()),
            "num_captions": len(self._words),
            "num_distinct_captions": len(self._captions),
            "caption_characters": _spread(self._characters),
            "caption_words": _spread(self._words),
            "num_labels": len(self._labels),
        }

    def _add(self, found: Finding) -> None:
        self._counts.update(usable=1, silent=int(found.silent))
        if found.silent:
            _say(f"silent: {found.name}")
        elif found.digest in self.names:
            _say(f"duplicate: {found.name} is {self.names[found.digest]}")
        self.names.setdefault(found.digest, found.name)
        if found.seconds and found.rate and found.channels:
            self._seconds.append(found.seconds)
            self._rates[found.rate] += 1
            self._channels[found.channels] += 1
        self._labels.update(found.annotations.labels)
        for caption in found.annotations.captions:
            self._captions.add(hash(caption))
            self._characters.append(len(caption))
            self._words.append(len(caption.split()))


def _spread(values: Sequence[float]) -> dict[str, float]:
    if not values:
        return {}
    figures = np.percentile(values, [0, 50, 100]).round(3).tolist()
    return dict(zip(("min", "median", "max"), figures, strict=True))


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {count:g}" for key, count in value.items()) or "-"
    return str(value)


def _say(line: str) -> None:
    tqdm.write(printable(line), file=sys.stderr)
