"""The commands that make a library of sounds, search it or a folder, and serve it."""

import logging
import os
from inspect import getdoc
from pathlib import Path
from typing import Any

from open_clap import __version__
from open_clap.io.cache import name_of
from open_clap.search.manifest import noted_result
from training.cli.use import _positive
from training.distributed.launcher import find_placement
from training.settings.parser import Parser


def index(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Make a library from any source, or bring it up to date.

        open-clap index --pretrained laion/clap-htsat-fused sounds/ --output library/

    Only new sounds are embedded, on any number of ranks. The same command finishes a stopped job.
    """
    (first := Parser(add_help=False)).add_argument("--output", default="")
    place, command = find_placement(), name_of(__version__, os.getcwd(), argv)  # noqa: PTH109
    output = Path(first.parse_known_args(argv)[0].output).expanduser()
    # Several ranks might not all see the same.
    if place.size == 1 and (result := noted_result(output, command)):
        return result
    from open_clap.config import ModelConfig
    from training.settings.flags import IN_BULK, parse_bulk
    from training.settings.schema import names_in

    usage = f"{spelling} SOURCE --pretrained MODEL --output DIR [flags]"
    parser = Parser(usage=usage, description=getdoc(index))
    parser.add_argument("source", metavar="SOURCE", help="A folder, a table or shards.")
    parser.add_argument("--output", required=True, metavar="DIR", help="The library's folder.")
    # The queries will have the model as it loads.
    settings, own = parse_bulk(parser, argv, IN_BULK - names_in(ModelConfig), place.rank)
    from training.jobs.index import index_source

    return index_source(settings, own["source"], own["output"], argv, command)


def search(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Find the files or moments that best match a query, in a library or in a folder.

    open-clap search library/ "a dog barks" --where site=north
    open-clap search --pretrained laion/clap-htsat-fused sounds/ bark.flac
    """
    parser = _parser(spelling, search, "a library, or a folder of audio")
    add = parser.add_argument
    add("query", nargs="*", help="a description, or the path of an audio file")
    add("--top", type=_positive, default=10, help="how many hits to list [10]")
    add("--moments", action="store_true", help="find stretches within the files")
    text = "a caption with {} for the query; in a folder, only for --moments"
    add("--prompt", action="append", default=[], help=text)
    add = parser.add_argument_group("for a library").add_argument
    add("--queries", metavar="FILE", help="a text file with a query on each line")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="or !=, <, >")
    add("--label", help="re-rank by this label's marks")
    add = parser.add_argument_group("for a folder").add_argument
    add("--truncate-dim", type=_positive, help="use only so many of each embedding's numbers")
    add("--cache", help="a folder for the embeddings [~/.cache/open_clap/outputs]")
    add("--batch-size", "--eval-batch-size", type=_positive, help="clips to embed at once")
    options = vars(parser.parse_intermixed_args(argv))
    from training.jobs.search import search_anything

    return search_anything(**options)


def serve(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Search, hear and mark a library's sounds in a browser, until Ctrl-C.

    open-clap serve library/
    """
    parser = _parser(spelling, serve, "a library")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free [8000]")
    text = "the address to listen on; beyond this machine, visitors need a token [127.0.0.1]"
    parser.add_argument("--host", default="127.0.0.1", help=text)
    options = vars(parser.parse_args(argv))
    from training.jobs.serve import serve_library

    return serve_library(**options)


def _parser(spelling: str, command: Any, folder: str) -> Parser:
    logging.basicConfig(format="warning: %(message)s")
    parser = Parser(prog=spelling, description=getdoc(command))
    parser.add_argument("folder", help=folder)
    parser.add_argument("--pretrained", metavar="MODEL", help="a library knows its own")
    parser.add_argument("--trust-code", action="store_true", help="run a model's own tower's code")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N [auto]")
    return parser
