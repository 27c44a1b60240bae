"""Classify labelled clips with no training, and report accuracy and mAP.

    python -m training.zero_shot --pretrained laion/clap-htsat-fused --val-data test.csv

--output names a folder for the predictions, each class's results and a confusion matrix.
"""

from typing import Any

from training.command import run_command
from training.distributed.launcher import find_placement
from training.settings.evaluation_flags import CLASSES, SCORING, parse_evaluation

SETTINGS = {*SCORING, *CLASSES}


def main() -> dict[str, Any]:
    settings, every_checkpoint = parse_evaluation(
        "zero_shot", __doc__, SETTINGS, find_placement().rank
    )
    from training.jobs.evaluate import evaluate_weights

    return evaluate_weights(settings, "zero_shot", every_checkpoint)


if __name__ == "__main__":
    run_command(main)
