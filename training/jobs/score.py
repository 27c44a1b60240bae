"""Give each clip and caption of a source its CLAP score, and name the clips that it repeats."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from open_clap.errors import AudioError, InputError
from open_clap.inference import batched
from open_clap.io.cache import name_of
from open_clap.io.claims import SCORES, SCORES_PAGE, claim, replacing
from open_clap.messages import valid_unicode
from open_clap.scores import paired_scores
from training.data.clip_reader import ClipReader
from training.data.source import Item, Needs, Source, Subset, warn_of_omissions
from training.data.sources.catalog import Catalog
from training.data.sources.formats.cells import SCORE
from training.data.sources.spec import Spec, validation_specs
from training.distributed.console import console
from training.distributed.join import join_world
from training.evaluation.reports.details import clip_name
from training.jobs.blocks import Blocks, embedding_column, open_blocks
from training.jobs.copies import Fingerprints, Match, nearest
from training.jobs.scored_table import Pair, ScoredSource, write_pairs
from training.reporting.examples import as_mp3, as_png, as_text, seen_and_heard
from training.reporting.page import template
from training.reporting.trackers import Guard
from training.settings.sections import BulkSettings

log = logging.getLogger(__name__)

# ---- Show a source's scores: their histogram, and a page on which to hear the worst pairs.

BINS, WIDTH = 20, 40


def histogram(scores: np.ndarray) -> str:
    """Draw a bar for each range of scores, with the share that `clap_score>=` its start keeps."""
    counts, edges = np.histogram(scores, BINS)
    kept = counts[::-1].cumsum()[::-1] / len(scores)
    lines = [f"{'from':>7}  {'kept':>5}  {'pairs':>{max(5, len(str(counts.max())))}}"]
    for edge, share, count in zip(edges, kept, counts, strict=False):
        bar = "#" * -(-WIDTH * count // counts.max())
        lines.append(f"{edge:7.3f}  {share:5.0%}  {count:{len(lines[0]) - 16}}  {bar}".rstrip())
    return "\n".join(lines)


def write_page(
    path: Path,
    name: str,
    scores: np.ndarray,
    worst: Iterable[tuple[float, Item, str, str]],
    reader: ClipReader,
) -> None:
    """Write one file that needs no other. Each of `worst` is a score, a clip, its name and text."""
    pairs = []
    for score, item, file, caption in worst:
        with suppress(AudioError):
            picture, waveform = seen_and_heard(reader.read(item).audio, reader.front_end)
            rate = reader.front_end.sample_rate
            sound = None if waveform is None else as_text(as_mp3(waveform, rate))
            pairs.append((score, file, caption, as_text(as_png(picture)), sound))
    page = template("scores.html").render(name=name, histogram=histogram(scores), pairs=pairs)
    with replacing(path, SCORES_PAGE) as written:
        written.write_text(valid_unicode(page), encoding="utf-8")


# ---- Give each clip and caption of a source its CLAP score, and name the clips that it repeats.

PERCENTS = (1, 5, 10, 25, 50, 75, 90)
WORST_SHOWN = 24
TEXTS_AT_ONCE = 2048
# For stored log-mels, which have no fingerprint.
DUPLICATE_COSINE = 0.97

Names = dict[int, tuple[str, float | None]]
"""By a usable clip's place among those, the name of the clip that it repeats, and the offset."""


def score_source(
    settings: BulkSettings, location: str, output: str, duplicates: bool, cosine: float | None
) -> dict[str, Any]:
    """Do the work of `training.score`, on every rank."""
    with join_world(settings.hardware) as world, console(world.is_main):
        log.info("Opening the data")
        catalog, spec = Catalog.create(settings.data), Spec.parse(location).absolute()
        pairs = world.run_on_all_ranks(lambda: ScoredSource(spec, catalog))
        target = world.on_main(lambda: _target(output, pairs))
        specs = validation_specs(settings.data)
        tests = world.run_on_all_ranks(
            lambda: [
                catalog.open(one, settings.data.val_where, needs=Needs(everything=True))
                for one in specs
            ]
        )
        for source in (pairs.source, *tests):
            warn_of_omissions(source)
        with open_blocks(settings, world, target) as blocks:
            keeps = bool(cosine) or any(one.has_log_mels for one in (pairs.source, *tests))
            key = name_of(pairs.source.fingerprint, spec, settings.data.reading)
            copies = target.with_name(f"{target.stem}-audio-{key[:12]}")
            describe = partial(_score_block, blocks, pairs, copies, keeps)
            table, problems = blocks.run(pairs.source, "source", describe)
            num_cached = blocks.num_cached()
            repeats = _repeats(blocks, pairs.source, table, duplicates, tests, cosine)
            result = world.on_main(lambda: _write(target, table, repeats, pairs.source, blocks))
        if copies.exists():
            log.info("The table names copies of the clips that had no file, in %s", copies)
            result["audio_copies"] = str(copies)
        num_bad = len(problems) + pairs.source.omissions.dropped
        return {**result, "num_bad": num_bad, "num_cached": num_cached}


