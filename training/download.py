"""Fetch all that a training command needs, for compute nodes that have no network.

    open-clap download --config finetune

It takes the flags of training.main, and reads no data. Train with HF_HUB_OFFLINE=1, and with
HF_HOME on a disk that both machines see.
"""

import sys

from training.command import run_command
from training.settings.flags import parse_settings


def main() -> dict[str, str]:
    settings = parse_settings(sys.argv[1:], "open-clap download", description=__doc__)
    from huggingface_hub.constants import HF_HUB_CACHE

    from open_clap import load
    from training.tuning.starting_model import starting_model

    # Whatever building the model fetches is just what training will ask for.
    config = starting_model(settings.start, to_train=True).config
    if settings.loss.teacher:
        load(settings.loss.teacher, trust_code=settings.run.trust_code)
    return {"amodel": config.amodel, "tmodel": config.tmodel, "cache": HF_HUB_CACHE}


if __name__ == "__main__":
    run_command(main)
