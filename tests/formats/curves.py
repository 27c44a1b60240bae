"""Record what short runs learn: `python -m tests.formats.curves FILE`, in a checkout of a release.

It uses only the released commands, so that it runs there and here alike.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

import open_clap
from tests.support import evaluations
from tests.support.models import TINY_FLAGS, tiny_model, tiny_roberta
from tests.support.runs import column
from tests.support.sounds import tone, write_sounds

SHARED = "--global-batch-size 12 --max-steps 6 --warmup 2 --lr 1e-3 --log-every 1 --precision fp32"
# Above 4 kHz some clips hold only the FFT's rounding, which differs between processors.
FMAX = 3500
# The release's default.
TEXT_LENGTH = 77
PRETRAINING = {
    "plain": "",
    "htsat": "--amodel HTSAT-nano --enable-fusion --micro-batch-size 6 --max-steps 3",
    "siglip": "--loss siglip --mixup --multi-positive --hard-negatives 0.3 --gain-db 6 --lr 2e-4",
    "mlp": "--clap-mlploss --kappa 0.5 --micro-batch-size 5 --grad-clip-norm 0.5",
    "teacher": "--teacher {model} --teacher-weight 0.3 --teacher-temperature 2 --kappa 2",
    "mlp-teacher": "--teacher {model} --clap-mlploss --hard-negatives 0.3",
    "noise": "--optimizer sgd --weight-noise 0.01 --gradient-noise 1e-4 --ema-decay 0.5",
    "tuned": "--pretrained {model} --lora-rank 2 --lora-towers audio --freeze-text-after 1",
    "dropout": "--pretrained {model}-roberta --tmodel {model.parent}/roberta"
    " --train-data {model.parent}/uneven.csv",
}
PROBES = {"frozen-probe": "--lp-freeze --lp-loss ce", "tuned-probe": "--lp-mlp --mixup"}
NAMES = [*PRETRAINING, *PROBES]


def write_inputs(folder):
    torch.manual_seed(0)
    open_clap.save(tiny_model(fmax=FMAX, text_max_length=TEXT_LENGTH), folder / "model")
    model = tiny_model(fmax=FMAX, tmodel=tiny_roberta(folder / "roberta"))
    # transformers' own draws depend on its version.
    torch.manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.05)
        elif weight.unique().numel() > 1:
            torch.nn.init.zeros_(weight)
    open_clap.save(model, folder / "model-roberta")
    # Captions are packed only where their lengths differ widely.
    rows = (f"{n}.wav,take {n}{' and again' * 5 * (n % 4 == 0)}\n" for n in range(48))
    (folder / "uneven.csv").write_text("".join(["audio,caption\n", *rows]))
    return write_sounds(folder, clips=48), folder / "model"


# How PyTorch draws these has changed between versions. No draw here comes near the bounds.
@patch("torch.nn.init.trunc_normal_", torch.nn.init.normal_)
def record(name, table, model, run, *flags):
    """Each step's loss and gradient norm, and what the trained model makes of two sounds."""
    given = [*SHARED.split(), f"--train-data={table}", f"--output={run}", *flags]
    sounds = [tone(hertz, 0.8, 16000) + torch.randn(12800).numpy() / 50 for hertz in (300, 2000)]
    if name in PROBES:
        given += [f"--val-data={table}", f"--pretrained={model}", *PROBES[name].split()]
        evaluations.run("linear_probe", given)
        answers = open_clap.load_probe(run).classify(sounds, sample_rate=16000)
        outputs = [one[label] for one in answers for label in sorted(one)]
    else:
        own = PRETRAINING[name].format(model=model).split()
        given.append(f"--text-max-length={TEXT_LENGTH}")
        evaluations.run("main", [*TINY_FLAGS, f"--fmax={FMAX}", *given, *own])
        trained = open_clap.load(run)
        rows = trained.embed_audio(sounds, sample_rate=16000), trained.embed_text("a low hum")
        outputs = torch.cat(rows).flatten().tolist()
    return {"loss": column(run, "loss"), "grad_norm": column(run, "grad_norm"), "outputs": outputs}


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        inputs, found = write_inputs(Path(scratch)), {}
        for name in NAMES:
            torch.manual_seed(0)
            found[name] = record(name, *inputs, Path(scratch, name))
    Path(sys.argv[1]).write_text(json.dumps(found) + "\n")
