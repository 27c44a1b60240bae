"""Find each caption's clip and each clip's captions, and report recall, mAP@10 and ranks.

    python -m training.retrieval --pretrained laion/clap-htsat-fused --val-data test.csv

--output names a folder for each query's rank and first answer.
"""

from typing import Any

from training.command import run_command
from training.distributed.launcher import find_placement
from training.settings.evaluation_flags import SCORING, parse_evaluation


def main() -> dict[str, Any]:
    settings, every_checkpoint = parse_evaluation(
        "retrieval", __doc__, SCORING, find_placement().rank
    )
    from training.jobs.evaluate import evaluate_weights

    return evaluate_weights(settings, "retrieval", every_checkpoint)


if __name__ == "__main__":
    run_command(main)
