"""Give each clip and caption of a source its CLAP score, and name its near-duplicates."""

import json
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from open_clap.atomic import writable_file
from open_clap.errors import InputError
from open_clap.io.cache import name_of
from open_clap.scores import paired_scores
from training.data.catalog import Catalog
from training.data.clip_reader import ClipReader
from training.data.laion_layout import validation_specs
from training.data.source import Source, warn_of_omissions
from training.data.spec import Spec
from training.data.tables.cells import SCORE
from training.data.tables.rows import open_rows
from training.distributed.console import console
from training.distributed.join import join_world
from training.evaluation.reports.details import clip_name
from training.reporting.guard import Guard
from training.scoring.blocks import Blocks, embedding_column, open_blocks
from training.scoring.duplicates import nearest
from training.scoring.page import histogram, write_page
from training.scoring.pairs import Pair, Pairs, write_pairs
from training.settings.sections import BulkSettings

log = logging.getLogger(__name__)

PERCENTS = (1, 5, 10, 25, 50, 75, 90)
WORST_SHOWN = 24

Names = dict[int, str]
"""By a usable clip's place among those, the name of the clip that it repeats."""


def score_source(
    settings: BulkSettings, location: str, output: str, duplicates: bool, least_cosine: float
) -> dict[str, Any]:
    """Do the work of `training.score`, on every rank."""
    with join_world(settings.hardware) as world, console(world.is_main):
        log.info("Opening the data")
        catalog, spec = Catalog.create(settings.data), Spec.parse(location).absolute()
        pairs = world.together(lambda: Pairs(spec, catalog))
        target = world.on_main(lambda: _target(output, pairs))
        specs = validation_specs(settings.data)
        tests = world.together(
            lambda: [catalog.open(one, settings.data.val_where) for one in specs]
        )
        for source in (pairs.source, *tests):
            warn_of_omissions(source)
        with open_blocks(settings, world, target) as blocks:
            matches, name = duplicates or bool(tests), "source"
            key = name_of(pairs.source.fingerprint, spec, settings.data.reading)
            copies = target.with_name(f"{target.stem}-audio-{key[:12]}")
            describe = partial(_score_block, blocks, pairs, copies, matches)
            table, problems = blocks.run(pairs.source, name, describe)
            num_cached = blocks.num_cached()
            repeats: dict[str, Names] = {}
            if matches:
                own = blocks.as_array(table["embedding"], name)
            if duplicates:
                found = nearest(own, None, least_cosine, world).items()
                repeats["duplicate_of"] = {
                    row: _pair(table["pairs"][other][0]).own["audio"] for row, other in found
                }
            if tests:
                repeats["test_duplicate_of"] = _in_tests(blocks, own, tests, least_cosine)
            result = world.on_main(lambda: _write(target, table, repeats, pairs.source, blocks))
        num_bad = len(problems) + pairs.source.omissions.dropped
        return {**result, "num_bad": num_bad, "num_cached": num_cached}


def _target(output: str, pairs: Pairs) -> Path:
    """Check the output. The only file that it may replace is an earlier result."""
    target = writable_file(
        str(Path(output).expanduser().absolute()), "--output", (".csv", ".parquet")
    )
    if target.exists():
        if any(map(target.samefile, pairs.files)):
            raise InputError(f"--output {output} is the source itself: choose another name")
        with open_rows(target, lambda columns: SCORE in columns) as (columns, *_):
            if SCORE not in columns:
                raise InputError(f"{output} exists and has no {SCORE}: choose another --output")
    return target


def _score_block(
    blocks: Blocks,
    pairs: Pairs,
    copies: Path,
    keeps_embeddings: bool,
    block: range,
    rows: Mapping[int, Tensor],
) -> dict[str, Any]:
    model, by_clip = blocks.model, pairs.of_clips(rows, copies / f"{block.start:09}.tar")
    captions = [[pair.own["caption"] for pair in some] for some in by_clip]
    distinct = [*dict.fromkeys(text for some in captions for text in some)]
    embedded = blocks.outputs.embed_text(model, distinct).to(model.device)
    places, scores = {text: place for place, text in enumerate(distinct)}, []
    for audio, some in zip(rows.values(), captions, strict=True):
        scores.append(
            paired_scores(model, audio[None].to(embedded), embedded[[*map(places.get, some)]])
        )
    if scores and not torch.cat(scores).isfinite().all():
        raise InputError("the model's embeddings are not finite: try --precision fp32")
    columns = {
        "clip": pa.array(rows, pa.int64()),
        "orders": pa.array([[pair.order for pair in one] for one in by_clip], pa.list_(pa.int64())),
        "pairs": pa.array(
            [[json.dumps(pair, default=str) for pair in one] for one in by_clip],
            pa.list_(pa.large_string()),
        ),
        "scores": pa.array([some.tolist() for some in scores], pa.list_(pa.float32())),
    }
    return columns | ({"embedding": embedding_column(rows)} if keeps_embeddings else {})


def _in_tests(blocks: Blocks, own: np.ndarray, tests: list[Source], least: float) -> Names:
    """Name what each clip repeats, in the first of the test sets that has such a clip."""
    found: Names = {}
    for number, source in enumerate(tests):
        clips, theirs, _ = blocks.embed(source, f"test{number}")
        for row, other in nearest(own, theirs, least, blocks.world).items():
            found.setdefault(row, clip_name(source, int(clips[other])))
    return found


def _write(
    target: Path, table: pa.Table, repeats: Mapping[str, Names], source: Source, blocks: Blocks
) -> dict[str, Any]:
    """Write the pairs in the order of the source's rows, then the page. Return the summary."""
    texts, scores = pc.list_flatten(table["pairs"]), pc.list_flatten(table["scores"]).to_numpy()
    owners = np.repeat(np.arange(len(table)), pc.list_value_length(table["scores"]).to_numpy())
    order = np.argsort(pc.list_flatten(table["orders"]).to_numpy(), kind="stable")

    def rows() -> Iterator[tuple[Pair, dict[str, Any]]]:
        for at in order:
            named = {column: names.get(int(owners[at]), "") for column, names in repeats.items()}
            yield _pair(texts[at]), {SCORE: round(float(scores[at]), 6), **named}

    write_pairs(target, rows)
    log.info("\n%s\n", histogram(scores))
    page, clips = target.with_suffix(".html"), table["clip"].to_numpy()
    with Guard()(page.name):
        lowest = ((at, _pair(texts[at]).own) for at in np.argsort(scores)[:WORST_SHOWN])
        worst = [
            (scores[at], source.item(int(clips[owners[at]])), own["audio"], own["caption"])
            for at, own in lowest
        ]
        reader = ClipReader.create(blocks.model, [source], blocks.settings.data.read_timeout)
        write_page(page, source.name, scores, worst, reader.unfilled)
        log.info("Wrote %s. Hear the lowest scores in %s", target, page)
    quantiles = zip(PERCENTS, np.percentile(scores, PERCENTS).tolist(), strict=True)
    return {
        **{"output": str(target), "num_samples": len(table), "num_pairs": len(scores)},
        SCORE: float(scores.mean(dtype=float)),
        "quantiles": {f"{percent}%": round(value, 6) for percent, value in quantiles},
        **{f"num_{column[:-3]}s": len(names) for column, names in repeats.items()},
    }


def _pair(cell: pa.Scalar) -> Pair:
    return Pair(*json.loads(cell.as_py()))
