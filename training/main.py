"""Pretrain a CLAP model. Run the same command again to resume it.

    torchrun --nproc-per-node 2 -m training.main --config small \\
        --train-data train.csv --val-data test.csv --output runs/first
"""

import gc
import sys
from typing import Any

from open_clap.commands.start import without_collecting
from training.command import run_command
from training.distributed.launcher import find_placement
from training.settings.flags import parse_settings


def main() -> dict[str, Any]:
    rank = find_placement().rank
    settings = parse_settings(sys.argv[1:], description=__doc__, announce=True, rank=rank)
    # Only now, so that help and a mistyped flag do not wait for torch.
    with without_collecting():
        from training.run import fit

        # What was imported lasts to the end, where collecting it would take another second. In
        # another program, this would also keep that one's objects for good.
        if __name__ == "__main__":
            gc.freeze()

    return fit(settings)


if __name__ == "__main__":
    run_command(main)
