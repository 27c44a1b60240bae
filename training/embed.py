"""Write the embeddings of a table's or shards' clips to one file, on any number of ranks.

    python -m training.embed train.csv --pretrained laion/clap-htsat-fused --output train.parquet

Run the same command again to finish a stopped job. `open-clap embed` runs this for such sources.
"""

from typing import Any

from open_clap.commands.parser import Parser
from training.command import run_command
from training.distributed.launcher import find_placement
from training.settings.evaluation_flags import IN_BULK, parse_bulk


def main() -> dict[str, Any]:
    usage = "python -m training.embed SOURCE --pretrained MODEL --output FILE [flags]"
    parser = Parser(usage=usage, description=__doc__)
    parser.add_argument("source", metavar="SOURCE", help="Anything that --train-data takes.")
    parser.add_argument("--output", required=True, metavar="FILE", help="A .npz or .parquet file.")
    parser.add_argument("--captions", action="store_true", help="Embed its captions instead.")
    settings, own = parse_bulk(parser, IN_BULK, find_placement().rank)
    from training.jobs.embed import embed

    return embed(settings, own["source"], own["output"], own["captions"])


if __name__ == "__main__":
    run_command(main)
