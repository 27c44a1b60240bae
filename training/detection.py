"""Score when a model says that sounds happen, against a table of events.

    python -m training.detection --pretrained runs/detect --val-data events.tsv

It reports frame_map, frame_auroc, segment_f1, event_f1 and psds1. --output names a folder for the
detected events and each class's results.
"""

from typing import Any

from training.command import run_command
from training.distributed.launcher import find_placement
from training.settings.evaluation import DetectionConfig
from training.settings.evaluation_flags import CLASSES, SCORING, parse_evaluation
from training.settings.schema import names_in

SETTINGS = {*SCORING, *CLASSES, *names_in(DetectionConfig)} - {"bootstrap"}


def main() -> dict[str, Any]:
    settings, every_checkpoint = parse_evaluation(
        "detection", __doc__, SETTINGS, find_placement().rank
    )
    from training.jobs.evaluate import evaluate_weights

    return evaluate_weights(settings, "detection", every_checkpoint)


if __name__ == "__main__":
    run_command(main)
