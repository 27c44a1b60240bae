"""Pretrain a CLAP model. Run the same command again to resume it.

    torchrun --nproc-per-node 2 -m training.main --config small \\
        --train-data train.csv --val-data test.csv --output runs/first
"""

import sys
from typing import Any

from training.command import run_command
from training.settings.flags import parse_settings


def main() -> dict[str, Any]:
    settings = parse_settings(sys.argv[1:], description=__doc__, announce=True)
    # Only now, so that help and a mistyped flag do not wait for torch.
    from training.pretrain import pretrain

    return pretrain(settings)


if __name__ == "__main__":
    run_command(main)
