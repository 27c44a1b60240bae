"""Score several models on the same sets, and say whether each differs from the first.

    python -m training.compare --pretrained laion/clap-htsat-fused runs/tuned --val-data test.csv

--output names a folder for the result, and for each class's change.
"""

import sys
from typing import Any

from open_clap.commands.parser import Parser
from open_clap.errors import InputError
from training.command import run_command
from training.distributed.launcher import find_placement
from training.settings.evaluation_flags import CLASSES, SCORING, WRITING, parse_with_model

SETTINGS = {*SCORING, *CLASSES} - WRITING | {"output"}


def _parser() -> Parser:
    usage = "python -m training.compare --pretrained A B [C ...] --val-data SOURCE [flags]"
    parser = Parser(usage=usage, description=__doc__)
    parser.add_argument(
        "--group-by",
        metavar="COLUMN",
        help="Resample together the clips that agree in this column, such as their recording.",
    )
    parser.add_argument(
        "--interpolate",
        type=float,
        nargs="+",
        default=[],
        metavar="SHARE",
        help="Also score blends of two models, each with this share of the second.",
    )
    return parser


def main() -> dict[str, Any]:
    first = Parser(add_help=False)
    first.add_argument("--pretrained", nargs="+", action="extend", default=[])
    given, rest = first.parse_known_args([word for word in sys.argv[1:] if word != "--"])
    if len(given.pretrained) < 2 and not any(word.startswith(("-h", "--help")) for word in rest):
        raise InputError("give two or more models, as in --pretrained A B")
    # Each model brings its own front end and prompts. Only the first one's parse says anything.
    rank = find_placement().rank
    parsed = [
        parse_with_model(_parser(), SETTINGS, rank + place, [*rest, f"--pretrained={model}"])
        for place, model in enumerate(given.pretrained or [""])
    ]
    settings, own = [one for one, _ in parsed], parsed[0][1]
    if own["interpolate"] and (
        len(settings) > 2 or not all(0 <= x <= 1 for x in own["interpolate"])
    ):
        raise InputError("--interpolate takes shares from 0 to 1, and two models")
    if not settings[0].evaluation.bootstrap:
        raise InputError("p-values come from resampling: give --bootstrap above 0")
    from training.jobs.compare import compare

    return compare(settings, own["group_by"], own["interpolate"])


if __name__ == "__main__":
    run_command(main)
