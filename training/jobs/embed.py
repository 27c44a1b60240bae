"""Embed a source's clips or captions into one file."""

import logging
from pathlib import Path
from typing import Any

from open_clap.atomic import writable_file
from open_clap.audio.excerpt import Excerpt
from open_clap.embedding_file import SUFFIXES, write_embeddings
from open_clap.errors import InputError
from training.data.catalog import Catalog
from training.data.source import Item, Source, warn_of_omissions
from training.data.spec import Spec
from training.data.tables.finder import IN_SHARD
from training.distributed.console import console
from training.distributed.join import join_world
from training.evaluation.embed import Embedder
from training.scoring.blocks import Blocks, open_blocks
from training.settings.sections import BulkSettings

log = logging.getLogger(__name__)


def embed(settings: BulkSettings, location: str, output: str, captions: bool) -> dict[str, Any]:
    """Do the work of `training.embed`, on every rank."""
    with join_world(settings.hardware) as world, console(world.is_main):
        target = world.on_main(lambda: writable_file(output, "--output", SUFFIXES))
        log.info("Opening the data")
        catalog, spec = Catalog.create(settings.data), Spec.parse(location).absolute()
        source = world.together(lambda: catalog.open(spec))
        if (table := catalog.table(spec)) and target.resolve() in map(Path.resolve, table.files):
            raise InputError(f"--output {output} is the source itself: choose another name")
        warn_of_omissions(source)
        with open_blocks(settings, world, target) as blocks:
            columns, skipped = (
                _captions(blocks, source) if captions else _clips(blocks, source, spec)
            )
            world.on_main(lambda: write_embeddings(target, columns))
            count, dim = columns["embeddings"].shape
        return {"output": output, "num_embeddings": count, "dim": dim, "skipped": skipped}


def _clips(blocks: Blocks, source: Source, spec: Spec) -> tuple[dict[str, Any], list[str]]:
    name = blocks.name_for(source, spec, blocks.settings.data.reading)
    clips, embeddings, problems = blocks.embed(source, name)
    return {**_names(source, clips.tolist()), "embeddings": embeddings}, problems


def _captions(blocks: Blocks, source: Source) -> tuple[dict[str, Any], list[str]]:
    settings = blocks.settings
    by_clip = [source.annotations(clip).texts(settings.data.prompt) for clip in range(len(source))]
    texts = [text for some in by_clip for text in some]
    embedder = Embedder(blocks.world, settings.evaluation.eval_batch_size, settings.data)
    names = _names(source, [clip for clip, some in enumerate(by_clip) for _ in some])
    return {**names, "texts": texts, "embeddings": embedder.texts(blocks.model, texts).numpy()}, []


def _names(source: Source, clips: list[int]) -> dict[str, list[Any]]:
    """Say which clip each row is. Stretches of one file differ in their offsets."""
    ids, paths, offsets = zip(*(_name(source.item(clip)) for clip in clips), strict=True)
    return {"ids": [*ids], "paths": [*paths], **({"offsets": [*offsets]} if any(offsets) else {})}


def _name(item: Item) -> tuple[str, str, float]:
    if not isinstance(audio := item.audio, Excerpt):
        return item.id, item.file_name, 0.0
    in_shard = audio.place and str(audio.file).endswith(".tar")
    return item.id, f"{audio.file!s}{IN_SHARD}" * bool(in_shard) + item.file_name, audio.start
