"""Train and evaluate twice in one process, from Python, and write the results to a JSON file."""

import json
import sys
from pathlib import Path

from tests.support.runs import keywords
from training import Trainer, evaluate_model

if __name__ == "__main__":
    table, folder, results = sys.argv[1], Path(sys.argv[2]), []
    for name in ("first", "second"):
        trainer = Trainer(**keywords(table, folder / name, val_data=table))
        results += [trainer.fit(), evaluate_model(trainer.model, table, device="cpu", workers=0)]
    if trainer.world.is_main:
        (folder / "results.json").write_text(json.dumps(results))
