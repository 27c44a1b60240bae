"""Sum up a source: in words for its owner, and in figures for scripts."""

import sys
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from open_clap.messages import printable
from training.data.catalog import Catalog
from training.data.checking.survey import Finding, survey
from training.data.laion_layout import validation_specs
from training.data.selection import Exclusions
from training.data.source import Source
from training.data.sources.cache import IndexCache
from training.data.spec import Spec
from training.settings.data import DataConfig, usable_cores


def check_source(text: str, config: DataConfig) -> dict[str, object]:
    workers = config.workers_or(usable_cores())
    catalog = Catalog(config, IndexCache.create(config, workers, refresh=True))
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
    return figures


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
