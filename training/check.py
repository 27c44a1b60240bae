"""Read every clip of a source, and report what training would meet.

    python -m training.check train.csv --val-data test.csv

The report goes to standard error, and its figures to standard output as JSON.
"""

import sys

from open_clap.commands.parser import Parser
from training.command import run_command
from training.settings.data import usable_cores
from training.settings.flags import parse_command
from training.settings.schema import READING

SETTINGS = {*READING, "val_data", "train_where", "val_where", "exclude"}


def main() -> dict[str, object]:
    parser = Parser(usage="python -m training.check SOURCE [flags]", description=__doc__)
    parser.add_argument("source", metavar="SOURCE", help="Anything that --train-data takes.")
    settings, own = parse_command(sys.argv[1:], parser, SETTINGS, {"workers": usable_cores()})
    from training.data.checking.report import check

    return check(own["source"], settings.data)


if __name__ == "__main__":
    run_command(main)
