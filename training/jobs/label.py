"""`classify --output`: label each clip of a source, in a table that is itself a source."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow.parquet import write_table
from torch import Tensor

from open_clap.audio.excerpt import Excerpt
from open_clap.errors import InputError
from open_clap.files import find_audio, has_audio_suffix
from open_clap.inference import batched, embed_labels, inferring
from open_clap.io.cache import name_of
from open_clap.io.claims import LABELS, claim, replacing
from open_clap.weights.loading import load
from open_clap.weights.probe_folder import load_probe
from training.data.source import Item, Needs, Source, Subset, listed, warn_of_omissions
from training.data.sources.catalog import Catalog
from training.data.sources.spec import Spec, id_in
from training.data.table import ClipRow, TableSource, build_table
from training.distributed.console import console
from training.distributed.join import join_world
from training.evaluation.embed import Embedder
from training.evaluation.reports.details import write_csv
from training.jobs.files import require_probe
from training.jobs.scored_table import Pair, ScoredSource
from training.settings.sections import Settings

log = logging.getLogger(__name__)

CLIPS_AT_ONCE = 10_000
COLUMNS = ("audio", "start", "end", "channel", "label", "score")


class _Clips(ScoredSource):
    """A source or some audio files. Each clip has one `Pair`, which says just where it is."""

    def __init__(self, places: list[str], catalog: Catalog) -> None:
        self._cache, self.files = catalog.cache.folder, []
        self.source: Source
        if places[1:] or (has_audio_suffix(places[0]) and Path(places[0]).is_file()):
            paths = (str(Path(path).absolute()) for path in find_audio(places))
            rows = (ClipRow(id_in(path), path, Path(path).stat().st_size) for path in paths)
            self.source = TableSource("the files", build_table(rows))
        else:
            spec, needs = Spec.parse(places[0]).absolute(), Needs(texts=False, everything=True)
            self.source, table = catalog.open(spec, needs=needs), catalog.table(spec, needs=needs)
            self.files = table.files if table else []

    def _pairs(self, clip: int, item: Item, name: str) -> Iterator[Pair]:
        audio, where = item.audio, dict[str, Any](audio=name)
        if isinstance(audio, Excerpt) and (audio.start or audio.end is not None):
            where |= {
                "start": repr(audio.start),
                "end": "" if audio.end is None else repr(audio.end),
            }
        if isinstance(audio, Excerpt) and audio.channel is not None:
            where["channel"] = str(audio.channel)
        yield Pair(clip, where, {})


def label_source(
    settings: Settings,
    pretrained: str,
    device: str,
    batch_size: int | None,
    files: list[str],
    labels: list[str] | None,
    prompt: list[str],
    cosines: bool,
    output: str,
    trust_code: bool,
) -> dict[str, Any]:
    """Write each clip's best label, of `labels` or of a probe's classes. Called on every rank."""
    if not labels:
        require_probe(pretrained, prompt, cosines)
    with join_world(replace(settings.hardware, device=device)) as world, console(world.is_main):
        clips = world.run_on_all_ranks(lambda: _Clips(files, Catalog.create(settings.data)))
        if os.path.realpath(Path(output).expanduser()) in map(os.path.realpath, clips.files):
            raise InputError(f"--output {output} is the source itself: choose another name")
        target, source = world.on_main(lambda: claim(output, LABELS).absolute()), clips.source
        warn_of_omissions(source)
        opener: Any = load if labels else load_probe
        whole = world.run_on_all_ranks(
            lambda: opener(pretrained, device=world.device, trust_code=trust_code)
        )
        model, probe = (whole, None) if labels else (whole.model, whole)
        classes = embed_labels(model, labels, prompt) if labels else {}
        names = [*classes] if labels else whole.classes

        def scores_of(rows: Tensor) -> Tensor:
            if probe:
                return probe.head.probabilities(rows)
            found = model.similarities(rows.to(world.device), torch.stack([*classes.values()]))
            return found if cosines else (model.logit_scale_a.exp() * found).softmax(1)

        embedder = Embedder(world, batch_size, settings.data).storing()
        best, problems = dict[int, tuple[str, float]](), list[str]()
        with inferring(whole, gradients=False):
            for first in range(0, len(source), CLIPS_AT_ONCE):
                some = np.arange(first, min(first + CLIPS_AT_ONCE, len(source)))
                found = embedder.clips(model, Subset(source, some), probe)
                problems += found.problems
                if found.clips:
                    values, places = (one.tolist() for one in scores_of(found.rows).max(1))
                    for clip, place, value in zip(found.clips, places, values, strict=True):
                        best[first + clip] = names[place], round(value, 6)
        if not best:
            raise InputError(f"no clip of {source.name} is usable; {problems[0]}")
        if not all(np.isfinite(score) for _, score in best.values()):
            raise InputError(f"the scores of {pretrained} are not finite")
        if problems:
            log.warning("%s: left out %d clips:%s", source.name, len(problems), listed(problems))
        world.on_main(lambda: _write(target, clips, best))
        counts = dict.fromkeys(names, 0)
        for label, _ in best.values():
            counts[label] += 1
        num_bad = len(problems) + source.omissions.dropped
        return {"output": output, "num_samples": len(best), "num_bad": num_bad, "counts": counts}


def _write(target: Path, clips: _Clips, best: dict[int, tuple[str, float]]) -> None:
    """Write the table. Audio that is in no lasting file is copied to a folder beside it."""
    key = name_of(clips.source.fingerprint, clips.files)[:12]
    copies, rows = target.with_name(f"{target.stem}-audio-{key}"), []
    for some in batched(best, CLIPS_AT_ONCE):
        for (pair,) in clips.of_clips(some, copies / f"{some[0]:09}.tar"):
            rows.append(pair.own | dict(zip(("label", "score"), best[pair.order], strict=True)))
    header = [name for name in COLUMNS if any(name in row for row in rows)]
    columns = [[row.get(name, "") for row in rows] for name in header]
    if target.suffix.lower() == ".csv":
        write_csv(target, header, zip(*columns, strict=True), LABELS)
    else:
        with replacing(target, LABELS) as partial:
            write_table(pa.table(columns, header), partial)
    if copies.exists():
        log.info("The table names copies of the clips that had no file, in %s", copies)
