"""A short job that uses each dependency once. `.ci/lowest` runs it on their lowest versions."""

import csv
import os
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import SoftFileLease
from openpyxl import Workbook
from pyarrow.parquet import read_table

import open_clap
from open_clap.collector import collect_less
from tests.support import evaluations
from tests.support.models import tiny_model, tiny_roberta
from tests.support.runs import column, records, train
from tests.support.servers import web_server
from tests.support.sounds import write_sounds


def main(folder):
    table, run = write_sounds(folder / "sounds", clips=12), folder / "run"
    book = Workbook()
    for row in csv.reader(table.read_text().splitlines()):
        book.active.append(row)
    book.save(sheet := table.with_suffix(".xlsx"))
    assert evaluations.run("pack", f"{sheet} --output {folder}/shards")["num_samples"] == 12

    extra = f"--tmodel {tiny_roberta(folder / 'text')} --lora-rank 2 --lora-towers text"
    extra += f" --val-data {table} --max-steps 2 --examples --report-to all"
    with web_server(folder) as server:
        train(f"{server.url}/shards/", run, extra)
    assert np.isfinite(column(run, "loss")).tolist() == [True, True]
    assert records(run, "results")[-1]["sounds/num_samples"] == 12
    # A tracker or a report that fails does not end a run.
    assert " failed" not in (log := (run / "out.log").read_text()), log
    assert "<audio" in (run / "report.html").read_text()
    assert any(run.glob("tensorboard/events.*")) and any(run.glob("wandb/*/*.wandb"))

    evaluations.run("embed", f"--pretrained {run} {table} --output {folder}/rows.parquet")
    assert read_table(folder / "rows.parquet").num_rows == 12
    # The export checks itself under onnxruntime.
    open_clap.export_model(tiny_model(), folder / "onnx", "onnx")
    with SoftFileLease(folder / "lease").acquire(cancel_check=lambda: False):
        for name in ("gcsfs", "s3fs", "open_clap.integrations.sentence_transformers"):
            import_module(name)
    print("The short job ran.")


if __name__ == "__main__":
    collect_less()
    with TemporaryDirectory() as name:
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
        os.environ.update(XDG_CACHE_HOME=f"{name}/cache", OPEN_CLAP_AUDIO_CACHE=f"{name}/audio")
        main(Path(name))
