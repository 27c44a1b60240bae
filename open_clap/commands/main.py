"""Use a trained CLAP model. Each command ends with one line of JSON on standard output."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from open_clap.commands.parser import Parser
from open_clap.commands.start import collect_less
from open_clap.errors import InputError, flag
from open_clap.messages import strict_json

FILES_HELP = "audio files, or folders to look through"
SOURCE = r"(?i)\.(csv|tsv|jsonl?|ndjson|parquet|arrow|xlsx|scp|tar|tgz)(\.(gz|bz2|xz|zst))?$|::|://"


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["download"]:
        # Its flags are the trainer's, which this library does not import.
        _become("training.download", arguments[1:])
    collect_less()
    logging.basicConfig(format="warning: %(message)s")
    try:
        options = vars(_parser().parse_args(arguments or ["--help"]))
        if options["command"] == "embed":
            _pass_on_a_source(options, options.pop("captions"))
        result = import_module(f"open_clap.commands.{options.pop('command')}").run(**options)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    print(strict_json(result))


def _become(module: str, arguments: Sequence[str]) -> NoReturn:
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *arguments])


def _is_source(place: str) -> bool:
    """Whether this is a table or shards. A folder that also has audio files stands for those."""
    if not Path(place).is_dir():
        return bool(re.search(SOURCE, place))
    from open_clap.files import audio_under

    return any(Path(place).glob("*.tar")) and not audio_under(place)


def _pass_on_a_source(options: dict[str, Any], captions: bool) -> None:
    """Leave a table or shards to `training.embed`, since their readers are the trainer's."""
    files = options["files"]
    if not (captions or (files and all(map(_is_source, files)))):
        return
    if len(files) != 1 or any(options[name] for name in ("text", "window", "hop")):
        raise InputError("a table or shards are embedded alone, with no --text or --window")
    names = ("pretrained", "output", "device", "precision", "truncate_dim", "kernels", "trust_code")
    given = {name: options[name] for name in names}
    given |= {"eval_batch_size": options["batch_size"], "captions": captions}
    flags = [flag(name) + ("" if x is True else f"={x}") for name, x in given.items() if x]
    _become("training.embed", [*files, *flags])


def _parser() -> Parser:
    parser = Parser(prog="open-clap", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, embeds: bool = True) -> Parser:
        one = commands.add_parser(name, help=summary, description=summary)
        one.add_argument(
            "--pretrained",
            required=name != "distance",
            metavar="MODEL",
            help="a run folder, model folder, transformers CLAP name or folder, or LAION .pt file",
        )
        one.add_argument("--trust-code", action="store_true", help="run a model's own tower's code")
        if embeds:
            one.add_argument("--device", default="auto", help="cpu, cuda or cuda:N [auto]")
            one.add_argument("--batch-size", type=_positive, help="clips to embed at once")
        return one

    def prompts(one: Parser) -> None:
        one.add_argument(
            "--prompt",
            action="append",
            default=[],
            help="a caption with {} for the label; repeat to average several [the model's own]",
        )

    def truncation(one: Parser) -> None:
        text = "use only this many of each embedding's first numbers"
        one.add_argument("--truncate-dim", type=_positive, help=text)

    embed = command("embed", "Write the embeddings of audio or of text to a file.")
    also = "; or a table, shards, or .txt files with a text on each line"
    embed.add_argument("files", nargs="*", metavar="FILE", help=FILES_HELP + also)
    embed.add_argument("--text", nargs="+", action="extend", help="texts, in place of audio")
    embed.add_argument(
        "--captions", action="store_true", help="embed a table's or shards' captions"
    )
    embed.add_argument("--output", required=True, help="a .npz or .parquet file")
    embed.add_argument("--window", type=float, help="embed windows of these seconds; adds `starts`")
    embed.add_argument("--hop", type=float, help="seconds between the windows' starts [a window]")
    embed.add_argument(
        "--precision",
        choices=["fp32", "bf16"],
        default="fp32",
        help="bf16 is faster where the hardware has it, and slightly less exact [fp32]",
    )
    embed.add_argument(
        "--kernels", action="store_true", help="run HTS-AT on our own kernels, as in training"
    )

    truncation(embed)

    classify = command("classify", "Score labels for audio files: any, or those of a probe.")
    classify.add_argument("files", nargs="+", metavar="FILE", help=FILES_HELP)
    classify.add_argument("--labels", nargs="+", metavar="LABEL", help="leave out for a probe")
    prompts(classify)
    classify.add_argument("--cosines", action="store_true", help="in place of probabilities")

    detect = command("detect", "Find when sounds happen in recordings of any length.")
    detect.add_argument("files", nargs="+", metavar="FILE", help=FILES_HELP)
    detect.add_argument("--labels", nargs="+", metavar="LABEL", required=True, help="any phrases")
    prompts(detect)
    detect.add_argument("--threshold", type=float, default=0.5, help="the least score [0.5]")
    detect.add_argument("--output", help="a .tsv or .csv table of the events")
    detect.add_argument("--plot", help="a .png, .svg or .pdf picture of the scores over time")
    detect.add_argument("--audacity", metavar="FOLDER", help="a new folder for label tracks")
    detect.add_argument(
        "--window", type=float, help="slide windows of these seconds, as with no frame head [1]"
    )
    detect.add_argument("--hop", type=float, help="seconds between their starts [half a window]")

    search = command("search", "Find the files or moments in a folder that best match a query.")
    search.add_argument("folder")
    search.add_argument("query", help="a description, or the path of an audio file")
    search.add_argument("--top", type=_positive, default=10, help="how many hits to list [10]")
    search.add_argument("--moments", action="store_true", help="find stretches within the files")
    prompts(search)
    truncation(search)
    search.add_argument("--cache", help="a folder for the embeddings [~/.cache/open_clap/search]")

    distance = command("distance", "Measure FAD and KAD between two sets of audio.")
    for name in ("reference", "generated"):
        distance.add_argument(name, help="a folder, or a file from embed, which needs no model")
    distance.add_argument(
        "--bandwidth", type=float, help="of KAD's kernel [the median distance within the reference]"
    )

    export = command("export", "Write a model in another format, with its card.", embeds=False)
    export.add_argument(
        "--format",
        required=True,
        choices=["transformers", "laion", "onnx", "sentence-transformers", "open_clap"],
    )
    export.add_argument("--output", required=True, help="a new folder")
    export.add_argument("--ema", action="store_true", help="take a run's moving average")
    export.add_argument(
        "--interpolate", type=float, help="keep this share of the model; the rest is --start's"
    )
    export.add_argument("--start", metavar="MODEL", help="the weights that it was fine-tuned from")

    commands.add_parser("download", help="Fetch all that a training command needs from the Hub.")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)
