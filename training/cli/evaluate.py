"""The commands that score models on validation sets."""

from collections.abc import Callable, Container
from inspect import getdoc
from typing import Any

from open_clap.errors import InputError
from training.distributed.launcher import find_placement
from training.settings.evaluation import DetectionConfig
from training.settings.flags import (
    CLASSES,
    SCORING,
    WRITING,
    parse_evaluation,
    parse_with_model,
)
from training.settings.parser import Parser
from training.settings.schema import names_in

ZERO_SHOT = {*SCORING, *CLASSES}
DETECTION = {*ZERO_SHOT, *names_in(DetectionConfig)} - {"bootstrap"}
COMPARE = ZERO_SHOT - WRITING | {"output"}


def zero_shot(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Classify labelled clips with no training, and report accuracy and mAP.

        open-clap zero-shot --pretrained laion/clap-htsat-fused --val-data test.csv

    --output names a folder for the predictions, each class's results and a confusion matrix.
    """
    return _evaluate(zero_shot, ZERO_SHOT, spelling, argv)


def retrieval(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Find each caption's clip and each clip's captions, and report recall, mAP@10 and ranks.

        open-clap retrieval --pretrained laion/clap-htsat-fused --val-data test.csv

    --output names a folder for each query's rank and first answer.
    """
    return _evaluate(retrieval, SCORING, spelling, argv)


def detection(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Score when a model says that sounds happen, against a table of events.

        open-clap detection --pretrained runs/detect --val-data events.tsv

    It reports frame_map, frame_auroc, segment_f1, event_f1 and psds1. --output names a folder for
    the detected events and each class's results.
    """
    return _evaluate(detection, DETECTION, spelling, argv)


def _evaluate(
    command: Callable[..., Any], names: Container[str], spelling: str, argv: list[str]
) -> dict[str, Any]:
    rank = find_placement().rank
    settings, every_checkpoint = parse_evaluation(spelling, argv, getdoc(command), names, rank)
    from training.jobs.evaluate import evaluate_weights

    return evaluate_weights(settings, command.__name__, every_checkpoint)


def compare(spelling: str, argv: list[str]) -> dict[str, Any]:
    """Score several models on the same sets, and say whether each differs from the first.

        open-clap compare --pretrained laion/clap-htsat-fused runs/tuned --val-data test.csv

    --output names a folder for the result, and for each class's change.
    """
    first = Parser(add_help=False)
    first.add_argument("--pretrained", nargs="+", action="extend", default=[])
    given, rest = first.parse_known_args([word for word in argv if word != "--"])
    if len(given.pretrained) < 2 and not any(word.startswith(("-h", "--help")) for word in rest):
        raise InputError("give two or more models, as in --pretrained A B")
    # Each model brings its own front end and prompts. Only the first one's parse says anything.
    rank = find_placement().rank
    parsed = [
        parse_with_model(
            _compare_parser(spelling), COMPARE, rank + place, [*rest, f"--pretrained={model}"]
        )
        for place, model in enumerate(given.pretrained or [""])
    ]
    settings, own = [one for one, _ in parsed], parsed[0][1]
    if own["interpolate"] and (
        len(settings) > 2 or not all(0 <= x <= 1 for x in own["interpolate"])
    ):
        raise InputError("--interpolate takes shares from 0 to 1, and two models")
    if not settings[0].evaluation.bootstrap:
        raise InputError("p-values come from resampling: give --bootstrap above 0")
    from training.jobs.compare import compare_models

    return compare_models(settings, own["group_by"], own["interpolate"])


def _compare_parser(spelling: str) -> Parser:
    usage = f"{spelling} --pretrained A B [C ...] --val-data SOURCE [flags]"
    parser = Parser(usage=usage, description=getdoc(compare))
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
