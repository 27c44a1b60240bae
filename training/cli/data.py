"""The commands that go through a source, and the one that shows what they have cached."""

import json
import logging
import re
import sys
from inspect import getdoc
from pathlib import Path
from typing import Any

from open_clap.config import LOG_MEL_SETTINGS
from open_clap.errors import InputError
from open_clap.io.atomic import writing_to
from open_clap.io.cache import Cache, cache_folder, cache_root
from open_clap.io.claims import SIZES, claim, replacing
from training.distributed.launcher import find_placement
from training.settings.data import DataConfig, usable_cores
from training.settings.flags import (
    IN_BULK,
    parse_bulk,
    parse_command,
)
from training.settings.parser import Parser
from training.settings.schema import READING

CHECK = {*READING, "val_data", "train_where", "val_where", "exclude"}
PACK = {*READING, *LOG_MEL_SETTINGS, "exclude", "prompt", "max_bad_fraction", "seed", "pretrained"}
PACK |= {"label_times"}
SCORE = {*IN_BULK, "val_data", "val_where"}
SOURCE = r"(?i)\.(csv|tsv|jsonl?|ndjson|parquet|arrow|xlsx|scp|tar|tgz)(\.(gz|bz2|xz|zst))?$|::|://"


def check(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Read every clip of a source, and report what training would meet.

        open-clap check train.csv --val-data test.csv

    The report goes to standard error, and its figures to standard output as JSON.
    """
    parser = Parser(usage=f"{spelling} SOURCE [flags]", description=getdoc(check))
    parser.add_argument("source", metavar="SOURCE", help="Anything that --train-data takes.")
    settings, own = parse_command(argv, parser, CHECK, {"workers": usable_cores()})
    from training.jobs.check import check_source

    return check_source(own["source"], settings.data)


def pack(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Pack any source into WebDataset shards. Run the same command again to finish a stopped job.

    open-clap pack train.csv --output shards/train
    open-clap pack train.csv --output mels/train --features --config small
    """
    parser = Parser(usage=f"{spelling} SOURCE --output DIR [flags]", description=getdoc(pack))
    parser.add_argument("source", metavar="SOURCE", help="Anything that --train-data takes.")
    parser.add_argument("--output", required=True, metavar="DIR", help="The folder to fill.")
    parser.add_argument("--shard-size", type=int, default=512, help="Clips in a shard. [512]")
    parser.add_argument("--shuffle", action="store_true", help="In an order that --seed decides.")
    forms = parser.add_mutually_exclusive_group()
    for form, text in {
        "laion": "Write mono 16-bit FLAC at 48 kHz, and a caption for each clip.",
        "features": "Write log-mels, for the front end of --config, --pretrained or the flags.",
    }.items():
        forms.add_argument(f"--{form}", dest="form", action="store_const", const=form, help=text)
    settings, own = parse_command(argv, parser, PACK, {"workers": usable_cores()})
    if own["shard_size"] < 1:
        raise InputError(f"--shard-size must be positive, got {own['shard_size']}")
    from training.jobs.pack import pack_source

    output = Path(own.pop("output")).expanduser()
    seed = settings.loop.seed if own["shuffle"] else None
    plan = own["source"], output, own["form"] or "original", own["shard_size"], seed
    return pack_source(settings.data, settings.model.front_end, *plan)


def sizes(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Count the clips in each of a folder's remote shards, which training needs to know.

        open-clap sizes s3://bucket/train/ --output sizes.json

    Put that file beside the shards, or give it as --shard-sizes.
    """
    parser = Parser(usage=f"{spelling} SHARDS [flags]", description=getdoc(sizes))
    parser.add_argument("shards", metavar="SHARDS", help="A URL or a pipe: command.")
    parser.add_argument("--output", default="sizes.json", metavar="FILE", help="[sizes.json]")
    names = {"read_timeout", "download_cache", "download_cache_gb"}
    settings, own = parse_command(argv, parser, names, {})
    from training.data.sources.spec import Spec
    from training.data.sources.stream import count_clips

    if not Spec.parse(own["shards"]).is_remote:
        raise InputError(f"{own['shards']} is no URL or command: shards on a disk need no sizes")
    output = claim(own["output"], SIZES)
    counts = count_clips(own["shards"], settings.data)
    with replacing(output, SIZES) as written:
        written.write_text(json.dumps(counts, indent=2) + "\n")
    return {"output": str(output), "num_shards": len(counts), "num_samples": sum(counts.values())}


def score(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Give each clip and caption of a source its CLAP score: the cosine between their embeddings.

        open-clap score train.csv --pretrained laion/clap-htsat-fused --output scored.csv
        open-clap train --config small --train-data 'scored.csv::where=clap_score>0.2'

    Run the same command again to finish a stopped job. --val-data names test sets, whose
    copies in the source get the column test_duplicate_of.
    """
    usage = f"{spelling} SOURCE --pretrained MODEL --output FILE [flags]"
    parser = Parser(usage=usage, description=getdoc(score))
    parser.add_argument("source", metavar="SOURCE", help="Anything that --train-data takes.")
    parser.add_argument("--output", required=True, metavar="FILE", help="A .csv or .parquet file.")
    parser.add_argument(
        "--duplicates",
        action="store_true",
        help="Add the column duplicate_of: an earlier clip of the same recording.",
    )
    parser.add_argument(
        "--duplicate-cosine",
        type=float,
        metavar="X",
        help="Also name clips whose embeddings have this cosine. That compares all pairs.",
    )
    settings, own = parse_bulk(parser, argv, SCORE, find_placement().rank)
    if (least := own["duplicate_cosine"]) is not None and not 0 < least < 1:
        raise InputError(f"--duplicate-cosine must lie between 0 and 1, got {least}")
    from training.jobs.score import score_source

    return score_source(settings, own["source"], own["output"], own["duplicates"], least)


def embed(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Write the embeddings of audio or of text to one file.

        open-clap embed --pretrained laion/clap-htsat-fused sounds/ --output sounds.npz
        open-clap embed --pretrained laion/clap-htsat-fused train.csv --output train.parquet

    A table or shards are embedded on any number of ranks. The same command finishes a stopped job.
    """
    usage = f"{spelling} [FILE ... | SOURCE] --pretrained MODEL --output FILE [flags]"
    parser, place = Parser(usage=usage, description=getdoc(embed)), find_placement()
    files = "Audio files, folders to look through, or .txt files with a text on each line"
    parser.add_argument("files", nargs="*", metavar="FILE", help=f"{files}; or one source.")
    parser.add_argument("--output", required=True, metavar="FILE", help="A .npz or .parquet file.")
    parser.add_argument("--text", nargs="+", action="extend", help="Texts, in place of audio.")
    parser.add_argument("--captions", action="store_true", help="Embed a source's captions.")
    parser.add_argument("--window", type=float, help="Embed windows of these seconds.")
    parser.add_argument("--hop", type=float, help="Seconds between their starts. [a window]")
    argv = [re.sub(r"^--batch-size(?==|$)", "--eval-batch-size", word) for word in argv]
    settings, own = parse_bulk(parser, argv, IN_BULK, place.rank)
    files, others = own["files"], [own[name] for name in ("text", "window", "hop")]
    from training.jobs.embed import embed_files_or_text, embed_source

    # As a module, it takes a folder as training does: with the ids and tables that are in it.
    as_in_training = spelling.startswith("python") and len(files) == 1 and not any(others)
    if not (own["captions"] or (files and all(_is_source(one, as_in_training) for one in files))):
        if spelling.startswith("python") and place.size > 1:
            raise InputError("several processes embed one table, folder or set of shards")
        logging.basicConfig(format="warning: %(message)s")
        return embed_files_or_text(settings, files, own["output"], *others)
    if len(files) != 1 or any(others):
        raise InputError("a table or shards are embedded alone, with no --text or --window")
    return embed_source(settings, files[0], own["output"], own["captions"])


def _is_source(place: str, as_in_training: bool) -> bool:
    """Whether this is a table or shards. A folder that also has audio files stands for those."""
    from open_clap.files import audio_under, has_audio_suffix

    if Path(place).is_dir():
        return as_in_training or (any(Path(place).glob("*.tar")) and not audio_under(place))
    return bool(re.search(SOURCE, place)) or (as_in_training and not has_audio_suffix(place))


def cache(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Show each cache with its place, size and limit.

    All are safe to lose. OPEN_CLAP_CACHE_GB sets each one's limit, but those of audio and shards.
    """
    parser = Parser(prog=spelling, description=getdoc(cache))
    parser.add_argument("--prune", action="store_true", help="delete all that no running job uses")
    for name in ("--index-folder", "--audio-cache", "--download-cache", "--cache"):
        parser.add_argument(name, metavar="DIR", help="the folder that a command was given as this")
    flags = parser.parse_args(argv)
    from training.data.audio_cache import audio_cache_root, audio_cache_size, prune_audio_cache
    from training.data.sources.shard_cache import ShardCache

    given = {"outputs": flags.cache, "index": flags.index_folder, "downloads": None}
    names = dict.fromkeys([*given, *sorted(one.name for one in cache_root().glob("*/"))])
    found: dict[str, dict[str, Any]] = {}
    for name in names:
        own = Cache(cache_folder(name, given.get(name)))
        if flags.prune and own.folder.is_dir():
            with writing_to(own.folder):
                own.prune(0)
        found[name] = {"path": str(own.folder), "bytes": own.size(), "limit_bytes": own.limit}
    if root := audio_cache_root(flags.audio_cache):
        if flags.prune and root.is_dir():
            with writing_to(root):
                prune_audio_cache(root)
        limit = int(1e9 * DataConfig.audio_cache_gb)
        found["audio"] = {"path": str(root), "bytes": audio_cache_size(root), "limit_bytes": limit}
    shards = ShardCache.create(DataConfig(download_cache=flags.download_cache))
    if flags.prune and shards.folder.is_dir():
        with writing_to(shards.folder):
            shards.prune()
    found["shards"] = {
        "path": str(shards.folder),
        "bytes": shards.size(),
        "limit_bytes": shards.limit,
    }
    for name, one in found.items():
        share = f"{one['bytes'] / 1e9:7.2f} of {one['limit_bytes'] / 1e9:g} GB"
        print(f"{name:<10}{share:<18}  {one['path']}", file=sys.stderr)
    return {"caches": found}
