"""A real training run on real recordings, with no speed flags, which must be seen to learn.

`finetune` learns ESC-10 where its weights and those clips are at hand. Otherwise
`htsat-tiny-roberta` learns esc30 from scratch, with a random RoBERTa. Prints a JSON object.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import try_to_load_from_cache

from benchmarks.gpu_kit import ROOT
from benchmarks.random_roberta import save_random_roberta
from training.checkpoint.folder import read_records

# The least accuracy on the clips that were trained on, and on the others.
LEARNED = {"finetune": (0.98, 0.95), "htsat-tiny-roberta": (0.5, 0.1)}


def arguments_for(data: Path, folder: Path) -> tuple[str, list[str]]:
    """The config, and the flags that go with it."""
    has_weights = isinstance(try_to_load_from_cache("laion/clap-htsat-fused", "config.json"), str)
    if has_weights and (data / "esc10").is_dir():
        config, extra = "finetune", []
        train, test = (f"{data / 'esc10' / name}.csv" for name in ("train", "test"))
    else:
        save_random_roberta(folder / "roberta")
        config, extra = "htsat-tiny-roberta", [f"--tmodel={folder / 'roberta'}", "--prompt={}"]
        extra += ["--batch-size=32", "--max-steps=300", "--warmup=50", "--log-every=25"]
        train, test = (f"{data}/esc30/all.csv::where=split={name}" for name in ("train", "test"))
    sets = ["--train-data", train, "--val-data", f"train={train}", f"test={test}"]
    return config, [*extra, *sets, "--val-frequency=0", "--save-frequency=0"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with esc10/ or esc30/")
    data = parser.parse_args().data.absolute()
    with TemporaryDirectory() as name:
        config, arguments = arguments_for(data, Path(name))
        run = Path(name, "run")
        command = [sys.executable, "-m", "training.main", f"--config={config}", f"--output={run}"]
        subprocess.run([*command, *arguments], cwd=ROOT, check=True, stdout=sys.stderr)
        scores, steps = read_records(run / "results.jsonl")[-1], read_records(run / "train.jsonl")
        fell_back = "going on without" in (run / "out.log").read_text()
    accuracies = [scores[f"{split}/zero_shot_acc"] for split in ("train", "test")]
    learned = all(one >= least for one, least in zip(accuracies, LEARNED[config], strict=True))
    result = {"config": config, "train_acc": accuracies[0], "test_acc": accuracies[1]}
    result |= {key: steps[-1][key] for key in ("loss", "samples_per_second")}
    print(json.dumps({**result, "learned": learned, "a_speed_up_failed": fell_back}))
    sys.exit(fell_back or not learned)


if __name__ == "__main__":
    main()