def _target(output: str, pairs: ScoredSource) -> Path:
    target = Path(output).expanduser().absolute()
    if target.exists() and any(map(target.samefile, pairs.files)):
        raise InputError(f"--output {output} is the source itself: choose another name")
    claim(claim(target, SCORES).with_suffix(".html"), SCORES_PAGE)
    return target


def _score_block(
    blocks: Blocks,
    pairs: ScoredSource,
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


def _repeats(
    blocks: Blocks,
    source: Source,
    table: pa.Table,
    duplicates: bool,
    tests: list[Source],
    cosine: float | None,
) -> dict[str, Names]:
    """Name what each clip repeats: an earlier one, and one of the first test set that has any."""
    usable = Subset(source, table["clip"].to_numpy())
    prints = cache(lambda: Fingerprints(blocks, usable, "source"))
    embeddings = cache(
        lambda: blocks.as_array(table["embedding"], "source").reshape(len(table), -1)
    )

    def find(test: Source | None, name: str) -> dict[int, Match]:
        found: dict[int, Match] = {}
        has_log_mels = source.has_log_mels or (test is not None and test.has_log_mels)
        if cosine or has_log_mels:
            clips, theirs = np.arange(len(table)), None
            if test is not None:
                clips, theirs, _ = blocks.embed(test, name)
            alike = nearest(embeddings(), theirs, cosine or DUPLICATE_COSINE, blocks.world)
            found = {row: Match(int(clips[other])) for row, other in alike.items()}
        if has_log_mels:
            return found
        others = prints() if test is None else Fingerprints(blocks, test, name)
        return found | prints().copies_of(others)

    repeats: dict[str, Names] = {}
    if duplicates:
        repeats["duplicate"] = {
            row: (_pair(table["pairs"][other][0]).own["audio"], offset)
            for row, (other, offset) in find(None, "source").items()
        }
    for number, test in enumerate(tests):
        names = repeats.setdefault("test_duplicate", {})
        for row, (other, offset) in find(test, f"test{number}").items():
            names.setdefault(row, (clip_name(test, other), offset))
    return repeats


def _write(
    target: Path, table: pa.Table, repeats: Mapping[str, Names], source: Source, blocks: Blocks
) -> dict[str, Any]:
    """Write the pairs in the order of the source's rows, then the page. Return the summary."""
    texts, scores = pc.list_flatten(table["pairs"]), pc.list_flatten(table["scores"]).to_numpy()
    owners = np.repeat(np.arange(len(table)), pc.list_value_length(table["scores"]).to_numpy())
    order = np.argsort(pc.list_flatten(table["orders"]).to_numpy(), kind="stable")

    def rows() -> Iterator[tuple[Pair, dict[str, Any]]]:
        for at in order:
            found: dict[str, Any] = {SCORE: round(float(scores[at]), 6)}
            for kind, names in repeats.items():
                found[f"{kind}_of"], found[f"{kind}_offset"] = names.get(
                    int(owners[at]), ("", None)
                )
            yield _pair(texts[at]), found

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
    cut = sum(
        blocks.model.tokenizer.count_cut(_pair(one).own["caption"] for one in some)
        for some in batched(texts, TEXTS_AT_ONCE)
    )
    quantiles = zip(PERCENTS, np.percentile(scores, PERCENTS).tolist(), strict=True)
    return {
        **{"output": str(target), "page": str(page)},
        **{"num_samples": len(table), "num_pairs": len(scores), "num_captions_cut": cut},
        SCORE: float(scores.mean(dtype=float)),
        "quantiles": {f"{percent}%": round(value, 6) for percent, value in quantiles},
        **{f"num_{kind}s": len(names) for kind, names in repeats.items()},
    }


def _pair(cell: pa.Scalar) -> Pair:
    return Pair(*json.loads(cell.as_py()))
