"""Print the most GPU memory that each shipped config takes in its first steps, in one process.

    python -m benchmarks.config_memory [CONFIG ...]

Under tests/null_gpu/run this is PyTorch's own count, without what NVIDIA's libraries add.
"""

import sys
from tempfile import TemporaryDirectory

import torch

from benchmarks.memory import in_new_process
from training.cli.main import call

TEACHER = "--teacher laion/clap-htsat-fused --no-cache-frozen"
CONFIGS = {
    **dict.fromkeys(
        ["demo", "fast", "small", "finetune", "htsat-tiny-roberta", "patch-roberta"], ""
    ),
    "finetune-frozen": "--dataset-proportion 0.02",
    "detect": "--train-data scenes:synthetic:test",
    "distill": TEACHER,
    "distill-text": TEACHER,
}


def measure(config: str) -> float:
    with TemporaryDirectory() as folder:
        flags = f"--config {config} --output {folder} --max-steps 3 --no-eval --report-to= "
        flags += "--workers 0 --device cuda " + CONFIGS[config]
        flags += " --train-data synthetic:train" * ("--train-data" not in flags)
        call("train", flags.split(), "train")
    return torch.cuda.max_memory_reserved() / 1e9


if __name__ == "__main__":
    for name in sys.argv[1:] or CONFIGS:
        print(f"{name} {in_new_process(measure, name):.1f} GB", flush=True)
