"""Run in an environment with sed_scores_eval: reads cases as JSON, and prints its metrics."""

import json
import sys

import numpy as np
from sed_scores_eval import collar_based, intersection_based, segment_based
from sed_scores_eval.base_modules.scores import create_score_dataframe


def metrics(classes, threshold, files):
    scores = {
        name: create_score_dataframe(np.array(one["scores"]), np.array(one["edges"]), classes)
        for name, one in files.items()
    }
    truth = {name: [tuple(event) for event in one["events"]] for name, one in files.items()}
    seconds = {name: one["edges"][-1] for name, one in files.items()}
    collars = {"onset_collar": 0.2, "offset_collar": 0.2, "offset_collar_rate": 0.2}
    scenario = {"dtc_threshold": 0.7, "gtc_threshold": 0.7, "alpha_st": 1, "max_efpr": 100}
    by_segment = segment_based.fscore(scores, truth, seconds, threshold, segment_length=1)
    return {
        "segment_f1": by_segment[0]["macro_average"],
        "event_f1": collar_based.fscore(scores, truth, threshold, **collars)[0]["macro_average"],
        "psds1": intersection_based.psds(scores, truth, seconds, **scenario)[0],
    }


if __name__ == "__main__":
    print(json.dumps([metrics(**case) for case in json.load(sys.stdin)]))
