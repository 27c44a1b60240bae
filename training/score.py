"""Give each clip and caption of a source its CLAP score: the cosine between their embeddings.

    python -m training.score train.csv --pretrained laion/clap-htsat-fused --output scored.csv
    python -m training.main --config small --train-data 'scored.csv::where=clap_score>0.2'

Run the same command again to finish a stopped job. --val-data names test sets, whose
near-duplicates in the source get the column test_duplicate_of.
"""

from typing import Any

from open_clap.commands.parser import Parser
from open_clap.errors import InputError
from training.command import run_command
from training.distributed.launcher import find_placement
from training.settings.evaluation_flags import IN_BULK, parse_bulk

SETTINGS = {*IN_BULK, "val_data", "val_where"}
DUPLICATE_COSINE = 0.97


def main() -> dict[str, Any]:
    usage = "python -m training.score SOURCE --pretrained MODEL --output FILE [flags]"
    parser = Parser(usage=usage, description=__doc__)
    parser.add_argument("source", metavar="SOURCE", help="Anything that --train-data takes.")
    parser.add_argument("--output", required=True, metavar="FILE", help="A .csv or .parquet file.")
    parser.add_argument(
        "--duplicates",
        action="store_true",
        help="Add the column duplicate_of: an earlier clip that sounds nearly the same.",
    )
    parser.add_argument(
        "--duplicate-cosine",
        type=float,
        default=DUPLICATE_COSINE,
        metavar="X",
        help=f"The least cosine between near-duplicates. [{DUPLICATE_COSINE}]",
    )
    settings, own = parse_bulk(parser, SETTINGS, find_placement().rank)
    if not 0 < (least := own["duplicate_cosine"]) < 1:
        raise InputError(f"--duplicate-cosine must lie between 0 and 1, got {least}")
    from training.jobs.score import score

    return score(settings, own["source"], own["output"], own["duplicates"], least)


if __name__ == "__main__":
    run_command(main)
