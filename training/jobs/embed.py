"""Write embeddings to one file: of a source, or of audio files or texts."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any
from unicodedata import normalize

import torch

from open_clap.audio.excerpt import Excerpt
from open_clap.devices import working_device
from open_clap.errors import InputError
from open_clap.files import each_usable, embed_files, find_audio, require_some_usable
from open_clap.io.claims import EMBEDDINGS, claim
from open_clap.model import CLAP
from open_clap.outputs import TowerOutputs
from open_clap.towers.swin import use_kernels
from training.checkpoint.restore import starting_model
from training.data.source import Item, Needs, Source, warn_of_omissions
from training.data.sources.catalog import Catalog
from training.data.sources.finder import IN_SHARD
from training.data.sources.spec import Spec
from training.distributed.console import console
from training.distributed.join import join_world
from training.evaluation.embed import Embedder
from training.evaluation.reports.embedding_file import embedding_space, write_embeddings
from training.jobs.blocks import Blocks, open_blocks
from training.optim.precision import Precision, resolve_precision
from training.settings.sections import BulkSettings

log = logging.getLogger(__name__)


def embed_source(
    settings: BulkSettings, location: str, output: str, captions: bool
) -> dict[str, Any]:
    """Embed a source's clips or captions. Called on every rank."""
    with join_world(settings.hardware) as world, console(world.is_main):
        target = world.on_main(lambda: claim(output, EMBEDDINGS))
        log.info("Opening the data")
        catalog, spec = Catalog.create(settings.data), Spec.parse(location).absolute()
        needs = Needs(texts=captions, audio=not captions)
        source = world.run_on_all_ranks(lambda: catalog.open(spec, needs=needs))
        if (table := catalog.table(spec)) and target.resolve() in map(Path.resolve, table.files):
            raise InputError(f"--output {output} is the source itself: choose another name")
        warn_of_omissions(source)
        with open_blocks(settings, world, target) as blocks:
            columns, skipped = _captions(blocks, source) if captions else _clips(blocks, source)
            world.on_main(lambda: write_embeddings(target, columns, embedding_space(blocks.model)))
            counts = _counts(columns, blocks.model, blocks.num_cached())
        return {"output": output, **counts, "skipped": skipped}


def _clips(blocks: Blocks, source: Source) -> tuple[dict[str, Any], list[str]]:
    clips, embeddings, problems = blocks.embed(source, "source")
    return {**_names(source, clips.tolist()), "embeddings": embeddings}, problems


def _captions(blocks: Blocks, source: Source) -> tuple[dict[str, Any], list[str]]:
    settings = blocks.settings
    by_clip = [source.annotations(clip).texts(settings.data.prompt) for clip in range(len(source))]
    texts = [text for some in by_clip for text in some]
    embedder = Embedder(blocks.world, settings.evaluation.eval_batch_size, settings.data).storing()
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


def embed_files_or_text(
    settings: BulkSettings,
    files: list[str],
    output: str,
    text: list[str] | None,
    window: float | None,
    hop: float | None,
) -> dict[str, Any]:
    """Embed audio files, the files in folders, or texts, in one process."""
    hardware, batch_size = settings.hardware, settings.evaluation.eval_batch_size
    # Among audio files, as in `clips/*`, a .txt file is skipped like any other that is not audio.
    listed = files if all(file.lower().endswith(".txt") for file in files) else []
    texts = [*(text or ()), *(line for file in listed for line in read_lines(Path(file)))]
    paths = [] if listed else find_audio(files)
    if bool(paths) == bool(texts) or (texts and (window or hop)):
        raise InputError("give audio or text to embed, and not both; --window is for audio")
    target = claim(output, EMBEDDINGS)
    device = working_device(hardware.device)
    model = starting_model(settings.start).truncate(settings.evaluation.truncate_dim).to(device)
    if hardware.kernels:
        use_kernels(model)
    skipped: list[str] = []
    arrays: dict[str, Any] = {}
    outputs = TowerOutputs()
    with Precision(resolve_precision(hardware.precision, device), device).autocast():
        if texts:
            found = [("", model.embed_text(texts, batch_size=batch_size).cpu())]
        elif window is None and hop is None:
            embedded = embed_files(model, paths, batch_size, skipped, outputs)
            found = [(path, row[None].cpu()) for path, row in embedded]
        else:
            over_time = partial(
                model.embed_windows, window_seconds=window, hop_seconds=hop, batch_size=batch_size
            )
            windows = list(each_usable(paths, (partial(over_time, p) for p in paths), skipped))
            found = [(path, some.embeddings.cpu()) for path, some in windows]
            arrays["starts"] = [at for _, some in windows for at in some.starts.tolist()]
    if paths:
        require_some_usable(paths, skipped)

    names = {"texts": texts} if texts else {"paths": [path for path, rows in found for _ in rows]}
    arrays = {**names, **arrays, "embeddings": torch.cat([rows for _, rows in found]).numpy()}
    write_embeddings(target, arrays, embedding_space(model))
    return {"output": output, **_counts(arrays, model, outputs.num_cached), "skipped": skipped}


def _counts(arrays: dict[str, Any], model: CLAP, num_cached: int) -> dict[str, int]:
    count, dim = arrays["embeddings"].shape
    cut = model.tokenizer.count_cut(arrays.get("texts", ()))
    counts = {"num_embeddings": count, "dim": dim, "num_cached": num_cached}
    return counts | ({"num_captions_cut": cut} if cut else {})


def read_lines(path: Path) -> list[str]:
    """Read a text from each line that is not blank."""
    try:
        content = path.read_bytes()
        lines = content.decode(json.detect_encoding(content)).replace("\r", "\n").split("\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text: save it in UTF-8") from error
    if not (texts := [normalize("NFC", line.strip()) for line in lines if line.strip()]):
        raise InputError(f"{path} has no text")
    return texts
