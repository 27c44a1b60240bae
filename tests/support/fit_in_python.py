"""Train and evaluate twice in one process, from Python, and write the results to a JSON file."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from open_clap import InputError
from tests.support.runs import keywords
from training import Trainer, evaluate_model


class ScoresItself:
    def on_step(self, state, result):
        if state.step == 2:
            scores = evaluate_model(state.task.model, table, device="cpu", workers=0)
            assert scores["sounds/num_samples"] == 48


if __name__ == "__main__":
    table, folder, results = sys.argv[1], Path(sys.argv[2]), []
    for name, callbacks in {"first": [], "second": [ScoresItself()]}.items():
        with suppress(InputError):
            Trainer(**keywords(folder / "absent.csv", folder / name)).fit()
        trainer = Trainer(**keywords(table, folder / name, val_data=table, callbacks=callbacks))
        results += [trainer.fit(), evaluate_model(trainer.model, table, device="cpu", workers=0)]
    if os.environ.get("RANK", "0") == "0":
        (folder / "results.json").write_text(json.dumps(results))
