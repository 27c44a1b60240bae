"""Pack any source into WebDataset shards. Run the same command again to finish a stopped job.

python -m training.pack train.csv --output shards/train
python -m training.pack train.csv --output mels/train --features --config small
"""

import sys
from pathlib import Path

from open_clap.commands.parser import Parser
from open_clap.config import LOG_MEL_SETTINGS
from open_clap.errors import InputError
from training.command import run_command
from training.settings.data import usable_cores
from training.settings.flags import parse_command
from training.settings.schema import READING

SETTINGS = {
    *READING,
    *LOG_MEL_SETTINGS,
    "exclude",
    "prompt",
    "max_bad_fraction",
    "seed",
    "pretrained",
}


def main() -> dict[str, object]:
    parser = Parser(
        usage="python -m training.pack SOURCE --output DIR [flags]", description=__doc__
    )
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
    settings, own = parse_command(sys.argv[1:], parser, SETTINGS, {"workers": usable_cores()})
    if own["shard_size"] < 1:
        raise InputError(f"--shard-size must be positive, got {own['shard_size']}")
    from training.data.packing.job import pack

    output = Path(own.pop("output")).expanduser()
    seed = settings.loop.seed if own["shuffle"] else None
    plan = own["source"], output, own["form"] or "original", own["shard_size"], seed
    return pack(settings.data, settings.model.front_end, *plan)


if __name__ == "__main__":
    run_command(main)
