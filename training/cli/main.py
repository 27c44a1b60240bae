"""`open-clap`: find the command, run it, and end with a line of JSON or with one message."""

import gc
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple

from open_clap.collector import collect_less
from open_clap.errors import InputError
from open_clap.io.formats import strict_json
from open_clap.io.urls import without_secrets
from training.distributed.launcher import Placement, find_placement
from training.distributed.stopping import DivergedError, SavedAndInterrupted
from training.settings.parser import Parser

GRACE_SECONDS = 15


class Command(NamedTuple):
    function: str
    """In this package. It takes its own spelling and its arguments, and returns the result."""
    summary: str
    module: str = ""
    """The module of `training` that is the same command, as torchrun needs it spelt."""


COMMANDS = {
    "train": Command("train:train", "Pretrain or fine-tune a model.", "main"),
    "probe": Command("train:probe", "Train a classifier on a model's embeddings.", "linear_probe"),
    "download": Command("train:download", "Fetch all that a training command needs from the Hub."),
    "report": Command("train:report", "Put runs on the same plots.", "report"),
    "zero-shot": Command("evaluate:zero_shot", "Score a model on labelled clips.", "zero_shot"),
    "retrieval": Command("evaluate:retrieval", "Score a model on captioned clips.", "retrieval"),
    "detection": Command("evaluate:detection", "Score a model on timed events.", "detection"),
    "compare": Command("evaluate:compare", "Say whether models differ on a set.", "compare"),
    "check": Command(
        "data:check", "Read every clip, and report what training would meet.", "check"
    ),
    "pack": Command("data:pack", "Pack any source into WebDataset shards.", "pack"),
    "sizes": Command("data:sizes", "Count the clips in remote shards, for their sizes.json."),
    "score": Command("data:score", "Give each clip and caption its CLAP score.", "score"),
    "embed": Command("data:embed", "Write the embeddings of audio or text to a file.", "embed"),
    "cache": Command("data:cache", "Show or prune the caches."),
    "classify": Command("use:classify", "Score labels for audio files: any, or those of a probe."),
    "detect": Command("use:detect", "Find when sounds happen in recordings of any length."),
    "index": Command("library:index", "Make a library of sounds, or update it.", "index"),
    "search": Command("library:search", "Find the files or moments that best match a query."),
    "serve": Command("library:serve", "Search, hear and mark a library's sounds in a browser."),
    "distance": Command("use:distance", "Measure FAD and KAD between two sets of audio."),
    "export": Command("use:export", "Write a model in another format, with its card."),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run `open-clap COMMAND ...`."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    # One that torchrun cannot start runs alone, also as a task of a SLURM job.
    has_ranks = name in COMMANDS and bool(COMMANDS[name].module)
    _as_program(lambda: call(name, arguments, f"open-clap {name}"), has_ranks, argv is None)


def main_as_module(name: str) -> None:
    """Run a command that was started as `python -m training.MODULE ...`."""
    spelling = f"python -m training.{COMMANDS[name].module or name}"
    _as_program(lambda: call(name, sys.argv[1:], spelling), has_ranks=True, ends_process=True)


def call(name: str, arguments: Sequence[str], spelling: str) -> dict[str, Any]:
    """Run a command, and return its result."""
    if name not in COMMANDS:
        parser = Parser(prog="open-clap", description="Train, evaluate and use CLAP models.")
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for known, command in COMMANDS.items():
            commands.add_parser(known, help=command.summary)
        parser.parse_args([name])
    return resolve_name(f"training.cli.{COMMANDS[name].function}")(spelling, [*arguments])


def _as_program(
    work: Callable[[], Mapping[str, object]], has_ranks: bool, ends_process: bool
) -> None:
    collect_less()
    place = Placement()
    try:
        place = find_placement() if has_ranks else place
        result = work()
    except (InputError, DivergedError) as error:
        # Ranks nearly always fail alike, so the first on each node speaks, and the launcher then
        # ends the others. One that outlives this wait has an error of its own to report.
        if place.local_rank:
            time.sleep(GRACE_SECONDS)
        print(f"error: {without_secrets(str(error))}", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SavedAndInterrupted as interrupt:
        result = interrupt.result
    except KeyboardInterrupt:
        sys.exit(130)
    if place.rank == 0:
        print(strict_json(result))
    if ends_process:
        # Or Python would spend a second on collecting what the imports made.
        gc.freeze()
