"""The commands that use a trained model. Only `classify --output` takes several processes."""

import argparse
import logging
from pkgutil import resolve_name
from typing import Any

from open_clap.errors import InputError
from training.cli.main import COMMANDS
from training.distributed.launcher import find_placement
from training.settings.parser import Parser

FILES_HELP = "audio files, or folders to look through"


def classify(spelling: str, argv: list[str]) -> dict[str, Any]:
    parser = _parser(spelling, "classify")
    text = f"{FILES_HELP}; with --output, also anything that --train-data takes"
    parser.add_argument("files", nargs="+", metavar="FILE", help=text)
    parser.add_argument("--labels", nargs="+", metavar="LABEL", help="leave out for a probe")
    _add_prompts(parser)
    parser.add_argument("--cosines", action="store_true", help="in place of probabilities")
    text = "a .csv or .parquet table of each clip's best label and its score, which is a source"
    parser.add_argument("--output", default=argparse.SUPPRESS, metavar="FILE", help=text)
    options, others = parser.parse_known_args([word for word in argv if word != "--"])
    if "output" not in options:
        if spelling.startswith("python") and find_placement().size > 1:
            raise InputError("several processes classify one source into a table: give --output")
        return _run(parser, argv, "files:classify")
    from training.settings.flags import parse_command
    from training.settings.schema import READING

    settings, _ = parse_command(others, Parser(), {*READING, "dist_backend"})
    from training.jobs.label import label_source

    return label_source(settings, **vars(options))


def detect(spelling: str, argv: list[str]) -> dict[str, Any]:
    parser = _parser(spelling, "detect")
    parser.add_argument("files", nargs="+", metavar="FILE", help=FILES_HELP)
    parser.add_argument("--labels", nargs="+", metavar="LABEL", required=True, help="any phrases")
    _add_prompts(parser)
    parser.add_argument("--threshold", type=float, default=0.5, help="the least score [0.5]")
    parser.add_argument("--output", help="a .tsv or .csv table of the events")
    parser.add_argument("--plot", help="a .png, .svg or .pdf picture of the scores over time")
    parser.add_argument("--audacity", metavar="FOLDER", help="a new folder for label tracks")
    parser.add_argument(
        "--window", type=float, help="slide windows of these seconds, as with no frame head [1]"
    )
    parser.add_argument("--hop", type=float, help="seconds between their starts [half a window]")
    return _run(parser, argv, "detect:detect")


def distance(spelling: str, argv: list[str]) -> dict[str, Any]:
    parser = _parser(spelling, "distance")
    for name in ("reference", "generated"):
        parser.add_argument(name, help="a folder, or a file from embed, which needs no model")
    parser.add_argument(
        "--bandwidth", type=float, help="of KAD's kernel [the median distance within the reference]"
    )
    return _run(parser, argv, "files:distance")


def export(spelling: str, argv: list[str]) -> dict[str, Any]:
    parser = _parser(spelling, "export", embeds=False)
    parser.add_argument(
        "--format",
        required=True,
        choices=["transformers", "laion", "onnx", "sentence-transformers", "open_clap"],
    )
    parser.add_argument("--output", required=True, help="a new folder")
    parser.add_argument("--ema", action="store_true", help="take a run's moving average")
    parser.add_argument(
        "--interpolate", type=float, help="keep this share of the model; the rest is --start's"
    )
    parser.add_argument("--start", metavar="MODEL", help="the weights that it was fine-tuned from")
    # Each is passed on only if it is given.
    optional: dict[str, Any] = {"default": argparse.SUPPRESS}
    text = "score the exported weights on these, beside --start's, for the card"
    parser.add_argument("--val-data", nargs="+", metavar="SOURCE", help=text, **optional)
    text = "the Hub's id of the licence that you give the weights [unknown]"
    parser.add_argument("--license", metavar="ID", help=text, **optional)
    text = "leave out a frame head, or a probe's classifier"
    parser.add_argument("--drop-head", action="store_true", help=text, **optional)
    text = "for onnx: store the weights in 8 bits"
    parser.add_argument("--int8", action="store_true", help=text, **optional)
    text = "for onnx: write these labels' embeddings in place of the text tower"
    parser.add_argument("--labels", nargs="+", metavar="LABEL", help=text, **optional)
    return _run(parser, argv, "files:export")


def _run(parser: Parser, argv: list[str], job: str) -> dict[str, Any]:
    options = vars(parser.parse_args(argv))
    logging.basicConfig(format="warning: %(message)s")
    return resolve_name(f"training.jobs.{job}")(**options)


def _parser(spelling: str, name: str, embeds: bool = True) -> Parser:
    parser = Parser(prog=spelling, description=COMMANDS[name].summary)
    parser.add_argument(
        "--pretrained",
        required=name != "distance",
        metavar="MODEL",
        help="a run folder, model folder, transformers CLAP name or folder, or LAION .pt file",
    )
    parser.add_argument("--trust-code", action="store_true", help="run a model's own tower's code")
    if embeds:
        parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N [auto]")
        spellings, text = ["--batch-size", "--eval-batch-size"], "clips to embed at once"
        parser.add_argument(*spellings, type=_positive, metavar="N", help=text)
    return parser


def _add_prompts(parser: Parser) -> None:
    text = "a caption with {} for the label; repeat to average several [the model's own]"
    parser.add_argument("--prompt", action="append", default=[], help=text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)
